"""Limits the CPU time and memory that parsing one file may use."""

# Compiled with mypyc.

import os
from time import process_time
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.native import i64

MAX_CPU_SECONDS = 30.0
MAX_KEPT_BYTES = 128 << 20

_TICKS_PER_CLOCK_READ: Final = 256


class ParseBudget:
    """A small crafted file can take hours, since tables refer to each other.

    Their sizes do not show that, so the limits are on CPU time and on the size of the result.
    """

    def __init__(self) -> None:
        self._deadline = _cpu_seconds() + MAX_CPU_SECONDS
        self._ticks: i64 = 0
        self._bytes_left: i64 = MAX_KEPT_BYTES

    def renew(self) -> None:
        """Starts another round of parsing. A budget that has run out stays exhausted."""
        if self._ticks < _TICKS_PER_CLOCK_READ and self._bytes_left >= 0:
            self._deadline, self._bytes_left = _cpu_seconds() + MAX_CPU_SECONDS, MAX_KEPT_BYTES

    def tick(self) -> None:
        """Call after each bounded piece of work."""
        self._ticks += 1
        if self._ticks >= _TICKS_PER_CLOCK_READ:
            if _cpu_seconds() > self._deadline:
                raise BadFileError(f"reading it takes over {MAX_CPU_SECONDS:g} s")
            self._ticks = 0

    def keep(self, size: i64) -> None:
        """Charges for bytes that stay in memory."""
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise BadFileError(f"its names take over {MAX_KEPT_BYTES >> 20} MiB")


def _cpu_seconds() -> float:
    """Includes the child processes that demangle."""
    times = os.times()
    return process_time() + times.children_user + times.children_system
