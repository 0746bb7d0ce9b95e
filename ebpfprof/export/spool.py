"""A bounded queue of batches, with a file for each."""

import contextlib
import errno
import itertools
import os
import random
import re
import struct
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from ebpfprof import sudo
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.export.log import ThrottledLog
from ebpfprof.output import replace_file

MAX_UNSAVED_BYTES = 8 << 20
_FILE_NAME = re.compile(r"\d{16}-[0-9a-f]{8}\.parcel")
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
VERSION = 1  # of the header, and of what exporters put in batches
DRAFT_ENDING = ".draft"
_MAGIC = b"ebpfpush"
_HEADER = struct.Struct("<8sIIQ")  # magic, version, the content's CRC-32 and length
HEADER_BYTES = _HEADER.size


class Batch(NamedTuple):
    name: str
    content: bytes


class Spool:
    """One thread puts and others take. The lock is never held during disk I/O.

    Files are numbered rather than dated, since the wall clock may step. Batches that cannot be
    written stay in memory, and keep their place in the queue.
    """

    def __init__(self, folder: str, max_bytes: int, log: ThrottledLog) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._log = log
        self._lock = threading.Lock()
        self._sizes = OrderedDict(self._existing_files())  # by name, oldest first
        self._unsaved: dict[str, bytes] = {}
        self._in_flight: list[str] = []  # being sent, and so never dropped
        self._numbers = itertools.count(int(max(self._sizes, default="0")[:16]) + 1)
        # Avoids the names of a previous agent whose last write is still running.
        self._suffix = os.urandom(4).hex()
        self.size = sum(self._sizes.values())
        self.dropped = 0
        self._trim()

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def put(self, content: bytes) -> None:
        size = HEADER_BYTES + len(content)
        if size > self._max_bytes:
            with self._lock:
                self.dropped += 1
            text = f"dropping a batch of {size} bytes: allow the spool more than that"
            self._log.warn_rarely("oversize", text)
            return
        name = f"{next(self._numbers):016}-{self._suffix}.parcel"
        with self._lock:
            self._sizes[name], self._unsaved[name] = size, content
            self.size += size
        self._trim()
        self.save()

    def save(self) -> None:
        """Writes the batches that are only in memory, and stops at the first failure."""
        for name, content in self._unsaved.copy().items():
            try:
                self._write(name, content)
            except OSError as error:
                text = (
                    f"cannot write to the spool {self._folder}: {reason_of(error)}; until that is "
                    "fixed, new batches wait in memory and will not survive a restart"
                )
                self._log.warn_once("disk", reason_of(error), text)
                self._trim_unsaved()
                return
            with self._lock:
                is_queued = self._unsaved.pop(name, None) is not None
            if not is_queued:
                self._delete(name)
            if not self._unsaved:
                self._log.recovered("disk", "the spool can be written to again")

    def oldest(self, count: int = 1) -> contextlib.AbstractContextManager[list[Batch]]:
        return self._borrow(0, count)

    def any_newer(self) -> contextlib.AbstractContextManager[list[Batch]]:
        """Picks any batch but the oldest. A fixed choice could always hit one that is refused."""
        return self._borrow(random.randrange(1, max(len(self), 2)), 1)

    def is_oldest(self, name: str) -> bool:
        with self._lock:
            return name == next(iter(self._sizes), "")

    @contextlib.contextmanager
    def _borrow(self, skipped: int, count: int) -> Iterator[list[Batch]]:
        """Reads batches, which stay queued until `remove`. Damaged ones are dropped."""
        with self._lock:
            self._in_flight = list(itertools.islice(self._sizes, skipped, skipped + count))
            unsaved = {name: self._unsaved.get(name) for name in self._in_flight}
        try:
            read = {
                name: self._read(name) if data is None else data for name, data in unsaved.items()
            }
            yield [Batch(name, content) for name, content in read.items() if content is not None]
        finally:
            self._in_flight = []

    def remove(self, name: str) -> None:
        with self._lock:
            self._forget(name)  # first, so that a concurrent write deletes its file
        self._delete(name)

    def _existing_files(self) -> list[tuple[str, int]]:
        found = []
        try:
            with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
                for entry in entries:
                    if entry.name.endswith(DRAFT_ENDING):
                        self._delete(entry.name)
                    elif _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            found.append((entry.name, entry.stat().st_size))
        except OSError as error:
            cause = f"cannot read {self._folder}: {reason_of(error)}"
            raise ProfilerError(f"{cause}; fix that, or choose another folder") from None
        return sorted(found)

    def _write(self, name: str, content: bytes) -> None:
        try:
            write_batch_file(self._path(name), content)
        except FileNotFoundError:
            # makedirs applies the mode only to the last folder.
            for folder in (os.path.dirname(self._folder), self._folder):
                sudo.make_folders(folder, 0o700)
            write_batch_file(self._path(name), content)

    def _read(self, name: str) -> bytes | None:
        try:
            return read_batch_file(self._path(name))
        except DamagedBatchError as error:
            cause = str(error)
        except OSError as error:
            if error.errno in _TRANSIENT_ERRORS:
                raise
            cause = reason_of(error)
        self._log.warn(f"dropping the spool file {self._path(name)}: {cause}")
        with self._lock:
            self.dropped += 1
        self.remove(name)
        return None

    def _trim(self) -> None:
        while self.size > self._max_bytes and (name := self._drop_first(self._sizes)):
            self._delete(name)
            text = f"the spool is full at {self._max_bytes} bytes: dropping the oldest batches"
            self._log.warn_rarely("full", text)

    def _trim_unsaved(self) -> None:
        while sum(map(len, self._unsaved.copy().values())) > MAX_UNSAVED_BYTES:
            if not self._drop_first(self._unsaved):
                break
            self._log.warn_rarely("held", "too many batches wait in memory: dropping the oldest")

    def _drop_first(self, names: dict[str, int] | dict[str, bytes]) -> str:
        with self._lock:
            name = next((name for name in names if name not in self._in_flight), "")
            if name:
                self._forget(name)
                self.dropped += 1
        return name

    def _forget(self, name: str) -> None:
        self.size -= self._sizes.pop(name)
        self._unsaved.pop(name, None)

    def _delete(self, name: str) -> None:
        path = self._path(name)
        try:
            os.unlink(path)
        except OSError as error:
            if os.path.lexists(path):
                text = f"cannot delete {path}: {reason_of(error)}; a restart may send it again"
                self._log.warn_rarely("delete", text)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


class DamagedBatchError(Exception):
    pass


def write_batch_file(path: str, content: bytes) -> None:
    """Atomic, but not synced: the checksum finds a file that a power cut has damaged."""
    header = _HEADER.pack(_MAGIC, VERSION, zlib.crc32(content), len(content))
    draft = os.path.basename(path) + DRAFT_ENDING
    replace_file(path, (header, content), mode=0o600, draft_name=draft, is_synced=False)


def read_batch_file(path: str) -> bytes:
    with open(path, "rb") as file:
        header, content = file.read(HEADER_BYTES), file.read()
    if len(header) < HEADER_BYTES:
        raise DamagedBatchError("it is cut short")
    magic, version, checksum, length = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise DamagedBatchError("it is not a spool file")
    if version != VERSION:
        raise DamagedBatchError(f"its format is version {version}, and ours is {VERSION}")
    if len(content) < length:
        raise DamagedBatchError("it is cut short")
    if len(content) != length or zlib.crc32(content) != checksum:
        raise DamagedBatchError("its checksum is wrong")
    return content
