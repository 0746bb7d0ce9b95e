"""Reads the memory of running processes, without stopping them.

/proc/PID/mem would be faster, but an invalid pointer could lead it into a device's memory.
"""

# Compiled with mypyc.

import ctypes
import errno
import time
from collections.abc import Callable
from struct import Struct
from typing import Any, Final

from ebpfprof.events import CLOCK_PID, SPAN, gather_singly
from ebpfprof.linux import procfs
from ebpfprof.native import i64, read_i64_le
from ebpfprof.syscalls import libc

_IOVEC: Final = Struct("@PN")
_SPAN_BYTES: Final = SPAN.size
_SPANS_ARE_IOVECS: Final = _IOVEC.size == _SPAN_BYTES
_LAST_ADDRESS: Final = (1 << 60 if _SPANS_ARE_IOVECS else 1 << 32) - 1
_REUSED_BYTES: Final = 1 << 14
_MAX_SPANS: Final = 16
# ctypes would otherwise convert these at every call.
_C_NUMBERS: Final = [ctypes.c_ulong.from_param(number) for number in range(_MAX_SPANS + 1)]
_READV: Final = libc.process_vm_readv


class LiveMemory:
    """The `ProcessMemory` of a live capture. It is not thread-safe."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._reused = _Buffer(_REUSED_BYTES)  # making a buffer costs half as much as a read

    def read(self, pid: int, address: int, size: int) -> bytes:
        if pid == CLOCK_PID:
            return time.monotonic_ns().to_bytes(size, "little")
        if address + size - 1 > _LAST_ADDRESS:
            return b""
        return self._copy(pid, _IOVEC.pack(address, size), 1, size)

    def gather(self, pid: int, spans: bytes) -> bytes:
        count = len(spans) // _SPAN_BYTES
        if not _SPANS_ARE_IOVECS or count > _MAX_SPANS:
            return gather_singly(self, pid, spans)
        size: i64 = 0
        for index in range(count):
            size += read_i64_le(spans, _SPAN_BYTES * index + 8)
        return self._copy(pid, spans, count, size)

    def _copy(self, pid: int, iovecs: bytes, count: int, size: int) -> bytes:
        buffer = self._reused if size <= _REUSED_BYTES else _Buffer(size)
        copied = buffer.fill(pid, iovecs, count)
        if copied < 0 and ctypes.get_errno() == errno.ESRCH:
            for tid in procfs.thread_ids(pid)[1:2]:  # the main thread may have exited
                copied = buffer.fill(tid, iovecs, count)
        if copied < 0 and ctypes.get_errno() == errno.EPERM:
            self._warn("Some managed frames lack names: reading them takes CAP_SYS_PTRACE.")
        return buffer.first(size) if copied == size else b""


class _Buffer:
    def __init__(self, size: int) -> None:
        self._data: Any = ctypes.create_string_buffer(size)
        self._iovec = _IOVEC.pack(ctypes.addressof(self._data), size)

    def fill(self, pid: int, iovecs: bytes, count: int) -> int:
        copied: int = _READV(
            pid, self._iovec, _C_NUMBERS[1], iovecs, _C_NUMBERS[count], _C_NUMBERS[0]
        )
        return copied

    def first(self, size: int) -> bytes:
        data: bytes = self._data[:size]
        return data
