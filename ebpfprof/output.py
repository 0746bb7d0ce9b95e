"""Files that appear whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ebpfprof.errors import ProfilerError


def check_writable(path: str) -> None:
    """Fails now if writing would fail later, and changes nothing."""
    with _explained(path):
        if not _is_stream(path):
            with _draft_of(os.path.realpath(path)):
                pass
        elif not os.access(path, os.W_OK):
            raise ProfilerError(f"cannot write {path}: permission denied; choose another path")


def check_private(path: str) -> None:
    check_writable(path)
    if (fd := _standard_stream(path)) is not None and os.isatty(fd):
        raise ProfilerError(f"will not write stack bytes to the terminal {path}: name a file")


def write_whole(path: str, chunks: Iterable[bytes]) -> None:
    with _explained(path):
        if _is_stream(path):
            with _open_stream(path) as stream:
                stream.writelines(chunks)
            return
        final = os.path.realpath(path)
        with _draft_of(final) as draft:
            if os.path.exists(final):
                os.fchmod(draft.fileno(), os.stat(final).st_mode & 0o777)
            draft.writelines(chunks)
            draft.flush()
            os.replace(draft.name, final)


@contextmanager
def private_file(path: str) -> Iterator[BinaryIO]:
    """For secrets: a new file that only its owner can read, in place from the start."""
    with _explained(path):
        if _is_stream(path):
            file = _open_stream(path)
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # one that the shell has made for us
                os.fchmod(file.fileno(), 0o600)
        else:
            final = os.path.realpath(path)
            with _draft_of(final, mode=0o600) as draft:
                os.replace(draft.name, final)
                file = open(os.dup(draft.fileno()), "wb")  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # whoever wrote to it has met the error already
            file.close()


def _is_stream(path: str) -> bool:
    """Pipes, devices and what our standard streams lead to are written to, never replaced."""
    try:
        # Following links here lets the kernel refuse those that others plant in /tmp.
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG if os.path.basename(path) else stat.S_IFDIR
    if stat.S_ISDIR(mode):
        raise ProfilerError(f"cannot write {path or repr(path)}: give the name of a file")
    return not stat.S_ISREG(mode) or _standard_stream(path) is not None


def _standard_stream(path: str) -> int | None:
    for fd in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(fd)):
                return fd
    return None


def _open_stream(path: str) -> BinaryIO:
    if (fd := _standard_stream(path)) is not None:
        return open(os.dup(fd), "wb")
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # else it would wait for a reader for ever
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        raise ProfilerError(
            f"cannot write {path}: nothing reads it; start the reader first"
        ) from None
    os.set_blocking(fd, True)
    return open(fd, "wb")


@contextmanager
def _draft_of(final: str, mode: int = 0o666) -> Iterator[BinaryIO]:
    name = os.path.join(os.path.dirname(final), f".ebpfprof-{os.urandom(6).hex()}")
    with open(name, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as draft:
        try:
            yield draft
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ProfilerError(
            f"cannot write {path}: its folder does not exist; create it or choose another path"
        ) from None
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise ProfilerError(f"cannot write {path}: {reason}; choose another path") from None
