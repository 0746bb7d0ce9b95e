"""System calls that Python does not wrap."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

Buffer = ctypes.Array[ctypes.c_char]


def buffer(content: bytes) -> Buffer:
    """Memory that the kernel can read and write, with a NUL after the content."""
    return ctypes.create_string_buffer(content)


def syscall(number: int, *arguments: int | Buffer) -> int:
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in (number, *arguments)]
    result: int = libc.syscall(*words)
    if result < 0:
        error = ctypes.get_errno()
        raise OSError(error, os.strerror(error))
    return result
