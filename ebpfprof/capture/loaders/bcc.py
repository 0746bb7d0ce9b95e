"""Compiles the C source on this host, with the distribution's bcc.

bcc runs in a child, under the system's Python. That is where its package lives, out of
a virtual environment's sight, and LLVM's memory goes back when the child ends.
"""

import json
import os
import subprocess
import sys

from ebpfprof.arch import host_arch
from ebpfprof.capture.loaders import BPF_DIR, LoaderError, Source
from ebpfprof.capture.settings import Settings
from ebpfprof.linux import bpf

INTERPRETERS = ("/usr/bin/python3", sys.executable)

_COMPILER = os.path.join(BPF_DIR, "bcc", "compile.py")
_NO_BCC = 3  # the compiler's exit status


def load(source: Source, maps: dict[str, int], settings: Settings) -> dict[str, int]:
    programs: dict[str, int] = {}
    try:
        for name, instructions in _compile(source, maps, settings).items():
            programs[name] = bpf.load_program(
                name, source.programs[name], bytes.fromhex(instructions), source.attach_type
            )
    except OSError as error:
        for fd in programs.values():
            os.close(fd)
        raise LoaderError(f"the kernel refused the compiled code ({error.strerror})") from None
    return programs


def _compile(source: Source, maps: dict[str, int], settings: Settings) -> dict[str, str]:
    arguments = [
        _COMPILER,
        os.path.join(BPF_DIR, f"{source.name}.c"),
        ",".join(source.programs),
        f"-I{BPF_DIR}",
        f"-I{os.path.join(BPF_DIR, host_arch().name)}",
        "-DLOADER_BCC",
        f"-DSETTING_VALUES={','.join(map(str, settings.values()))}",
        *(f"-DMAP_FD_{name}={fd}" for name, fd in maps.items()),
    ]
    for interpreter in filter(os.path.exists, INTERPRETERS):
        child = subprocess.run(
            [interpreter, "-I", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if child.returncode == 0:
            compiled: dict[str, str] = json.loads(child.stdout)
            return compiled
        if child.returncode != _NO_BCC:
            lines = child.stderr.decode(errors="replace").splitlines() or ["no message"]
            cause = next((line for line in lines if "error:" in line), lines[-1])
            raise LoaderError(f"compiling failed ({cause}); try --loader libbpf")
    raise LoaderError("it is missing; install the distribution's python3-bpfcc (or python3-bcc)")
