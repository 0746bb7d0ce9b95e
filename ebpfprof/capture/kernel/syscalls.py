"""System calls that Python does not wrap."""

import ctypes
import os

from ebpfprof.arch import BY_UNAME
from ebpfprof.arch.descriptor import Arch
from ebpfprof.errors import ProfilerError

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

Buffer = ctypes.Array[ctypes.c_char]


def host_arch() -> Arch:
    machine = os.uname().machine
    if machine not in BY_UNAME:
        raise ProfilerError(f"cannot record on {machine}: ebpfprof runs on {', '.join(BY_UNAME)}")
    arch = BY_UNAME[machine]
    if arch.word_size != ctypes.sizeof(ctypes.c_void_p):
        raise ProfilerError(f"this Python is not built for the kernel's {machine}: use one that is")
    return arch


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
