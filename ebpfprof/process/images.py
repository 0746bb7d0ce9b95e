"""The code behind mappings, opened once however many processes map it."""

# Compiled with mypyc.

import os
import resource
from typing import Final

from ebpfprof import fs
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.tables import ElfTables
from ebpfprof.events import FileSource, Mapped, OpenFile
from ebpfprof.fs.mounts import mount_of, permanent_mounts
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64

MAX_IMAGES: Final = 1024
MAX_TABLE_BYTES = 512 << 20  # of them all; any user can run files whose tables are huge

_MAX_COMPARISONS: Final = 4


# MERGED: Files that we keep open, and when one of them can stand for another.


_MAX_COMPARED_BYTES: Final = 64 << 20
_MAX_VERDICTS: Final = 1024
_PIECE_BYTES: Final = 256 << 10


class HeldFile:
    def __init__(self, file: OpenFile, status: os.stat_result, user: tuple[Mapped, int]) -> None:
        self.size = status.st_size
        self.origin = file.origin
        self.elf: Elf | None = None  # tells a write that kept the mtime from chmod or rm
        self.user: tuple[Mapped, int] | None = user  # a mapping of it, and who has that
        self.unused_since = 0.0  # if it has no user
        self.spare: HeldFile | None = None  # another file with the same content
        self._fd = file.fd
        self._status = status
        self._mounts: frozenset[int] | None = None
        self._verdicts: dict[tuple[int, int, int], bool] = {}

    @property
    def inode(self) -> int:
        return self._status.st_ino

    def is_as_opened(self) -> bool:
        now, then = fs.status_of(self._fd), self._status
        if now is None or (now.st_size, now.st_mtime_ns) != (self.size, then.st_mtime_ns):
            return False
        return now.st_ctime_ns == then.st_ctime_ns or not (self.elf and self.elf.is_rewritten())

    def answers(self) -> bool:
        try:
            fs.status_of(self._fd)
        except StalledError:
            return False
        return True

    def is_same(self, other: "HeldFile | None") -> bool:
        return other is not None and os.path.samestat(self._status, other._status)

    def can_stand_for(self, other: "HeldFile") -> bool:
        """Anyone can write any build id into a file, so that must not make two files one."""
        try:
            if not self.is_as_opened():
                return False
        except StalledError:
            return False
        version = (other._status.st_dev, other._status.st_ino, other._status.st_ctime_ns)
        if version not in self._verdicts:
            if len(self._verdicts) == _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[version] = self.is_same(other) or self._has_the_content_of(other)
        return self._verdicts[version]

    def absorb(self, other: "HeldFile") -> None:
        """Takes over one that it can stand for."""
        if self.is_same(other):
            other.close()
        else:
            self.drop_spare()
            self.spare = other

    def become(self, other: "HeldFile") -> None:
        """Takes over one that it can stand for, to which its descriptor leads from now on."""
        os.dup2(other._fd, self._fd, inheritable=False)
        self._status, self._mounts = other._status, None
        self.origin, self.user = other.origin, other.user
        if other is self.spare:
            self.spare = None
        other.close()

    def drop_spare(self) -> None:
        if self.spare:
            self.spare.close()
        self.spare = None

    def busy_mounts(self) -> frozenset[int]:
        """Those that could be unmounted but for this file and its root."""
        if self._mounts is None:
            roots = [self.origin.root.mount] if self.origin else []
            self._mounts = frozenset([mount_of(self._fd), *roots]) - permanent_mounts()
        return self._mounts

    def is_guarded(self) -> bool:
        return fs.is_guarded(self._fd)

    def is_deleted(self) -> bool:
        """So it keeps its space only while it is open."""
        return not self.is_guarded() and not (fs.status_of(self._fd) or self._status).st_nlink

    def close(self) -> None:
        fs.close(self._fd)
        self.origin = None
        self.drop_spare()

    def _has_the_content_of(self, other: "HeldFile") -> bool:
        ours, theirs = self._status, other._status
        # Overlays and snapshots of one image each have their own device, and show the one inode.
        if (ours.st_ino, ours.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns):
            return self._begins_like(other, _PIECE_BYTES)
        return self.size <= _MAX_COMPARED_BYTES and self._begins_like(other, self.size)

    def _begins_like(self, other: "HeldFile", size: int) -> bool:
        # One that can stall must not hold up the users of another.
        if self.is_guarded() or other.is_guarded():
            return False
        try:
            return all(
                os.pread(self._fd, _PIECE_BYTES, at) == os.pread(other._fd, _PIECE_BYTES, at)
                for at in range(0, size, _PIECE_BYTES)
            )
        except OSError:
            return False


