"""busy.py FIFO: keeps many parts of the interpreter busy for a while, once FIFO has a reader."""

import json
import os
import re
import signal
import sys
import zlib


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def squeeze(text):
    return zlib.compress(text.encode() * 4, 9)


def squeezed(text):
    yield squeeze(text)


os.open(sys.argv[1], os.O_WRONLY)
signal.signal(signal.SIGPROF, lambda *_: os._exit(0))
signal.setitimer(signal.ITIMER_PROF, 2.5)
while True:
    rows = [{"name": f"row {n}", "value": n**9 / 7, "tags": [n, str(n)]} for n in range(200)]
    text = json.dumps(rows)
    sorted(json.loads(text), key=lambda row: row["name"])
    re.sub(r"\d+", lambda match: match[0][::-1], text[:4000])
    zlib.decompress(next(squeezed(text)))
    fibonacci(15)
