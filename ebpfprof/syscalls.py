"""System calls for which Python has no wrapper, or no convenient one."""

import ctypes
import os
import select
from collections.abc import Iterable
from contextlib import suppress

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


def readable(fds: Iterable[int], timeout_ms: float | None = 0) -> set[int]:
    """Unlike select, this takes descriptors of any number. None waits for ever."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(timeout_ms)}


def trim_malloc() -> None:
    """Returns malloc's free memory to the kernel. Python's small objects cannot reuse it."""
    with suppress(AttributeError):  # musl has no such call, and needs none
        libc.malloc_trim(0)
