"""Unwinding without a capture: registers and stack bytes go in, and named frames come out."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from threading import Lock
from typing import Self, TypeVar

from ebpfprof.api.given_files import ADDRESS_LIMIT, GivenFiles
from ebpfprof.api.paths import paths_of
from ebpfprof.api.registers import pack_registers
from ebpfprof.api.values import Backtrace, Frame, frames_of
from ebpfprof.binary.debug_search import usual_search
from ebpfprof.errors import ProfilerError
from ebpfprof.events import MemoryChunk, Sample, Thread
from ebpfprof.process.images import Image, Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.profile.model import Function, Line
from ebpfprof.symbolize.frames import Symbolizer
from ebpfprof.unwind import unwinder
from ebpfprof.unwind.outcome import ADVICE, Outcome
from ebpfprof.unwind.sites import Site

_Path = TypeVar("_Path", bound=str | os.PathLike[str])

_NOBODY = Thread(1, 1, "", "")
_UNMAPPED = Line(Function("[unknown]", ""), 0)
_EXPLANATIONS = ADVICE | {
    Outcome.COMPLETE: "",
    Outcome.COPY_LIMIT: "the callers lie beyond the bytes that were given; copy more of the stack",
    Outcome.BAD_PC: "an address lies in none of the files; add its file, or check where each lies",
    Outcome.STACK_UNREADABLE: "the callers lie outside the given bytes, or a register is missing",
}


class Unwinder:
    """Unwinds the stacks of one process, of any supported CPU. It needs neither BPF nor root.

    `files` leads from each ELF file to the address at which its first byte was mapped; 0 stands
    for the address that it was linked at. Keep it for many stacks: it remembers what it has read.
    """

    def __init__(
        self,
        files: Mapping[_Path, int],
        *,
        debug_dirs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        with ExitStack() as cleanup:
            given = cleanup.enter_context(closing(GivenFiles()))
            for path, address in zip(paths_of(list(files)), files.values(), strict=True):
                given.add(path, address)
            self._arch = given.arch()
            search = usual_search(paths_of(debug_dirs))
            images = cleanup.enter_context(closing(Images(given, search)))
            self._cleanup = cleanup.pop_all()
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        self._space = AddressSpace(_NOBODY.pid, images)
        for mapped in given.mappings:
            self._space.add(mapped)
        self._walker = unwinder.Unwinder()
        self._finders: dict[Image, Symbolizer] = {}
        self._frames: dict[Site, tuple[Frame, ...]] = {}
        self._is_entry: dict[Site, bool] = {}
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def cpu(self) -> str:
        """That of the files: `x86_64`, `i386`, `arm64`, `arm` or `riscv64`."""
        return self._arch.name

    def unwind(
        self,
        registers: Mapping[str, int] | Mapping[int, int],
        stack: bytes | bytearray | memoryview,
        stack_address: int | None = None,
    ) -> Backtrace:
        """Takes registers by name or DWARF number, and the memory from `stack_address` upward.

        That is SP unless it is given. A walk that ends early is no error: `ending` tells why.
        """
        packed, sp = pack_registers(self._arch, registers)
        start, data = sp if stack_address is None else stack_address, bytes(stack)
        if not 0 <= start < ADDRESS_LIMIT:
            raise ProfilerError(f"no stack lies at {start:#x}: check SP and stack_address")
        sample = Sample(
            time=0,
            weight=1,
            thread=_NOBODY,
            kernel_stack=b"",
            machine=self._arch.elf_machine,
            registers=packed,
            stack=[MemoryChunk(start, data)] if start else [],
            initial_sp=(1 << start.bit_length()) - 1,  # only tells how wide addresses are
            cut_at=start + len(data),
        )
        with self._lock:
            if not self._finalizer.alive:
                raise ProfilerError("this Unwinder is closed: make another")
            sites, outcome = self._walk(sample)
            self._name([site for site in dict.fromkeys(sites) if site not in self._frames])
        frames = tuple(chain.from_iterable(map(self._frames.__getitem__, sites)))
        return Backtrace(frames=frames, ending=outcome.value, explanation=_EXPLANATIONS[outcome])

    def close(self) -> None:
        """Closes its files."""
        with self._lock:
            self._finalizer()

    def _walk(self, sample: Sample) -> tuple[list[Site], Outcome]:
        found, table = self._walker.walk(sample, self._space), self._walker.table
        sites = [table.sites[number] for number in memoryview(found.sites).cast("i")]
        for depth, site in enumerate(sites[1:], 2):
            if site.is_entry_code and self._is_in_entry_function(site):
                return sites[:depth], Outcome.COMPLETE
        return sites, found.outcome

    def _is_in_entry_function(self, site: Site) -> bool:
        """A capture tells _start by the program's first SP. Here only its symbol can."""
        if site not in self._is_entry and site.image and site.image.elf:
            entry = site.image.elf.entry & ~self._arch.instruction_set_mask
            lines = self._finder_of(site.image).frames_at([entry, site.address])
            names = {each[-1].function.name for each in lines.values()}
            self._is_entry[site] = len(names) == 1
        return self._is_entry.get(site, False)

    def _name(self, sites: list[Site]) -> None:
        for image in {site.image for site in sites}:
            its_sites = [site for site in sites if site.image is image]
            addresses = [site.address for site in its_sites]
            lines = self._finder_of(image).frames_at(addresses) if image else {}
            for site in its_sites:
                found = lines.get(site.address, [_UNMAPPED])
                address = site.address % (1 << 64)
                self._frames[site] = frames_of(found, image.path if image else "", address)

    def _finder_of(self, image: Image) -> Symbolizer:
        if image not in self._finders:
            finder = Symbolizer(image, with_lines=True, is_lasting=True)
            self._finders[image] = self._cleanup.enter_context(closing(finder))
        return self._finders[image]
