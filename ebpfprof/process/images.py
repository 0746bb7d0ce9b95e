"""The files behind mappings. Each is opened once, however many processes map it."""

# Compiled with mypyc.

import os
import resource
from typing import Final

from ebpfprof import fs
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.tables import ElfTables, ReadRuntimeTable
from ebpfprof.events import FileSource, Mapped, OpenFile
from ebpfprof.fs.mounts import mount_of, permanent_mounts
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64

_MAX_IMAGES: Final = 1024
_MAX_TABLE_BYTES: Final = 512 << 20  # of all images; any user can run files with huge tables

_MAX_COMPARED_IMAGES: Final = 4
_MAX_COMPARED_BYTES: Final = 64 << 20
_MAX_CACHED_COMPARISONS: Final = 1024
_BLOCK_BYTES: Final = 256 << 10


class Image:
    """An ELF file, or code without one: anonymous memory, another format, or an unreadable file."""

    def __init__(
        self, first_mapping: Mapped, tables: ElfTables | None, is_unreadable: bool
    ) -> None:
        self.path = first_mapping.path
        self.tables = tables
        self.elf = tables.elf if tables else None
        self.is_unreadable = is_unreadable
        self.used_at: i64 = 0
        self.is_retired = False
        self.should_reopen = False  # a second try may be able to read it
        self.has_no_runtime = False  # known to hold no language runtime

    def retire(self) -> None:
        if self.tables:
            self.tables.close()
        self.tables = self.elf = None
        self.is_retired = True

    def address_of(self, offset: int) -> int:
        """Returns the link address of a file offset, or the offset if no ELF segment has it."""
        address = self.elf.link_address(offset) if self.elf else None
        return offset if address is None else address

    def load_bias(self, mapped: Mapped) -> int:
        """Returns the run-time address minus the link address."""
        mapped_end = mapped.file_offset + mapped.end - mapped.start
        bias = mapped.start - mapped.file_offset
        for segment in self.elf.code_segments() if self.elf else []:
            if segment.offset < mapped_end and mapped.file_offset < segment.offset + segment.size:
                return bias + segment.offset - segment.address
        return bias


class ImageFile:
    """The open file of an image. Another file with the same content can take its place."""

    def __init__(self, file: OpenFile, status: os.stat_result, user: tuple[Mapped, int]) -> None:
        self.size, self.inode = status.st_size, status.st_ino
        self.origin = file.origin
        self.elf: Elf | None = None  # distinguishes a write that kept the mtime from chmod or rm
        self.user: tuple[Mapped, int] | None = user  # a mapping of the file, and a pid that has it
        self.unused_since = 0.0  # valid while there is no user
        self.spare: ImageFile | None = None  # another file with the same content
        self._fd = file.fd
        self._status = status
        self._busy_mounts: frozenset[int] | None = None
        self._comparisons: dict[tuple[int, int, int], bool] = {}

    def is_unchanged(self) -> bool:
        now, then = fs.status_of(self._fd), self._status
        if now is None or (now.st_size, now.st_mtime_ns) != (self.size, then.st_mtime_ns):
            return False
        return now.st_ctime_ns == then.st_ctime_ns or not (self.elf and self.elf.is_rewritten())

    def is_stalled(self) -> bool:
        try:
            fs.status_of(self._fd)
        except StalledError:
            return True
        return False

    def is_guarded(self) -> bool:
        return fs.is_guarded(self._fd)

    def is_deleted(self) -> bool:
        return not self.is_guarded() and not (fs.status_of(self._fd) or self._status).st_nlink

    def is_same_inode(self, other: "ImageFile | None") -> bool:
        return other is not None and os.path.samestat(self._status, other._status)

    def is_equivalent(self, other: "ImageFile") -> bool:
        """Compares the content. Build ids would not do: anyone can write any id into a file."""
        try:
            if not self.is_unchanged():
                return False
        except StalledError:
            return False
        version = (other._status.st_dev, other._status.st_ino, other._status.st_ctime_ns)
        if version not in self._comparisons:
            if len(self._comparisons) == _MAX_CACHED_COMPARISONS:
                self._comparisons.clear()
            self._comparisons[version] = self.is_same_inode(other) or self._has_content_of(other)
        return self._comparisons[version]

    def keep_as_spare(self, equivalent: "ImageFile") -> None:
        if self.is_same_inode(equivalent):
            equivalent.close()
        else:
            self.drop_spare()
            self.spare = equivalent

    def switch_to(self, equivalent: "ImageFile") -> None:
        """Our descriptor keeps its number, since the image's tables read through it."""
        os.dup2(equivalent._fd, self._fd, inheritable=False)
        self._status, self._busy_mounts = equivalent._status, None
        self.inode, self.origin, self.user = equivalent.inode, equivalent.origin, equivalent.user
        if equivalent is self.spare:
            self.spare = None
        equivalent.close()

    def drop_spare(self) -> None:
        if self.spare:
            self.spare.close()
        self.spare = None

    def busy_mounts(self) -> frozenset[int]:
        """The mounts that this file and its root keep from being unmounted."""
        if self._busy_mounts is None:
            roots = [self.origin.root.mount] if self.origin else []
            self._busy_mounts = frozenset([mount_of(self._fd), *roots]) - permanent_mounts()
        return self._busy_mounts

    def close(self) -> None:
        fs.close(self._fd)
        self.origin = None
        self.drop_spare()

    def _has_content_of(self, other: "ImageFile") -> bool:
        if self.is_guarded() or other.is_guarded():
            return False  # a file that can stall must not delay the users of the other
        ours, theirs = self._status, other._status
        # Overlays and snapshots of one container image show one inode, each on its own device.
        is_view = (ours.st_ino, ours.st_ctime_ns) == (theirs.st_ino, theirs.st_ctime_ns)
        size = _BLOCK_BYTES if is_view else self.size
        try:
            return size <= _MAX_COMPARED_BYTES and all(
                os.pread(self._fd, _BLOCK_BYTES, at) == os.pread(other._fd, _BLOCK_BYTES, at)
                for at in range(0, size, _BLOCK_BYTES)
            )
        except OSError:
            return False


