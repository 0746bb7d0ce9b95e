"""The code behind mappings, opened once however many processes map it."""

# Compiled with mypyc.

import resource
from typing import Final

from ebpfprof import fs
from ebpfprof.binary.debug_search import DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.tables import Tables
from ebpfprof.events import FileSource, Mapped, OpenFile
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64
from ebpfprof.process.held_files import HeldFile

MAX_IMAGES: Final = 1024
MAX_TABLE_BYTES = 512 << 20  # of them all; any user can run files whose tables are huge

_MAX_COMPARISONS: Final = 4


class Image:
    """An ELF file, or code that has none: anonymous, foreign, or out of our reach."""

    def __init__(self, first_mapping: Mapped, tables: Tables | None, is_unreadable: bool) -> None:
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
            tables: Tables | None = Tables(elf, self._search, file.origin)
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
