"""A bounded queue of parcels, with a file for each."""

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
from ebpfprof.export import spool
from ebpfprof.export.log import ThrottledLog
from ebpfprof.store import drafts

MOST_HELD_BYTES = 8 << 20

_FILE_NAME = re.compile(r"\d{16}-[0-9a-f]{8}\.parcel")
_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Batch(NamedTuple):
    name: str
    content: bytes


class Spool:
    """One thread puts and others take. The lock is never held while the disk is waited for.

    Files are numbered, since the wall clock may step. Parcels that the disk refuses are held in
    memory, in their place in the queue.
    """

    def __init__(self, folder: str, most_bytes: int, notices: ThrottledLog) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._notices = notices
        self._lock = threading.Lock()
        self._sizes = OrderedDict(self._left_behind())  # by name, oldest first
        self._held: dict[str, bytes] = {}
        self._lent: list[str] = []  # on their way to the server, and so not dropped
        self._numbers = itertools.count(int(max(self._sizes, default="0")[:16]) + 1)
        # Keeps us off the names of a predecessor whose last write is still under way.
        self._mark = os.urandom(4).hex()
        self.size = sum(self._sizes.values())
        self.dropped = 0
        self._trim()

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def held(self) -> int:
        return len(self._held)

    def put(self, content: bytes) -> None:
        size = spool.HEADER_BYTES + len(content)
        if size > self._most_bytes:
            with self._lock:
                self.dropped += 1
            text = f"dropping a parcel of {size} bytes: allow the spool more than that"
            self._notices.warn_rarely("oversize", text)
            return
        name = f"{next(self._numbers):016}-{self._mark}.parcel"
        with self._lock:
            self._sizes[name], self._held[name] = size, content
            self.size += size
        self._trim()
        self.save()

    def save(self) -> None:
        """Moves parcels from memory to the disk, as far as it takes them."""
        for name, content in self._held.copy().items():
            try:
                self._write(name, content)
            except OSError as error:
                text = (
                    f"cannot write to the spool {self._folder}: {reason_of(error)}; until that is "
                    "mended, new parcels wait in memory and will not survive a restart"
                )
                self._notices.trouble("disk", reason_of(error), text)
                self._trim_held()
                return
            with self._lock:
                is_queued = self._held.pop(name, None) is not None
            if not is_queued:
                self._delete(name)
            if not self._held:
                self._notices.recovery("disk", "the spool can be written to again")

    def oldest(self, count: int = 1) -> contextlib.AbstractContextManager[list[Batch]]:
        return self._lend(0, count)

    def any_newer(self) -> contextlib.AbstractContextManager[list[Batch]]:
        """Than the oldest. A fixed choice might always fall on a parcel that is refused."""
        return self._lend(random.randrange(1, max(len(self), 2)), 1)

    def is_oldest(self, name: str) -> bool:
        with self._lock:
            return name == next(iter(self._sizes), "")

    @contextlib.contextmanager
    def _lend(self, skipped: int, count: int) -> Iterator[list[Batch]]:
        """They stay queued until they are removed. Those that prove damaged are left out."""
        with self._lock:
            self._lent = list(itertools.islice(self._sizes, skipped, skipped + count))
            held = {name: self._held.get(name) for name in self._lent}
        try:
            read = {name: self._read(name) if data is None else data for name, data in held.items()}
            yield [Batch(name, content) for name, content in read.items() if content is not None]
        finally:
            self._lent = []

    def remove(self, name: str) -> None:
        with self._lock:
            self._forget(name)  # first, so that a write under way learns to delete its file
        self._delete(name)

    def _left_behind(self) -> list[tuple[str, int]]:
        found = []
        try:
            with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
                for entry in entries:
                    if entry.name.endswith(spool.DRAFT_ENDING):
                        self._delete(entry.name)
                    elif _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            found.append((entry.name, entry.stat().st_size))
        except OSError as error:
            cure = "mend that, or choose another folder"
            raise ProfilerError(f"cannot read {self._folder}: {reason_of(error)}; {cure}") from None
        return sorted(found)

    def _write(self, name: str, content: bytes) -> None:
        try:
            spool.write_batch_file(self._path(name), content)
        except FileNotFoundError:
            # makedirs gives its mode to the last folder alone.
            for folder in (os.path.dirname(self._folder), self._folder):
                sudo.make_folders(folder, 0o700)
            spool.write_batch_file(self._path(name), content)

    def _read(self, name: str) -> bytes | None:
        try:
            return spool.read_batch_file(self._path(name))
        except spool.DamagedError as error:
            cause = str(error)
        except OSError as error:
            if error.errno in _PASSING_ERRORS:
                raise
            cause = reason_of(error)
        self._notices.warn(f"dropping the spool file {self._path(name)}: {cause}")
        with self._lock:
            self.dropped += 1
        self.remove(name)
        return None

    def _trim(self) -> None:
        while self.size > self._most_bytes and (name := self._drop_first(self._sizes)):
            self._delete(name)
            text = f"the spool is full at {self._most_bytes} bytes: dropping the oldest parcels"
            self._notices.warn_rarely("full", text)

    def _trim_held(self) -> None:
        while sum(map(len, self._held.copy().values())) > MOST_HELD_BYTES:
            if not self._drop_first(self._held):
                break
            self._notices.warn_rarely(
                "held", "too many parcels wait in memory: dropping the oldest"
            )

    def _drop_first(self, names: dict[str, int] | dict[str, bytes]) -> str:
        with self._lock:
            name = next((name for name in names if name not in self._lent), "")
            if name:
                self._forget(name)
                self.dropped += 1
        return name

    def _forget(self, name: str) -> None:
        self.size -= self._sizes.pop(name)
        self._held.pop(name, None)

    def _delete(self, name: str) -> None:
        try:
            os.unlink(self._path(name))
        except FileNotFoundError:
            pass
        except OSError as error:
            text = (
                f"cannot delete {self._path(name)}: {reason_of(error)}; a restart may send it again"
            )
            if os.path.lexists(self._path(name)):
                self._notices.warn_rarely("delete", text)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


# MERGED: One parcel on disk: a header that vouches for it, then its bytes.


VERSION = 1  # of this header, and of what the dialects put in parcels
DRAFT_ENDING = ".draft"

_MAGIC = b"ebpfpush"
_HEADER = struct.Struct("<8sIIQ")  # magic, version, the parcel's CRC-32, its length
HEADER_BYTES = _HEADER.size


class DamagedError(Exception):
    pass


def write_batch_file(path: str, parcel: bytes) -> None:
    """Whole or not at all. It is not synced: what a power cut tears, the checksum finds."""
    header = _HEADER.pack(_MAGIC, VERSION, zlib.crc32(parcel), len(parcel))
    drafts.write(path, path + DRAFT_ENDING, (header, parcel), 0o600, is_synced=False)


def read_batch_file(path: str) -> bytes:
    with open(path, "rb") as file:
        header, parcel = file.read(HEADER_BYTES), file.read()
    if len(header) < HEADER_BYTES:
        raise DamagedError("it is cut short")
    magic, version, checksum, length = _HEADER.unpack(header)
    if magic != _MAGIC:
        raise DamagedError("it is not a spool file")
    if version != VERSION:
        raise DamagedError(f"its format is version {version}, and ours is {VERSION}")
    if len(parcel) < length:
        raise DamagedError("it is cut short")
    if len(parcel) != length or zlib.crc32(parcel) != checksum:
        raise DamagedError("its checksum is wrong")
    return parcel
