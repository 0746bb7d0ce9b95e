"""`Unwinder`: unwinds and symbolizes registers and stack bytes that the caller supplies."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import chain
from struct import pack
from threading import Lock
from typing import Self, TypeVar

from ebpfprof import fs
from ebpfprof.api.values import Backtrace, Frame, frames_of, paths_of
from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.debug_files import default_search
from ebpfprof.binary.elf import PT_LOAD, open_program
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Mapped, MemoryChunk, OpenFile, Sample, Thread
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.symbolize.symbolizer import SymbolizerCache
from ebpfprof.unwind import unwinder
from ebpfprof.unwind.outcome import ADVICE, Outcome
from ebpfprof.unwind.sites import Site

_Path = TypeVar("_Path", bound=str | os.PathLike[str])

_ADDRESS_LIMIT = 1 << 60
_DUMMY_THREAD = Thread(1, 1, "", "")
_UNMAPPED = Line(Function("[unknown]", ""), 0)
_EXPLANATIONS = ADVICE | {
    Outcome.COMPLETE: "",
    Outcome.COPY_LIMIT: "the callers are beyond the bytes that were given; copy more of the stack",
    Outcome.BAD_PC: "an address is in none of the files; add its file, or check their addresses",
    Outcome.STACK_UNREADABLE: "the callers are outside the given bytes, or a register is missing",
}


class Unwinder:
    """Unwinds the stacks of one process, of any supported CPU. It needs neither BPF nor root.

    `files` maps each ELF file to the address at which its first byte was mapped; 0 means its
    link-time address. Reuse the object for many stacks, since it caches what it has read.
    """

    def __init__(
        self,
        files: Mapping[_Path, int],
        *,
        debug_dirs: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        with ExitStack() as cleanup:
            given = cleanup.enter_context(closing(_GivenFiles()))
            for path, address in zip(paths_of(list(files)), files.values(), strict=True):
                given.add(path, address)
            self._arch = given.arch()
            search = default_search(paths_of(debug_dirs))
            images = cleanup.enter_context(closing(Images(given, search, read_runtime_table)))
            self._symbolizers = SymbolizerCache(with_lines=True)
            cleanup.callback(self._symbolizers.clear)
            self._finalizer = weakref.finalize(self, cleanup.pop_all().close)
        self._space = AddressSpace(_DUMMY_THREAD.pid, images)
        for mapped in given.mappings:
            self._space.add(mapped)
        self._walker = unwinder.Unwinder()
        self._frames: dict[Site, tuple[Frame, ...]] = {}
        self._is_entry: dict[Site, bool] = {}
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def cpu(self) -> str:
        """The CPU of the files: `x86_64`, `i386`, `arm64`, `arm` or `riscv64`."""
        return self._arch.name

    def unwind(
        self,
        registers: Mapping[str, int] | Mapping[int, int],
        stack: bytes | bytearray | memoryview,
        stack_address: int | None = None,
    ) -> Backtrace:
        """Takes registers by name or DWARF number, and the memory from `stack_address` upward.

        `stack_address` defaults to SP. An incomplete stack is not an error: `ending` says why.
        """
        packed, sp = _pack_registers(self._arch, registers)
        start, data = sp if stack_address is None else stack_address, bytes(stack)
        if not 0 <= start < _ADDRESS_LIMIT:
            raise ProfilerError(f"invalid stack address {start:#x}: check SP and stack_address")
        sample = Sample(
            time=0,
            weight=1,
            thread=_DUMMY_THREAD,
            kernel_stack=b"",
            machine=self._arch.elf_machine,
            registers=packed,
            stack=[MemoryChunk(start, data)] if start else [],
            initial_sp=(1 << start.bit_length()) - 1,  # used only for the width of addresses
            cut_at=start + len(data),
        )
        with self._lock:
            if not self._finalizer.alive:
                raise ProfilerError("this Unwinder is closed: make another")
            sites, outcome = self._walk(sample)
            self._symbolize([site for site in dict.fromkeys(sites) if site not in self._frames])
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
        """A capture recognizes _start by the initial SP. Here there is only its symbol."""
        if site not in self._is_entry and site.image and site.image.elf:
            entry = site.image.elf.entry & ~self._arch.instruction_set_mask
            lines = self._symbolizers.symbolize(site.image, [entry, site.address]).frames
            names = {each[-1].function.name for each in lines.values()}
            self._is_entry[site] = len(names) == 1
        return self._is_entry.get(site, False)

    def _symbolize(self, sites: list[Site]) -> None:
        for image in {site.image for site in sites}:
            its_sites = [site for site in sites if site.image is image]
            addresses = [site.address for site in its_sites]
            lines = self._symbolizers.symbolize(image, addresses).frames if image else {}
            for site in its_sites:
                found = lines.get(site.address, [_UNMAPPED])
                address = site.address % (1 << 64)
                self._frames[site] = frames_of(found, image.path if image else "", address)


class _GivenFiles:
    """The caller's ELF files as a `FileSource`. A mapping's inode is its file's index plus 1."""

    def __init__(self) -> None:
        self._root = fs.Root("/")
        self._files: list[OpenFile] = []
        self._by_arch: dict[Arch, str] = {}
        self.mappings: list[Mapped] = []

    def add(self, path: str, address: int) -> None:
        if (fd := fs.open_regular(path)) is None:
            raise ProfilerError(f"{path} is not a readable file: check the path")
        self._files.append(OpenFile(fd, fs.Origin(self._root, os.path.realpath(path))))
        elf, arch = open_program(path, fd)
        self._by_arch[arch] = path
        linked_at = min(s.address - s.offset for s in elf.segments if s.kind == PT_LOAD)
        bias, added = address - linked_at if address else 0, []
        for segment in elf.code_segments():
            start, end = segment.address + bias, segment.address + segment.size + bias
            if address < 0 or end >= min(_ADDRESS_LIMIT, 256**arch.word_size):
                raise ProfilerError(f"{path} cannot be mapped at {address:#x}: check its address")
            for other in self.mappings:
                if start < other.end and other.start < end:
                    raise ProfilerError(f"{path} overlaps {other.path}: check their addresses")
            added.append(Mapped(0, 1, start, end, segment.offset, len(self._files), path))
        self.mappings += added

    def arch(self) -> Arch:
        if not self._by_arch:
            raise ProfilerError("no files were given: give the program and libraries")
        if len(self._by_arch) > 1:
            found = " and ".join(f"{path} is for {a.name}" for a, path in self._by_arch.items())
            raise ProfilerError(f"{found}: give the files of one process")
        return next(iter(self._by_arch))

    def open_mapped(self, mapped: Mapped, pid: int) -> OpenFile | None:
        file = self._files[mapped.inode - 1]
        return file._replace(fd=os.dup(file.fd))

    def kernel_symbols(self, addresses: list[int]) -> list[list[bytes]]:
        return []

    def kernel_build_id(self) -> str:
        return ""

    def close(self) -> None:
        while self._files:
            fs.close(self._files.pop().fd)


