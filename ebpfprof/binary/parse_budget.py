"""What the naming of one file may cost. Any user can craft a file and run it."""

# Compiled with mypyc.

import os
from time import process_time
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64

MAX_CPU_SECONDS = 30.0
MAX_KEPT_BYTES = 128 << 20

_TICKS_PER_LOOK: Final = 64


class ParseBudget:
    """Tables can point at each other so that a small file takes for ever, and their sizes
    do not show it. So the limits are on the result and on the clock."""

    def __init__(self) -> None:
        self._deadline = _cpu_seconds() + MAX_CPU_SECONDS
        self._ticks: i64 = 0
        self._room: i64 = MAX_KEPT_BYTES

    def renew(self) -> None:
        """For another round of naming. A file that has used one up gets no more."""
        if self._ticks < _TICKS_PER_LOOK and self._room >= 0:
            self._deadline, self._room = _cpu_seconds() + MAX_CPU_SECONDS, MAX_KEPT_BYTES

    def tick(self) -> None:
        """To be called after every bounded piece of work."""
        self._ticks += 1
        if self._ticks >= _TICKS_PER_LOOK:
            if _cpu_seconds() > self._deadline:
                raise BadFileError(f"reading it takes over {MAX_CPU_SECONDS:g} s")
            self._ticks = 0

    def keep(self, size: i64) -> None:
        """For bytes that will stay in the profile."""
        self._room -= size
        if self._room < 0:
            raise BadFileError(f"its names take over {MAX_KEPT_BYTES >> 20} MiB")


def _cpu_seconds() -> float:
    """With those of the children that demangle."""
    times = os.times()
    return process_time() + times.children_user + times.children_system