class Image:
    """An ELF file, or code that has none: anonymous, foreign, or out of our reach."""

    def __init__(
        self, first_mapping: Mapped, tables: ElfTables | None, is_unreadable: bool
    ) -> None:
        self.path = first_mapping.path
        self.tables = tables
        self.elf = tables.elf if tables else None
        self.is_unreadable = is_unreadable
        self.used_at: i64 = 0
        self.is_retired = False
        self.naming_failure = ""  # the reason, if its latest addresses got no names
        self.should_reopen = False  # it may then be readable
        self.is_plain = False  # known to hold no language runtime

    def retire(self) -> None:
        if self.tables:
            self.tables.close()
        self.tables = self.elf = None
        self.is_retired = True

    def address_of(self, offset: int) -> int:
        """The link address of a file offset. Outside ELF segments the offset serves as one."""
        address = self.elf.link_address(offset) if self.elf else None
        return offset if address is None else address

    def load_bias(self, mapped: Mapped) -> int:
        """Run-time minus link address."""
        mapped_end = mapped.file_offset + mapped.end - mapped.start
        bias = mapped.start - mapped.file_offset
        for segment in self.elf.code_segments() if self.elf else []:
            if segment.offset < mapped_end and mapped.file_offset < segment.offset + segment.size:
                return bias + segment.offset - segment.address
        return bias