def _pack_registers(arch: Arch, given: Mapping[str, int] | Mapping[int, int]) -> tuple[bytes, int]:
    """Returns the registers as a sample holds them, and SP."""
    numbers, values = _numbers_of(arch.register_names, arch.pc, arch.sp), {}
    for name, value in given.items():
        number = numbers.get(name.lower() if isinstance(name, str) else name)
        if number is None:
            known = ", ".join(names.split()[0] for names in arch.register_names)
            raise ProfilerError(
                f"unknown register {name!r} for {arch.name}: expected one of {known}"
            )
        values[number] = value % 256**arch.word_size
    for number in (arch.pc, arch.sp, arch.return_register):
        if number not in values:
            name = arch.register_names[number].split()[0]
            raise ProfilerError(f"{arch.name} cannot be unwound without {name}: give that register")
    if arch.instruction_set_flag and values[arch.pc] & 1:  # as in a return address
        register, bit = arch.instruction_set_flag
        values[arch.pc] -= 1
        values[register] = values.get(register, 0) | 1 << bit
    in_order = [values.get(number, 0) for number in range(arch.register_count)]
    return pack(f"<{len(in_order)}Q", *in_order), values[arch.sp]


@cache
def _numbers_of(names: tuple[str, ...], pc: int, sp: int) -> dict[str | int, int]:
    numbers: dict[str | int, int] = {"pc": pc, "sp": sp}
    for number, aliases in enumerate(names):
        numbers |= dict.fromkeys((number, *aliases.split()), number)
    return numbers
