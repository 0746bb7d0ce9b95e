"""report.py ARGUMENT...: describes the guest, and tests its share, streams and exit status."""

import importlib.util
import json
import os
import socket
import sys
from pathlib import Path
from subprocess import PIPE, Popen

import capstone

with open("watched", "wb", buffering=0) as watched:
    watcher = Popen(["sh", "-c", "echo; while [ -e watched ]; do :; done"], stdout=PIPE)
    watcher.stdout.readline()
    for byte in range(256):
        watched.write(bytes([byte]))
    watcher.kill()

Popen(["sleep", "9999"])  # holds the streams open, and must not be waited for
report = {
    "machine": os.uname().machine,
    "release": os.uname().release,
    "cpus": os.cpu_count(),
    "interfaces": [name for _, name in socket.if_nameindex()],
    "arguments": sys.argv[1:],
    "capstone": capstone.cs_version()[0],
    "precompiled": os.path.exists(importlib.util.cache_from_source(json.__file__)),
}
Path("report.json").write_text(json.dumps(report))
data = Path("input").read_bytes()
sys.stdout.buffer.write(data)
sys.stderr.buffer.write(data[::-1])
sys.exit(42)
