"""A child whose stack is known by construction, on a host that may have no compiler."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ebpfprof.cli.doctor.checks import TroubleError

# Two functions of every C library. Between them lie libffi and the interpreter.
OUTER, INNER = "bsearch", "lfind"
COUNTED, CALLS = "getppid", 7

_PROGRAM = f"""
import ctypes, os, time
libc, size = ctypes.CDLL(None), ctypes.c_size_t

@ctypes.CFUNCTYPE(ctypes.c_int)
def compare():
    os.write(1, b"!")
    task = os.read(0, 1)
    end = time.process_time() + 0.1
    while task == b"s" and time.process_time() < end:  # labs(1) never says "equal"
        libc.{INNER}(size(1), size(1), ctypes.byref(size(1 << 20)), size(0), libc.labs)
    for _ in range({CALLS} * (task == b"c")):
        libc.{COUNTED}()
    os._exit(0)

libc.{OUTER}(size(1), size(1), size(1), size(0), compare)
"""


class Patient:
    """It waits inside `OUTER`, does one task there, and exits. So it does if we die."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self.pid = child.pid
        self._child = child

    def spin(self) -> None:
        """In `INNER`."""
        self._order(b"s")

    def call(self) -> None:
        """`COUNTED`, `CALLS` times."""
        self._order(b"c")

    def _order(self, task: bytes) -> None:
        assert self._child.stdin is not None
        self._child.stdin.write(task)


@contextmanager
def new_patient() -> Iterator[Patient]:
    command, pipe = [sys.executable, "-I", "-S", "-c", _PROGRAM], subprocess.PIPE
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        assert child.stdout is not None
        if not child.stdout.read(1):
            final_events = child.communicate()[1].decode(errors="replace").splitlines()[-1:]
            raise TroubleError(
                f"the child to be profiled did not start ({''.join(final_events) or 'no message'})",
                "allow ctypes its callbacks, or try: ebpfprof -- ls -R /usr",
                cost="it is not known whether this works",
            )
        yield Patient(child)