class Images:
    """There are only so many at a time. Whoever feeds the events names and retires the others."""

    def __init__(self, files: FileSource, search: DebugSearch | None = None) -> None:
        self.now: i64 = 0
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit: int = min(MAX_IMAGES, descriptors // 8)
        self.table_limit: int = MAX_TABLE_BYTES
        self._files = files
        self._search = search or DebugSearch()
        self._held: dict[Image, HeldFile | None] = {}
        self._unweighed: list[Image] = []
        self._weights: dict[Image, int] = {}
        self._is_too_heavy = False
        self._moved: set[Image] = set()
        # Three ways to know an image again: by perf's record, by its content, and by name alone.
        self._by_record: dict[tuple[int, int, int, str], Image] = {}
        self._by_content: dict[tuple[str, int], list[Image]] = {}
        self._without_file: dict[tuple[str, int], Image] = {}

    @property
    def search(self) -> DebugSearch:
        return self._search

    def __len__(self) -> int:
        return len(self._held)

    def is_overfull(self) -> bool:
        """A new image is weighed here, after the walk that has read its tables."""
        if self._unweighed:
            while self._unweighed:
                image = self._unweighed.pop()
                if image.tables:
                    self._weights[image] = image.tables.footprint()
            self._sum_weights()
        return self._is_too_heavy or len(self._held) > self.limit

    def update_sizes(self) -> None:
        """Tables grow with use."""
        self._unweighed = list(self._held)

    def behind(self, mapped: Mapped, pid: int) -> Image:
        """Raises StalledError."""
        try:
            return self._behind(mapped, pid)
        except StalledError:
            self._search.warn(f"{mapped.path}: its file system does not answer.")
            raise

    def warn(self, line: str) -> None:
        self._search.warn(line)

    def least_recently_used(self) -> list[Image]:
        return sorted(self._held, key=lambda image: image.used_at)

    def held_files(self) -> dict[Image, HeldFile]:
        return {image: held for image, held in self._held.items() if held}

    def holds_mount_or_space(self, image: Image) -> bool:
        """It keeps a mount busy, or a deleted file's space."""
        held = self._held[image]
        return held is not None and (bool(held.busy_mounts()) or held.is_deleted())

    def to_reopen(self, with_overwritten: bool) -> list[Image]:
        """Processes that still map them have their names again afterwards."""
        found = []
        for image, held in self._held.items():
            if image.should_reopen:
                if held is None or held.answers():
                    found.append(image)
            elif with_overwritten and held and image.elf and not held.is_guarded():
                self.reopen(image)
                if image.elf.is_rewritten():
                    found.append(image)
        return found

    def take_moved(self) -> set[Image]:
        """Those whose file is now another of the same content, since the last call."""
        moved, self._moved = self._moved, set()
        return moved

    def retire(self, images: list[Image]) -> None:
        for image in images:
            image.retire()
            if held := self._held.pop(image):
                held.close()
            self._weights.pop(image, None)
            self._moved.discard(image)
        self._unweighed = [image for image in self._unweighed if not image.is_retired]
        self._sum_weights()
        self._by_record = {k: v for k, v in self._by_record.items() if not v.is_retired}
        self._without_file = {k: v for k, v in self._without_file.items() if not v.is_retired}
        self._by_content = {
            key: remaining
            for key, alike in self._by_content.items()
            if (remaining := [image for image in alike if not image.is_retired])
        }

    def close(self) -> None:
        self.retire(list(self._held))

    def reopen(self, image: Image) -> None:
        """Before it is read at length. One who rewrites a shared file must not cost the others."""
        held = self._held[image]
        if held and held.spare and not held.is_as_opened() and held.spare.is_as_opened():
            self._move(image, held, held.spare)

    def _behind(self, mapped: Mapped, pid: int) -> Image:
        key = (mapped.device, mapped.inode, mapped.generation or 0, mapped.path)
        image = self._by_record.get(key) if mapped.generation is not None else None
        known = self._held[image] if image is not None else None
        if image is not None and known and known.user and known.is_as_opened():
            return image
        file = self._files.open_mapped(mapped, pid)
        if file is None:
            return self._stand_in(mapped)
        try:
            image, held = self._take(file, mapped, pid)
        except OSError as error:
            fs.close(file.fd)
            if isinstance(error, StalledError):
                raise
            return self._stand_in(mapped)
        # An inode keeps its number only while someone has it open.
        if mapped.inode and mapped.generation is not None and held.is_same(self._held[image]):
            self._by_record[key] = image
        return image

    def _take(self, file: OpenFile, mapped: Mapped, pid: int) -> tuple[Image, HeldFile]:
        held = HeldFile(file, fs.stat(file.fd), (mapped, pid))
        if file.changed_at > max(mapped.time, self.now) and fs.read(file.fd, 4, 0) == b"\x7fELF":
            held.close()  # the sample may be of what the file held before
            image = self._stand_in(mapped)
            image.should_reopen = True
            return image, held
        return self._equal_to(held, mapped.path) or self._add(mapped, file, held), held

    def _move(self, image: Image, held: HeldFile, other: HeldFile) -> None:
        if not held.is_same(other):
            self._by_record = {k: v for k, v in self._by_record.items() if v is not image}
        held.become(other)
        if image.tables:
            image.tables.origin = held.origin
        self._moved.add(image)

    def _sum_weights(self) -> None:
        self._is_too_heavy = sum(self._weights.values()) > self.table_limit

    def _equal_to(self, held: HeldFile, path: str) -> Image | None:
        """Takes over `held` if there is one."""
        for image in self._by_content.get((path, held.size), [])[-_MAX_COMPARISONS:]:
            known = self._held[image]
            if known is not None and known.can_stand_for(held):
                if known.user:
                    known.absorb(held)
                else:
                    self._move(image, known, held)
                return image
        return None

    def _add(self, mapped: Mapped, file: OpenFile, held: HeldFile) -> Image:
        try:
            elf = held.elf = Elf(file.fd).remember_content()
            tables: ElfTables | None = ElfTables(elf, self._search, file.origin)
        except BadFileError:
            tables = None
        image = Image(mapped, tables, is_unreadable=False)
        self._held[image] = held
        self._unweighed.append(image)
        self._by_content.setdefault((mapped.path, held.size), []).append(image)
        return image

    def _stand_in(self, mapped: Mapped) -> Image:
        key = (mapped.path, mapped.inode)
        if key not in self._without_file:
            has_file = mapped.inode != 0 or mapped.path == "[vdso]"
            image = self._without_file[key] = Image(mapped, None, is_unreadable=has_file)
            self._held[image] = None
        return self._without_file[key]
