"""Files that appear whole or not at all."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, Self

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError, reason_of

_KEPT_BYTES = 4 << 20


class StandardOutput(str):
    """Stands for `-`. It ends as a file of its format would, so it passes wherever a path does.

    Making it takes the stream: all else that we or a launched command print goes to standard error.
    """

    is_taken = False
    fd: int

    def __new__(cls, ending: str = "") -> Self:
        self = super().__new__(cls, f"-{ending}")
        with _explained(self):
            self.fd = fcntl.fcntl(1, fcntl.F_DUPFD_CLOEXEC, 3)
            os.dup2(2, 1)
        cls.is_taken = True
        return self

    def __str__(self) -> str:
        return "standard output"


def leads_to_standard_output(path: str) -> bool:
    return _standard_stream(path) == 1


def check_writable(path: str) -> None:
    """Fails now if writing would fail later, and changes nothing."""
    if isinstance(path, StandardOutput):
        return
    with _explained(path):
        if not _is_stream(path):
            with _Draft(path):
                pass
        elif not os.access(path, os.W_OK):
            raise ProfilerError(f"cannot write {path}: permission denied; choose another path")


def check_private(path: str) -> None:
    check_writable(path)
    fd = path.fd if isinstance(path, StandardOutput) else _standard_stream(path)
    if fd is not None and os.isatty(fd):
        raise ProfilerError(f"will not write stack bytes to the terminal ({path}): name a file")


def write_whole(path: str, chunks: Iterable[bytes]) -> None:
    with _explained(path):
        if _is_stream(path):
            # As for any filter, a reader that has had enough, like head, is no failure.
            harmless = [BrokenPipeError] if isinstance(path, StandardOutput) else []
            with suppress(*harmless), _open_stream(path) as stream:
                stream.writelines(chunks)
            return
        with _Draft(path) as draft:
            if draft.replaced:
                os.fchmod(draft.file.fileno(), draft.replaced.st_mode & 0o777)
            draft.file.writelines(chunks)
            draft.publish()


@contextmanager
def private_file(path: str) -> Iterator[BinaryIO]:
    """For secrets: a new file that only its owner can read, in place from the start."""
    with _explained(path):
        if _is_stream(path):
            file = _open_stream(path)
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # one that the shell has made for us
                os.fchmod(file.fileno(), 0o600)
        else:
            with _Draft(path, mode=0o600) as draft:
                draft.publish()
                file = open(os.dup(draft.file.fileno()), "wb")  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # whoever wrote to it has met the error already
            file.close()


@contextmanager
def room_kept_for(paths: Iterable[str]) -> Iterator[None]:
    """While another file grows that could fill their disk."""
    folders = {os.path.dirname(os.path.realpath(path)) for path in paths if not _is_stream(path)}
    with ExitStack() as cleanup:
        for folder in folders:
            with suppress(OSError):
                ballast = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
                cleanup.callback(os.close, ballast)
                disk = os.fstatvfs(ballast)
                os.posix_fallocate(ballast, 0, min(_KEPT_BYTES, disk.f_bavail // 2 * disk.f_frsize))
        yield


def _is_stream(path: str) -> bool:
    """Pipes, devices and what our standard streams lead to are written to, never replaced."""
    if isinstance(path, StandardOutput):
        return True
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
    if isinstance(path, StandardOutput):
        return open(path.fd, "wb")  # closing it lets the reader finish while a command runs on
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


class _Draft(ExitStack):
    """A new file beside `path`. The folder is held open, so nobody can swap it meanwhile."""

    def __init__(self, path: str, mode: int = 0o666) -> None:
        super().__init__()
        folder, self._final = os.path.split(os.path.realpath(path))
        self._name = f".ebpfprof-{os.urandom(6).hex()}"
        with ExitStack() as cleanup:
            self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            cleanup.callback(os.close, self._folder)
            self.replaced: os.stat_result | None = None
            with suppress(FileNotFoundError):
                self.replaced = os.lstat(self._final, dir_fd=self._folder)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            fd = os.open(self._name, flags, mode, dir_fd=self._folder)
            cleanup.callback(self._discard)
            self.file: BinaryIO = cleanup.enter_context(open(fd, "wb"))
            self.push(cleanup.pop_all())

    def publish(self) -> None:
        self.file.flush()
        os.replace(self._name, self._final, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        sudo.hand_over(self.file.fileno(), self._folder, self.replaced)

    def _discard(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._name, dir_fd=self._folder)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ProfilerError(
            f"cannot write {path}: its folder does not exist; create it or choose another path"
        ) from None
    except OSError as error:
        reason = reason_of(error)
        raise ProfilerError(f"cannot write {path}: {reason}; choose another path") from None
