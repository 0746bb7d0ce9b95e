"""pytypes.py SECONDS: mypy checks itself for that much CPU time, after a byte on stdin."""

import os
import signal
import sys
from importlib import import_module
from importlib.machinery import FileFinder, SourceFileLoader
from importlib.util import find_spec

# Its wheel is compiled, and would give almost no Python frames. The source is beside the code.
[home] = find_spec("mypy").submodule_search_locations
for folder, _, _ in os.walk(home):
    sys.path_importer_cache[folder] = FileFinder(folder, (SourceFileLoader, [".py"]))
mypy = import_module("mypy.api")
import_module("mypy.main")

print("ready", flush=True)
sys.stdin.read(1)
signal.signal(signal.SIGPROF, lambda *_: os._exit(0))
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
while True:  # its native parser has threads, whose waits py-spy would count
    mypy.run(["--config-file=", f"--cache-dir={os.devnull}", "--no-native-parser", "-p", "mypy"])
