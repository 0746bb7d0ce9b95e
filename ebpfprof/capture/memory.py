"""Reads the memory of running processes, which notice nothing."""

import ctypes
import errno
import time
from collections.abc import Callable
from struct import Struct

from ebpfprof.capture import procfs
from ebpfprof.events import CLOCK_PID
from ebpfprof.syscalls import libc

_IOVEC = Struct("@PN")
_ONE, _NO_FLAGS = ctypes.c_ulong(1), ctypes.c_ulong(0)
_ADDRESS_LIMIT = 1 << 8 * ctypes.sizeof(ctypes.c_void_p)
_USUAL_BYTES = 1 << 14


class LiveMemory:
    """For one thread."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._buffer = ctypes.create_string_buffer(_USUAL_BYTES)  # making one costs half a read

    def read(self, pid: int, address: int, size: int) -> bytes:
        if pid == CLOCK_PID:
            return time.monotonic_ns().to_bytes(size, "little")
        if address + size > _ADDRESS_LIMIT:
            return b""
        data = self._buffer if size <= _USUAL_BYTES else ctypes.create_string_buffer(size)
        ours, theirs = _IOVEC.pack(ctypes.addressof(data), size), _IOVEC.pack(address, size)
        count = libc.process_vm_readv(pid, ours, _ONE, theirs, _ONE, _NO_FLAGS)
        if count < 0 and ctypes.get_errno() == errno.ESRCH:
            for tid in procfs.thread_ids(pid)[1:2]:  # the main thread may have gone first
                count = libc.process_vm_readv(tid, ours, _ONE, theirs, _ONE, _NO_FLAGS)
        if count < 0 and ctypes.get_errno() == errno.EPERM:
            self._note("Some managed frames lack names: reading them takes CAP_SYS_PTRACE.")
        return memoryview(data)[:size].tobytes() if count == size else b""
