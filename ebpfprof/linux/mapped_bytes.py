"""Shows shared memory as a `bytes` object, the only buffer that compiled code reads unboxed."""

import ctypes
import mmap
import os
import weakref

from ebpfprof.syscalls import libc

_MAP_FIXED = 0x10
_mmap = libc.mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class MappedBytes:
    """`data[start : start + size]` is a read-only view of a file, whose content may change.

    The file is mapped over whole pages inside an ordinary object. Those pages become anonymous
    again before the object can be freed, so a reference that outlives the mapping reads zeros.
    Never hash the object, or keep it for its value.
    """

    def __init__(self, fd: int, offset: int, size: int) -> None:
        size += -size % mmap.PAGESIZE
        self.data = bytes(size + mmap.PAGESIZE)
        self.start = -_address_of(self.data) % mmap.PAGESIZE
        self.close = weakref.finalize(self, _unmap, self.data, self.start, size)
        _map(_address_of(self.data) + self.start, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, offset)


def _unmap(data: bytes, start: int, size: int) -> None:
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _map(_address_of(data) + start, size, access, flags, -1, 0)


def _map(address: int, size: int, access: int, flags: int, fd: int, offset: int) -> None:
    if _mmap(address, size, access, flags | _MAP_FIXED, fd, offset) != address:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))


def _address_of(data: bytes) -> int:
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0
