"""Three seconds of the standard library's own Python code, after a byte on stdin."""

import argparse
import ast
import difflib
import inspect
import io
import pprint
import sys
import time
import tokenize

source = inspect.getsource(argparse)[:30000].rpartition("\nclass ")[0]
print("ready", flush=True)
sys.stdin.read(1)
while time.process_time() < 3:
    text = ast.unparse(ast.parse(source))
    tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    pprint.pformat([token[:4] for token in tokens[:1000]])
    difflib.SequenceMatcher(None, source[:3000], text[:3000]).ratio()
