"""Output files: atomic replacement, streams, and a fallback folder for when a write fails."""

import errno
import fcntl
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, Self, cast

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError, reason_of

_RESERVED_BYTES = 4 << 20
_TEST_BLOCK = b"x" * 4096
_FALLBACK_FOLDERS = ("/var/tmp", "/tmp", "~", "/dev/shm")  # after $TMPDIR
_MAX_NAME_BYTES = 200
_COPY_CHUNK = 1 << 20


class StandardOutput(str):
    """The output `-`. Its text has a format's file ending, so it can be passed as a path.

    Creating it redirects everything else that we or a launched command print to standard error.
    """

    is_taken = False
    fd: int

    def __new__(cls, ending: str = "") -> Self:
        self = super().__new__(cls, f"-{ending}")
        with _as_profiler_error(self):
            self.fd = fcntl.fcntl(1, fcntl.F_DUPFD_CLOEXEC, 3)
            os.dup2(2, 1)
        cls.is_taken = True
        return self

    def __str__(self) -> str:
        return "standard output"


def leads_to_standard_output(path: str) -> bool:
    return _standard_stream(path) == 1


def replace_file(
    path: str, chunks: Iterable[bytes], *, mode: int, draft_name: str, is_synced: bool
) -> None:
    """Replaces `path` atomically, without following a symlink there. Raises OSError.

    A kill leaves the file `draft_name` in the same folder, for the caller's next run to remove.
    """
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(os.path.dirname(path), draft_name))
    with _Draft(os.path.join(".", path), mode, draft_name) as draft:
        draft.replaced = None  # under sudo, the new file is the user's whoever owned the old one
        draft.file.writelines(chunks)
        if is_synced:
            draft.file.flush()
            os.fsync(draft.file.fileno())
        draft.publish()


def check_writable(path: str) -> None:
    """Raises the error that writing to `path` would raise. Changes nothing."""
    if isinstance(path, StandardOutput):
        return
    with _as_profiler_error(path):
        if not _is_stream(path):
            with _Draft(os.path.realpath(path)) as draft:
                draft.file.write(_TEST_BLOCK)  # a full disk still has room for an empty file
                draft.flush()
        elif not os.access(path, os.W_OK):
            raise ProfilerError(f"cannot write {path}: permission denied; choose another path")


def check_private(path: str) -> None:
    """`check_writable` for a `PrivateFile`, which must not be a terminal."""
    check_writable(path)
    fd = path.fd if isinstance(path, StandardOutput) else _standard_stream(path)
    if fd is not None and os.isatty(fd):
        raise ProfilerError(f"will not write stack bytes to the terminal ({path}): name a file")


def write_whole(path: str, chunks: Iterable[bytes]) -> None:
    """Writes an output that the user has named. A regular file is replaced atomically."""
    with _as_profiler_error(path):
        if _is_stream(path):
            # A reader such as head may close the pipe early.
            harmless = [BrokenPipeError] if isinstance(path, StandardOutput) else []
            with suppress(*harmless), open(_open_stream(path), "wb") as stream:
                stream.writelines(chunks)
            return
        with _Draft(os.path.realpath(path)) as draft:
            if draft.replaced:
                os.fchmod(draft.file.fileno(), draft.replaced.st_mode & 0o777)
            draft.file.writelines(chunks)
            draft.publish()


def write_elsewhere(path: str, encode: Callable[[], Iterable[bytes]]) -> str | None:
    """Writes to a temporary folder instead of `path`. Returns the new path, or None."""
    for fallback in _fallbacks(path):
        with suppress(OSError), _Draft(fallback, mode=0o600) as draft:
            draft.file.writelines(encode())
            draft.publish(_is_for_the_user(path))
            return fallback
    return None


