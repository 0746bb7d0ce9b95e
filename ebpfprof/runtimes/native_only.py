"""A runtime whose frames we cannot read. All we can do is tell which stacks run through it."""

# Compiled with mypyc.

from collections.abc import Callable, Iterable
from typing import Final

from ebpfprof.arch.arm import ARM
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symtab import own_symbols
from ebpfprof.events import Sample
from ebpfprof.process.space import Mapping
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.gaps import MissingFrames
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

Covers = Callable[[Site], bool]  # whether a native frame stands for frames of the language


class Functions:
    """Some of one file's."""

    def __init__(self, path: str, bounds: Iterable[tuple[int, int]]) -> None:
        self._path = path
        self._bounds = [(start, start + size) for start, size in bounds]

    def covers(self, site: Site) -> bool:
        address, image = site.address, site.image
        for start, end in self._bounds:
            if start <= address < end:
                return image is not None and image.path == self._path
        return False


WHOLE_FILE: Final = [(0, 1 << 60)]


def symbol_bounds(elf: Elf, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The start and size of those that the file has, without the Thumb bit."""
    table = own_symbols(elf)
    found = table.find(names) if table else {}
    mask = ~1 if elf.machine == ARM.elf_machine else -1
    return {name: (start & mask, size) for name, (start, size) in found.items() if size}


def is_generated(site: Site) -> bool:
    """Whether it is in code that has no ELF file, and that no perf map names."""
    image = site.image
    return image is not None and image.elf is None and not image.is_unreadable


class NativeOnly(Runtime):
    def __init__(self, covers: Covers, gap: MissingFrames) -> None:
        self._covers = covers
        self._gap = gap

    def merges_frames(self) -> bool:
        return True

    def gap_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        for index in range(frame_list.count):
            if self._covers(frame_list.site(index)):
                return self._gap
        return None

    def prefetch(self, sample: Sample) -> bool:
        return True

    def can_wait(self) -> bool:
        return True

    def forked(self, pid: int) -> Runtime | None:
        return self


def native_only(covers: Covers, cause: str, remedy: str) -> Attach:
    """Both are whole sentences but for their full stops."""

    def attach(host: RuntimeContext, pid: int, mapping: Mapping) -> Runtime:
        return NativeOnly(covers, unsupported(host, cause, remedy))

    return attach


def unsupported(host: RuntimeContext, cause: str, remedy: str) -> MissingFrames:
    return host.gap(Outcome.RUNTIME_UNSUPPORTED, f"shows native frames only: {cause}. {remedy}.")