class Images:
    """The open images. When `is_overfull`, the pipeline symbolizes some and then retires them."""

    def __init__(
        self,
        files: FileSource,
        search: DebugSearch | None = None,
        read_runtime_table: ReadRuntimeTable | None = None,
    ) -> None:
        self.search = search or DebugSearch()
        self.now: i64 = 0  # the time of the current sample
        self.limit: int = min(_MAX_IMAGES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        self.table_limit: int = _MAX_TABLE_BYTES
        self._source = files
        self._read_runtime_table = read_runtime_table
        self._files: dict[Image, ImageFile | None] = {}
        self._unmeasured: list[Image] = []
        self._table_bytes: dict[Image, int] = {}
        self._is_over_table_limit = False
        self._moved: set[Image] = set()
        # An image is found again by perf's record, by its content, or by its name alone.
        self._by_record: dict[tuple[int, int, int, str], Image] = {}
        self._by_path_and_size: dict[tuple[str, int], list[Image]] = {}
        self._without_file: dict[tuple[str, int], Image] = {}

    def __len__(self) -> int:
        return len(self._files)

    def image_for(self, mapped: Mapped, pid: int) -> Image:
        """Returns the image of a mapping that process `pid` has. Raises StalledError."""
        try:
            return self._find_or_open(mapped, pid)
        except StalledError:
            self.warn(f"{mapped.path}: its file system does not answer.")
            raise

    def warn(self, line: str) -> None:
        self.search.warn(line)

    def is_overfull(self) -> bool:
        # A new image is measured only here, after the walk that has read its tables.
        if self._unmeasured:
            for image in self._unmeasured:
                if image.tables:
                    self._table_bytes[image] = image.tables.footprint()
            self._unmeasured = []
            self._check_table_limit()
        return self._is_over_table_limit or len(self._files) > self.limit

    def update_sizes(self) -> None:
        """Has all images measured again, since tables grow with use."""
        self._unmeasured = list(self._files)

    def least_recently_used(self) -> list[Image]:
        return sorted(self._files, key=lambda image: image.used_at)

    def open_files(self) -> dict[Image, ImageFile]:
        return {image: file for image, file in self._files.items() if file}

    def holds_mount_or_space(self, image: Image) -> bool:
        """Whether it keeps a mount busy, or keeps a deleted file's disk space."""
        file = self._files[image]
        return file is not None and (bool(file.busy_mounts()) or file.is_deleted())

    def to_reopen(self, with_overwritten: bool) -> list[Image]:
        """Returns the images to retire so that the next sample opens their files again."""
        found = []
        for image, file in self._files.items():
            if image.should_reopen:
                if file is None or not file.is_stalled():
                    found.append(image)
            elif with_overwritten and file and image.elf and not file.is_guarded():
                self.reopen(image)
                if image.elf.is_rewritten():
                    found.append(image)
        return found

    def reopen(self, image: Image) -> None:
        """Switches to the spare if the file has changed. Call it before reading much of it.

        Then a user who overwrites their copy of a shared image does not affect the others.
        """
        file = self._files[image]
        if file and file.spare and not file.is_unchanged() and file.spare.is_unchanged():
            self._move(image, file, file.spare)

    def take_moved(self) -> set[Image]:
        """Returns the images that have switched to an equivalent file since the last call."""
        moved, self._moved = self._moved, set()
        return moved

    def retire(self, images: list[Image]) -> None:
        for image in images:
            image.retire()
            if file := self._files.pop(image):
                file.close()
            self._table_bytes.pop(image, None)
            self._moved.discard(image)
        self._unmeasured = [image for image in self._unmeasured if not image.is_retired]
        self._check_table_limit()
        self._by_record = {k: v for k, v in self._by_record.items() if not v.is_retired}
        self._without_file = {k: v for k, v in self._without_file.items() if not v.is_retired}
        self._by_path_and_size = {
            key: remaining
            for key, similar in self._by_path_and_size.items()
            if (remaining := [image for image in similar if not image.is_retired])
        }

    def close(self) -> None:
        self.retire(list(self._files))

    def _find_or_open(self, mapped: Mapped, pid: int) -> Image:
        key = (mapped.device, mapped.inode, mapped.generation or 0, mapped.path)
        image = self._by_record.get(key) if mapped.generation is not None else None
        known = self._files[image] if image is not None else None
        if image is not None and known and known.user and known.is_unchanged():
            return image
        opened = self._source.open_mapped(mapped, pid)
        if opened is None:
            return self._placeholder(mapped)
        try:
            file = ImageFile(opened, fs.stat(opened.fd), (mapped, pid))
            image = self._image_for(mapped, opened, file)
        except OSError as error:
            fs.close(opened.fd)
            if isinstance(error, StalledError):
                raise
            return self._placeholder(mapped)
        # An inode number can be reused unless we keep that very inode open.
        if (
            mapped.inode
            and mapped.generation is not None
            and file.is_same_inode(self._files[image])
        ):
            self._by_record[key] = image
        return image

    def _image_for(self, mapped: Mapped, opened: OpenFile, file: ImageFile) -> Image:
        """Takes over the file."""
        is_newer_than_sample = opened.changed_at > max(mapped.time, self.now)
        if is_newer_than_sample and fs.read(opened.fd, 4, 0) == b"\x7fELF":
            file.close()  # the sample may be of its previous content
            image = self._placeholder(mapped)
            image.should_reopen = True
            return image
        key = (mapped.path, file.size)
        for image in self._by_path_and_size.get(key, [])[-_MAX_COMPARED_IMAGES:]:
            known = self._files[image]
            if known is not None and known.is_equivalent(file):
                if known.user:
                    known.keep_as_spare(file)
                else:
                    self._move(image, known, file)
                return image
        try:
            elf = file.elf = Elf(opened.fd).remember_content()
            tables: ElfTables | None = ElfTables(
                elf, self.search, opened.origin, self._read_runtime_table
            )
        except BadFileError:
            tables = None
        image = Image(mapped, tables, is_unreadable=False)
        self._files[image] = file
        self._unmeasured.append(image)
        self._by_path_and_size.setdefault(key, []).append(image)
        return image

    def _placeholder(self, mapped: Mapped) -> Image:
        key = (mapped.path, mapped.inode)
        if key not in self._without_file:
            has_file = mapped.inode != 0 or mapped.path == "[vdso]"
            image = self._without_file[key] = Image(mapped, None, is_unreadable=has_file)
            self._files[image] = None
        return self._without_file[key]

    def _move(self, image: Image, file: ImageFile, equivalent: ImageFile) -> None:
        if not file.is_same_inode(equivalent):
            self._by_record = {k: v for k, v in self._by_record.items() if v is not image}
        file.switch_to(equivalent)
        if image.tables:
            image.tables.origin = file.origin
        self._moved.add(image)

    def _check_table_limit(self) -> None:
        self._is_over_table_limit = sum(self._table_bytes.values()) > self.table_limit
