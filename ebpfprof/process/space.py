"""The executable mappings of one process."""

# Compiled with mypyc.

import os
import re
from typing import Final

from ebpfprof.events import UPROBES_PAGE, Mapped
from ebpfprof.native import i64
from ebpfprof.process.images import Image, Images

FOREVER: Final = 1 << 62
# The vDSO, the loader and the C library, which stay where they are until the program ends.
_PERMANENT: Final = re.compile(r"\[vdso\]|(.*/)?(ld-[^/]*|ld|libc|libc-[\d.]+)\.so(\.\d+)?")


class CodeMapping:
    """The part of a mapping, from `start` up to `end`, that no later mapping has replaced."""

    def __init__(self, origin: Mapped, start: i64, end: i64, image: Image | None = None) -> None:
        self.origin = origin
        self.start = start
        self.end = end
        self.to_offset: i64 = origin.file_offset - origin.start  # add to a run-time address
        self.image = image
        self.replaced: Mapped | None = None  # a file that was here before; this may be its copy

    def part(self, start: i64, end: i64) -> "CodeMapping":
        part = CodeMapping(self.origin, start, end, self.image)
        part.replaced = self.replaced
        return part


class AddressSpace:
    """perf reports no munmap, so a mapping stays until another replaces it."""

    def __init__(self, pid: int, images: Images) -> None:
        self.pid = pid
        self.program: CodeMapping | None = None
        self.executable = ""  # the path of `program`
        self.cgroup = ""
        self.has_run = False  # whether a sample has had its PC in one of the mappings
        self.mappings_lost_until: i64 = 0  # until this time, some mappings may be missing
        self.uretprobe_trampoline: i64 = -1  # where functions with a uretprobe return to
        self.images_to_detect: list[tuple[CodeMapping, Image]] = []  # may hold a runtime
        self.mappings: list[CodeMapping] = []  # sorted, and never overlapping
        self.changes: i64 = 0  # of the mappings
        self._seen_images: set[Image] = set()
        self._images = images
        self._unreadable: dict[CodeMapping, Image] = {}

    def forked(self, pid: int, time: i64) -> "AddressSpace":
        child = AddressSpace(pid, self._images)
        child.program = self.program
        child.executable = self.executable
        child.has_run = True
        child.mappings_lost_until = FOREVER if time < self.mappings_lost_until else 0
        child.uretprobe_trampoline = self.uretprobe_trampoline
        child.mappings = self.mappings.copy()
        return child

    def add(self, mapped: Mapped) -> None:
        new = CodeMapping(mapped, mapped.start, mapped.end)
        for old in self.put(new):
            new.replaced = new.replaced or (old.origin if old.origin.inode else old.replaced)
        if not mapped.inode and mapped.path == UPROBES_PAGE:
            self.uretprobe_trampoline = new.start
        if mapped.inode and (
            self.program is None or _is_run_by_loader(self.executable, mapped.path)
        ):
            self.program, self.executable = new, mapped.path

    def put(self, new: CodeMapping) -> list[CodeMapping]:
        """Returns the mappings that it replaces, wholly or partly."""
        first = last = self._first_ending_after(new.start)
        while last < len(self.mappings) and self.mappings[last].start < new.end:
            last += 1
        pieces = [new]
        if first < last:
            low, high = self.mappings[first], self.mappings[last - 1]
            if low.start < new.start:
                pieces.insert(0, low.part(low.start, new.start))
            if high.end > new.end:
                pieces.append(high.part(new.end, high.end))
        replaced = self.mappings[first:last]
        self.mappings[first:last] = pieces
        self.changes += 1
        return replaced

    def forget_mappings(self, until: i64) -> None:
        """After lost records, keeps only the mappings that nothing can have replaced."""
        self.mappings = [each for each in self.mappings if self._is_permanent(each.origin.path)]
        self.changes += 1
        self._unreadable.clear()
        self.mappings_lost_until, self.has_run = until, True

    def _is_permanent(self, path: str) -> bool:
        return path in (self.executable, UPROBES_PAGE) or _PERMANENT.fullmatch(path) is not None

    def release(self) -> None:
        """Drops the references to images, once the process has ended."""
        self.program = None
        self.mappings = []
        self.changes += 1
        self._unreadable.clear()
        self._seen_images.clear()

    def origins(self) -> list[Mapped]:
        return [mapping.origin for mapping in self.mappings]

    def find(self, address: i64) -> CodeMapping | None:
        index = self._first_ending_after(address)
        if index < len(self.mappings) and self.mappings[index].start <= address:
            return self.mappings[index]
        return None

    def image_of(self, mapping: CodeMapping) -> Image:
        """Most mapped files never appear in a stack, so each is opened on first use."""
        image = mapping.image
        if image is None or image.is_retired:
            image = self._open(mapping)
        image.used_at = self._images.now
        if not image.has_no_runtime and image not in self._seen_images:
            self._seen_images.add(image)
            self.images_to_detect.append((mapping, image))
        return image

    def _open(self, mapping: CodeMapping) -> Image:
        """A failure is kept per process: a relative that shares the mapping may reach the file."""
        image = self._unreadable.get(mapping)
        if image is None or image.is_retired:
            image = self._images.image_for(mapping.origin, self.pid)
            if image.is_unreadable:
                self._unreadable[mapping] = image
            else:
                mapping.image = image
        return image

    def _first_ending_after(self, address: i64) -> i64:
        low: i64 = 0
        high: i64 = len(self.mappings)
        while low < high:
            middle = (low + high) >> 1
            if self.mappings[middle].end <= address:
                low = middle + 1
            else:
                high = middle
        return low


def _is_run_by_loader(executable: str, path: str) -> bool:
    """As in `ld.so PROGRAM`, where the loader is what the kernel runs."""
    if "/ld" not in executable:
        return False
    loader = os.path.basename(executable)
    return (
        loader.startswith(("ld-", "ld.so"))
        and ".so" in loader
        and ".so" not in os.path.basename(path)
    )
