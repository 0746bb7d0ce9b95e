"""The executable mappings of one process."""

# Compiled with mypyc.

import os
import re
from typing import Final

from ebpfprof.events import UPROBES_PAGE, Mapped
from ebpfprof.native import i64
from ebpfprof.process.images import Image, Images

_FOR_EVER: Final = 1 << 62
# The vDSO, the loader and the C library, which stay where they are until the program ends.
_LASTING: Final = re.compile(r"\[vdso\]|(.*/)?(ld-[^/]*|ld|libc|libc-[\d.]+)\.so(\.\d+)?")


class CodeMapping:
    """What is left of a mapping, from `start` up to `end`."""

    def __init__(self, origin: Mapped, start: i64, end: i64, image: Image | None = None) -> None:
        self.origin = origin
        self.start = start
        self.end = end
        self.to_offset: i64 = origin.file_offset - origin.start  # add to a run-time address
        self.image = image


class AddressSpace:
    """The kernel reports no unmapping, so a mapping stays until another takes its place."""

    def __init__(self, pid: int, images: Images) -> None:
        self.pid = pid
        self.program: CodeMapping | None = None
        self.executable = ""  # the path of `program`
        self.cgroup = ""
        self.has_run = False  # whether a sample has shown a PC in it
        self.doubt_until: i64 = 0  # before this time, code may be missing from its mappings
        self.return_trap: i64 = -1  # where functions with a uretprobe return to
        self.unexamined: list[tuple[CodeMapping, Image]] = []  # to be searched for language runtimes
        self._met: set[Image] = set()
        self._images = images
        self._mappings: list[CodeMapping] = []  # sorted, and never overlapping
        self._unreadable: dict[CodeMapping, Image] = {}

    def forked(self, pid: int, time: i64) -> "AddressSpace":
        child = AddressSpace(pid, self._images)
        child.program = self.program
        child.executable = self.executable
        child.has_run = True
        child.doubt_until = _FOR_EVER if time < self.doubt_until else 0
        child.return_trap = self.return_trap
        child._mappings = self._mappings.copy()
        return child

    def add(self, mapped: Mapped) -> None:
        new = CodeMapping(mapped, mapped.start, mapped.end)
        first = last = self._first_ending_after(new.start)
        while last < len(self._mappings) and self._mappings[last].start < new.end:
            last += 1
        pieces = [new]
        if first < last:
            low, high = self._mappings[first], self._mappings[last - 1]
            if low.start < new.start:
                pieces.insert(0, CodeMapping(low.origin, low.start, new.start, low.image))
            if high.end > new.end:
                pieces.append(CodeMapping(high.origin, new.end, high.end, high.image))
        self._mappings[first:last] = pieces
        if not mapped.inode and mapped.path == UPROBES_PAGE:
            self.return_trap = new.start
        if mapped.inode and (self.program is None or _is_started_by(self.executable, mapped.path)):
            self.program, self.executable = new, mapped.path

    def doubt(self, until: i64) -> None:
        """Keeps only the mappings that nothing can have replaced."""
        self._mappings = [each for each in self._mappings if self._is_lasting(each.origin.path)]
        self._unreadable.clear()
        self.doubt_until, self.has_run = until, True

    def _is_lasting(self, path: str) -> bool:
        return path in (self.executable, UPROBES_PAGE) or _LASTING.fullmatch(path) is not None

    def release(self) -> None:
        """The process has ended."""
        self.program = None
        self._mappings = []
        self._unreadable.clear()
        self._met.clear()

    def size(self) -> int:
        return len(self._mappings)

    def origins(self) -> list[Mapped]:
        return [mapping.origin for mapping in self._mappings]

    def images(self) -> list[Image]:
        return [mapping.image for mapping in self._mappings if mapping.image is not None]

    def find(self, address: i64) -> CodeMapping | None:
        index = self._first_ending_after(address)
        if index < len(self._mappings) and self._mappings[index].start <= address:
            return self._mappings[index]
        return None

    def image_of(self, mapping: CodeMapping) -> Image:
        """Most mapped files never show in a stack, so each is opened on first need."""
        image = mapping.image
        if image is None or image.is_retired:
            image = self._open(mapping)
        image.used_at = self._images.now
        if not image.is_plain and image not in self._met:
            self._met.add(image)
            self.unexamined.append((mapping, image))
        return image

    def _open(self, mapping: CodeMapping) -> Image:
        """Relatives share mappings, and a file out of one's reach may be within another's."""
        image = self._unreadable.get(mapping)
        if image is None or image.is_retired:
            image = self._images.behind(mapping.origin, self.pid)
            if image.is_unreadable:
                self._unreadable[mapping] = image
            else:
                mapping.image = image
        return image

    def _first_ending_after(self, address: i64) -> i64:
        low: i64 = 0
        high: i64 = len(self._mappings)
        while low < high:
            middle = (low + high) >> 1
            if self._mappings[middle].end <= address:
                low = middle + 1
            else:
                high = middle
        return low


def _is_started_by(executable: str, path: str) -> bool:
    """As in `ld.so PROGRAM`, where the loader is what the kernel runs."""
    if "/ld" not in executable:
        return False
    loader = os.path.basename(executable)
    return (
        loader.startswith(("ld-", "ld.so"))
        and ".so" in loader
        and ".so" not in os.path.basename(path)
    )

Mapping = CodeMapping  # FORWARD  # noqa  # fmt: skip