class PrivateFile:
    """A growing file that only its owner can read, since it holds stack bytes.

    If its disk fills or it is deleted, it moves to a temporary folder. `path` is then the new
    location, and `failure` the reason.
    """

    def __init__(self, path: str) -> None:
        self.path = self.requested_path = path
        self.failure = ""
        self._size, self._limit = 0, math.inf
        self._can_move = True
        with _as_profiler_error(path):
            if _is_stream(path):
                self._fd, self._can_move = _open_stream(path), False
                if stat.S_ISREG(os.fstat(self._fd).st_mode):  # created by a shell redirection
                    os.fchmod(self._fd, 0o600)
                return
            try:
                with _Draft(os.path.realpath(path), mode=0o600) as draft:
                    draft.publish()
                    self._fd = os.dup(draft.file.fileno())
            except OSError as error:  # since the check, a command may have removed the folder
                self._fd = os.memfd_create("empty")
                if not self._move(reason_of(error), leaves_disk=False):
                    os.close(self._fd)
                    raise

    def as_file(self) -> BinaryIO:
        """For callers that use only `write` and `flush`."""
        return cast(BinaryIO, self)

    def flush(self) -> None:
        """Nothing is buffered."""

    def write(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            if self._size + len(left) > self._limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            try:
                written = os.write(self._fd, left)
            except OSError as error:
                if not self._move(reason_of(error), leaves_disk=True):
                    raise
            else:
                self._size += written
                left = left[written:]

    def close(self) -> None:
        with suppress(OSError):
            if self._can_move and not os.fstat(self._fd).st_nlink:
                self.failure = "it was deleted during the recording"
                self._move(self.failure, leaves_disk=False)
        with suppress(OSError):
            os.close(self._fd)

    def _move(self, reason: str, leaves_disk: bool) -> bool:
        """Moves at most once, and uses at most half of the free space on the new disk."""
        for fallback in _fallbacks(self.path) if self._can_move else ():
            with suppress(OSError), _Draft(fallback, mode=0o600) as draft:
                fd, old = draft.file.fileno(), os.fstat(self._fd)
                room = _half_of_free_space(fd)
                if room <= self._size or (leaves_disk and os.fstat(fd).st_dev == old.st_dev):
                    continue
                for offset in range(0, self._size, _COPY_CHUNK):
                    draft.file.write(os.pread(self._fd, _COPY_CHUNK, offset))
                draft.publish(_is_for_the_user(self.path))
                os.ftruncate(self._fd, 0)  # the profile may need the room
                with suppress(OSError):
                    if os.path.samestat(os.lstat(self.path), old):
                        os.unlink(self.path)
                os.dup2(fd, self._fd, inheritable=False)
                self.path, self.failure = fallback, reason
                self._can_move, self._limit = False, room
                return True
        return False


def _is_for_the_user(path: str) -> bool:
    """A file that would have stayed root's must not become the sudo user's by moving."""
    return isinstance(path, StandardOutput) or sudo.would_hand_over(path)


def _fallbacks(path: str) -> Iterator[str]:
    """Yields paths in temporary folders. They keep the ending, which selects the format."""
    name = os.fsdecode(os.fsencode(os.path.basename(path).lstrip("-"))[-_MAX_NAME_BYTES:])
    name = f"ebpfprof-{os.urandom(4).hex()}{'' if name.startswith('.') else '-'}{name}"
    for folder in dict.fromkeys([os.environ.get("TMPDIR", ""), *_FALLBACK_FOLDERS]):
        if os.path.isabs(folder := os.path.expanduser(folder)):
            yield os.path.join(folder, name.rstrip("-"))


@contextmanager
def space_reserved_for(paths: Iterable[str]) -> Iterator[None]:
    """Reserves disk space for `paths` while a raw capture grows on the same disk."""
    folders = set()
    for path in paths:
        with suppress(OSError, ProfilerError):  # the command may have removed its folder by now
            if not _is_stream(path):
                folders.add(os.path.dirname(os.path.realpath(path)))
    with ExitStack() as cleanup:
        for folder in folders:
            with suppress(OSError):
                reserve = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600)
                cleanup.callback(os.close, reserve)
                os.posix_fallocate(reserve, 0, min(_RESERVED_BYTES, _half_of_free_space(reserve)))
        yield


def _half_of_free_space(fd: int) -> int:
    disk = os.fstatvfs(fd)
    return disk.f_bavail // 2 * disk.f_frsize


def _is_stream(path: str) -> bool:
    """Whether to write in place: true for pipes, devices and our standard streams."""
    if isinstance(path, StandardOutput):
        return True
    try:
        # stat follows symlinks, so the kernel can refuse those that other users put in /tmp.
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


def _open_stream(path: str) -> int:
    if isinstance(path, StandardOutput):
        return path.fd  # closing it lets the reader finish while a command runs on
    if (fd := _standard_stream(path)) is not None:
        return os.dup(fd)
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # a FIFO without a reader would block
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        raise ProfilerError(
            f"cannot write {path}: nothing reads it; start the reader first"
        ) from None
    os.set_blocking(fd, True)
    return fd


class _Draft(ExitStack):
    """A temporary file that `publish` renames to `path`, which must name its folder.

    The folder is held open, so nobody can swap it meanwhile.
    """

    def __init__(self, path: str, mode: int = 0o666, name: str = "") -> None:
        super().__init__()
        folder, self._final = os.path.split(path)
        self._name = name or f".ebpfprof-{os.urandom(6).hex()}"
        with ExitStack() as cleanup:
            self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            cleanup.callback(os.close, self._folder)
            self.replaced: os.stat_result | None = None
            with suppress(FileNotFoundError):
                self.replaced = os.lstat(self._final, dir_fd=self._folder)
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            fd = os.open(self._name, flags, mode, dir_fd=self._folder)
            cleanup.callback(self._discard)
            self.file: BinaryIO = cleanup.enter_context(open(fd, "wb"))
            self.push(cleanup.pop_all())

    def flush(self) -> None:
        self.file.flush()
        os.close(os.dup(self.file.fileno()))  # NFS reports a full disk only when it is closed

    def publish(self, may_hand_over: bool = True) -> None:
        self.flush()
        os.replace(self._name, self._final, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        if may_hand_over:
            sudo.hand_over(self.file.fileno(), self._folder, self.replaced)

    def _discard(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._name, dir_fd=self._folder)


@contextmanager
def _as_profiler_error(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ProfilerError(
            f"cannot write {path}: its folder does not exist; create it or choose another path"
        ) from None
    except OSError as error:
        reason = reason_of(error)
        raise ProfilerError(f"cannot write {path}: {reason}; choose another path") from None
