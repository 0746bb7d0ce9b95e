"""Names addresses in the running kernel. An address gets the right name, or none.

Symbols are handled as lines of /proc/kallsyms. Their addresses have a fixed width, so the lines can
be sorted and compared without parsing them.
"""

import mmap
import os
import re
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, pairwise
from struct import pack
from typing import NamedTuple

from ebpfprof.binary.elf import build_id_in
from ebpfprof.capture.bpf.loaders import BpfSettings, BpfSource, LoaderError, load_with_libbpf
from ebpfprof.linux import bpf, procfs
from ebpfprof.linux.host import KernelModule, KernelModules, kernel_version
from ebpfprof.symbolize import kernel
from ebpfprof.symbolize.kernel import KernelSymbol

_TEXT_START = b" _stext\n"
_END_MARK = b" A end\n"  # a line that we add where code ends
_MODULE_SUFFIX = b"]\n"  # the lines of BPF programs have it too
_PSEUDO_MODULES = ("[bpf]", "[__builtin__")
_LOCAL_LABEL = re.compile(rb" [.$]")
_BLOCK_BYTES = 32 << 10

_LOOKUP_SOURCE = BpfSource("names", {"name_address": bpf.RAW_TRACEPOINT_PROGRAM})
_LOOKUP_SETTINGS = BpfSettings(0, own=(int.from_bytes(b"%pS\0", "little"),))
_LOOKUP_KERNEL = (5, 13)  # the first with bpf_snprintf
_ANSWER_BYTES = 1024
_ANSWER = re.compile(rb"(\S+)\+0x(\w+)/0x(\w+)(?: (\[\S+\]))?\0")
_BPF_SYMBOL = re.compile(rb"bpf_(prog_[0-9a-f]{16}|trampoline_\d|dispatcher_xdp$|_\w+_ops_)")
# It is loaded after the recording, perhaps at an address where sampled code was.
_LOOKUP_PROGRAM = re.compile(rb"bpf_prog_\w{16}_name_address")

_OVERFLOW_ALIAS = 1 << 16  # used for all code once there are too many aliases
_ALIAS_LIMIT = 1 << 30  # no kernel has code below this
_MAX_ALIASES = 1 << 16
_MAX_CHANGES = 1 << 17
_MAX_UNCHANGED_STACKS = 1 << 13
_PAGE_BITS = 12

_LINES_PER_PAGE = 32
_MAX_ANSWERS = 1 << 14


class CodeRange(NamedTuple):
    start: int
    end: int
    name: bytes  # with its module, as in /proc/kallsyms


class RunningKernel:
    """The sources of symbols: /proc/kallsyms, the list of modules, and a BPF program."""

    def __init__(self) -> None:
        self._modules = KernelModules()

    def modules(self) -> frozenset[KernelModule]:
        return self._modules.loaded()

    def kallsyms(self) -> Iterator[list[bytes]]:
        """Yields blocks of lines, with one name for each address."""
        last = b""
        with suppress(OSError), open("/proc/kallsyms", "rb", _BLOCK_BYTES) as file:
            while lines := file.readlines(_BLOCK_BYTES):
                digits = lines[0].index(b" ")
                # Modules come last, and on riscv64 they keep their local labels.
                if lines[-1].endswith(_MODULE_SUFFIX):
                    lines = [line for line in lines if not _LOCAL_LABEL.search(line)]
                # At one address, the kernel lists its preferred name first.
                lines = [
                    line
                    for previous, line in pairwise([last, *lines])
                    if line[:digits] != previous[:digits] or _is_text_start(line)
                ]
                if lines:
                    last = lines[-1]
                    yield lines

    def look_up(self, addresses: list[int], digits: int) -> list[bytes] | None:
        """Has the kernel name sorted addresses, which spares the 80 ms of reading kallsyms.

        Returns None if that does not work here.
        """
        with suppress(LoaderError, OSError):
            lines = [
                _line(digits, address, name) if name else _end_mark(digits, address)
                for address, name in _look_up_with_bpf(addresses)
            ]
            return None if any(map(_LOCAL_LABEL.search, lines)) else lines
        return None


def _look_up_with_bpf(addresses: list[int]) -> Iterator[tuple[int, bytes]]:
    """Yields the start and name of each symbol. An address with no symbol has an empty name."""
    with ExitStack() as cleanup:
        fd = bpf.create_map("answer", bpf.ARRAY, 4, _ANSWER_BYTES, 1, bpf.MMAPABLE)
        cleanup.callback(os.close, fd)
        [program] = load_with_libbpf(_LOOKUP_SOURCE, {"answer": fd}, _LOOKUP_SETTINGS).values()
        cleanup.callback(os.close, program)
        answer = cleanup.enter_context(bpf.map_memory(fd, _ANSWER_BYTES))
        end = 0
        for address in addresses:
            if address < end:
                continue
            length = bpf.run_program(program, (address,))
            if not 0 < length <= _ANSWER_BYTES:
                raise OSError("bpf_snprintf has failed")
            found = _ANSWER.fullmatch(answer[:length])
            if found and not _LOOKUP_PROGRAM.fullmatch(found[1]):
                name, offset, size, module = found.groups()
                module = module or (b"[bpf]" if _BPF_SYMBOL.match(name) else b"")
                start = address - int(offset, 16)
                end = start + int(size, 16)
                yield start, name + b"\t" + module if module else name
            else:
                yield address, b""


class KernelCodeChanges:
    """The BPF programs and modules that are loaded or unloaded during a recording.

    Kernel frames are named long after they are sampled, when other code may be at their addresses.
    So once a range has changed, a sample's addresses in it are replaced by aliases: low addresses
    with symbols of their own, for the code that was there at the sample's time. A real address in
    such a range is therefore from before its first change.
    """

    def __init__(self) -> None:
        self.has_any = False
        self.has_gap = False  # some records of BPF programs are missing
        # By page and then by code: the times of its changes, each with whether it was unloaded.
        self._changes: dict[int, dict[CodeRange, list[tuple[int, bool]]]] = {}
        self._count = 0
        self._bounds: list[int] = []  # of the changed ranges, in order: start, end, start...
        self._unchanged_stacks: set[bytes] = set()
        self._aliases: list[CodeRange] = []  # in order
        self._alias_starts: dict[tuple[bytes, int], int] = {}

    def add(self, code: CodeRange, time: int, is_unloaded: bool) -> None:
        """Changes may be added in any order."""
        self._count += 1
        self.has_gap |= self._count > _MAX_CHANGES
        if self.is_unreliable(code.name):
            return
        self.has_any = True
        for page in range(code.start >> _PAGE_BITS, (code.end - 1 >> _PAGE_BITS) + 1):
            insort(self._changes.setdefault(page, {}).setdefault(code, []), (time, is_unloaded))
        first, last = bisect_left(self._bounds, code.start), bisect_right(self._bounds, code.end)
        # At an odd index a bound lies inside a changed range, and the two ranges merge.
        bounds = [code.start][first % 2 :] + [code.end][last % 2 :]
        if self._bounds[first:last] != bounds:
            self._bounds[first:last] = bounds
            self._unchanged_stacks.clear()

    def should_reset(self) -> bool:
        return self.has_gap or self._count > _MAX_CHANGES // 16

    def reset(self) -> None:
        """Call it only when no real address waits to be named. Aliases keep their names."""
        self.has_any = self.has_gap = False
        self._changes, self._count, self._bounds = {}, 0, []

    def with_aliases(self, stack: bytes, time: int) -> bytes:
        if stack in self._unchanged_stacks:
            return stack
        addresses = kernel.instructions(stack)
        if not any(map(self.has_changed, addresses)):
            if len(self._unchanged_stacks) == _MAX_UNCHANGED_STACKS:
                self._unchanged_stacks.clear()
            self._unchanged_stacks.add(stack)
            return stack
        leaf, *calls = [self._alias(a, time) if self.has_changed(a) else a for a in addresses]
        return pack(f"<{len(addresses)}Q", leaf, *(call + 1 for call in calls))

    def has_changed(self, address: int) -> bool:
        return bisect_right(self._bounds, address) % 2 == 1

    def is_unreliable(self, name: bytes) -> bool:
        return self.has_gap and kernel.is_of_bpf(name)

    def covers(self, address: int) -> bool:
        """Whether `code_at` must name the address, because the kernel's answer would be wrong."""
        return address < _ALIAS_LIMIT or self.has_changed(address)

    def code_at(self, address: int) -> CodeRange | None:
        if address >= _ALIAS_LIMIT:
            return self._loaded_at(address, -1)
        index = bisect_left(self._aliases, (address + 1,)) - 1
        found = self._aliases[index] if index >= 0 else None
        return found if found and found.name and address < found.end else None

    def _loaded_at(self, address: int, time: int) -> CodeRange | None:
        found = [
            code
            for code, changes in self._changes.get(address >> _PAGE_BITS, {}).items()
            if code.start <= address < code.end and _is_loaded(changes, time)
        ]
        return found[0] if len(found) == 1 and not self.is_unreliable(found[0].name) else None

    def _alias(self, address: int, time: int) -> int:
        code = self._loaded_at(address, time) or CodeRange(address, address + 1, b"")
        size = code.end - code.start
        # A program that is loaded many times, at any address, takes one alias.
        key = (code.name, size if code.name else address)
        if key not in self._alias_starts:
            start = self._aliases[-1].end if self._aliases else _OVERFLOW_ALIAS + 1
            if len(self._aliases) == _MAX_ALIASES or start + size > _ALIAS_LIMIT:
                return _OVERFLOW_ALIAS
            self._aliases.append(CodeRange(start, start + size, code.name))
            self._alias_starts[key] = start
        return self._alias_starts[key] + address - code.start


def _is_loaded(changes: list[tuple[int, bool]], time: int) -> bool:
    """Code whose first change is its unloading was there from the start."""
    count = bisect_right(changes, (time, True))
    return not changes[count - 1][1] if count else changes[0][1]


class KernelCode:
    """Finds the kallsyms lines for sampled addresses, allowing for code that has changed since."""

    def __init__(self, source: RunningKernel | None = None) -> None:
        self.source = source or RunningKernel()
        self.changes = KernelCodeChanges()
        self._modules_read_at = time.monotonic_ns()
        self.modules = self.source.modules()
        self._initial_modules = self.modules  # those that are still loaded
        # Those loaded while recording, with the time when each was first seen.
        self._new_modules: dict[KernelModule, tuple[int, list[CodeRange]]] = {}
        self._own_programs: list[int] = []

    def keep_loaded(self, program: int) -> None:
        """Takes over a descriptor of one of our programs, which gives the size of its code."""
        self._own_programs.append(program)

    def close(self) -> None:
        while self._own_programs:
            os.close(self._own_programs.pop())

    def add_bpf_program(
        self, start: int, size: int, name: bytes, time: int, is_unloaded: bool = False
    ) -> None:
        self.changes.add(CodeRange(start, start + size, name + kernel.OF_BPF), time, is_unloaded)

    def update(self, has_lost_records: bool = False) -> None:
        """Checks for changed modules. Call it after each read of the sideband.

        A new module names only the samples between the first and the last time that it was seen.
        """
        self.changes.has_gap |= has_lost_records
        before, last_seen_at = self.modules, self._modules_read_at
        self._modules_read_at, self.modules = time.monotonic_ns(), self.source.modules()
        if self.modules == before:
            return
        self._initial_modules &= self.modules
        for module in before - self.modules:
            first_seen_at, ranges = self._new_modules.pop(module, (0, []))
            for code in ranges:
                # Code that is unloaded before it is loaded would count as there from the start.
                self.changes.add(code, max(first_seen_at, last_seen_at), is_unloaded=True)
        if new := self.modules - before:
            now = time.monotonic_ns()
            functions = _functions_by_module(_module_lines(self.source.kallsyms()))
            for module in new:
                ranges = functions.get(b"[%s]" % module.name, [])
                self._new_modules[module] = now, ranges
                for code in ranges:
                    self.changes.add(code, now, is_unloaded=False)

    def reset(self) -> None:
        """Takes the present code as the initial one. No address may be waiting to be named."""
        self.changes.reset()
        self._initial_modules = self.modules
        self._new_modules.clear()

    def symbols_for(self, addresses: list[int]) -> list[list[bytes]]:
        lines = self.lines_for(addresses, self._look_up)
        return [lines] if lines else []

    def lines_for(
        self, addresses: list[int], look_up: Callable[[list[int]], list[bytes]]
    ) -> list[bytes]:
        """Returns the sorted lines that name these addresses. `look_up` is for unchanged code."""
        unchanged = sorted({a for a in addresses if not self.changes.covers(a)})
        lines = look_up(unchanged)
        self.update()  # a module may have been loaded just now
        if not kernel.text_start(lines):  # the kernel hides its addresses from us
            return []
        digits, listed = lines[0].index(b" "), kernel.symbols_of(lines, unchanged)
        found = set(filter(_is_text_start, lines))
        for address in addresses:
            symbol = self._symbol_of(address, listed.get(address))
            found.add(_line(digits, *symbol) if symbol else _end_mark(digits, address))
        return sorted(found)

    def symbols(self) -> Iterator[list[bytes]]:
        """Yields all lines, and end marks: unnamed code, such as a seccomp filter, may follow."""
        of_modules: list[bytes] = []
        for lines in self.source.kallsyms():
            of_modules += _module_lines([lines])
            yield lines
        if of_modules and _address_of(of_modules[0]):
            digits = of_modules[0].index(b" ")
            yield [_end_mark(digits, end) for end in self._ends(of_modules)]

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        starts: dict[bytes, list[int]] = {}
        for lines in self.source.kallsyms():
            for start, _, name, *_ in map(bytes.split, lines):
                if name in names and int(start, 16):
                    starts.setdefault(name, []).append(int(start, 16))
        return starts

    def build_id(self) -> str:
        return build_id_in(procfs.read_or_empty("/sys/kernel/notes"))

    def _symbol_of(self, address: int, listed: KernelSymbol | None) -> tuple[int, bytes] | None:
        if self.changes.covers(address):
            code = self.changes.code_at(address)
            return (code.start, code.name) if code else None
        if listed is None or self.changes.has_changed(listed.start):
            return None
        # The kernel also lists modules that are still loading, or that came and went unseen.
        if listed.module and not listed.module.startswith(_PSEUDO_MODULES):
            owner = listed.module[1:-1].encode()
            if not any(module.name == owner for module in self._initial_modules):
                return None
        name = f"{listed.name}\t{listed.module}".rstrip().encode()
        return None if self.changes.is_unreliable(name) else (listed.start, name)

    def _look_up(self, addresses: list[int]) -> list[bytes]:
        start = next(filter(_is_text_start, chain.from_iterable(self.source.kallsyms())), b"")
        if not kernel.text_start([start]):
            return []
        lines = self.source.look_up(addresses, start.index(b" "))
        if lines is None:
            return kernel.lines_for(self.symbols(), addresses)
        return sorted({start, *lines})

    def _ends(self, lines: list[bytes]) -> Iterator[int]:
        """Yields the ends of modules and BPF programs, or a lower bound where one is unknown."""
        programs = chain(self._own_programs, bpf.loaded_programs())
        known = {start: end for program in programs for start, end in bpf.code_ranges(program)}
        # Later kernels pack several programs into a page, but there `look_up` works.
        has_own_pages = kernel_version() < _LOOKUP_KERNEL
        for start in map(_address_of, filter(kernel.is_of_bpf, lines)):
            yield known.get(start) or (_page_end(start) if has_own_pages else start + 1)
        modules = [line for line in lines if not kernel.is_of_bpf(line)]
        yield from (functions[-1].end for functions in _functions_by_module(modules).values())


class KallsymsCache:
    """Keeps /proc/kallsyms in memory for the agent: one read costs as much as several windows."""

    def __init__(self, code: KernelCode) -> None:
        self._code = code
        self.clear()

    def clear(self) -> None:
        self._modules: frozenset[KernelModule] | None = None  # None until the file has been read
        self._digits = 0
        self._text_start: list[bytes] = []
        # A page is a run of sorted lines. They are joined, so a line costs no more than its text.
        self._kernel_pages: list[bytes] = []
        self._module_pages: list[bytes] = []  # with BPF programs and end marks
        self._answers: dict[int, bytes] = {}  # from the kernel, for addresses past an end mark
        self._can_look_up = True
        self._starts: dict[bytes, list[int]] = {}

    def lines_for(self, addresses: list[int]) -> list[bytes]:
        """Returns the sorted lines that name these addresses."""
        return self._code.lines_for(addresses, self._look_up)

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        """Returns the addresses of functions, and leaves out the names that have none."""
        self._read_if_stale()
        if new := names - self._starts.keys():
            core, modules = b"".join(self._kernel_pages), b"".join(self._module_pages)
            for name in new:
                found = *_starts_in(core, b" %s\n" % name), *_starts_in(modules, b" %s\t" % name)
                self._starts[name] = [start for start in found if start]
        return {name: self._starts[name] for name in names if self._starts[name]}

    def end_window(self) -> None:
        if self._code.changes.should_reset():
            self._code.reset()
            self.clear()

    def _look_up(self, addresses: list[int]) -> list[bytes]:
        self._read_if_stale()
        found = {address: self._cached_line(address) for address in addresses}
        # The file gives no sizes, so an end mark may lie before the real end.
        past_end = [address for address, line in found.items() if line.endswith(_END_MARK)]
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.clear()
        if self._can_look_up and (new := [a for a in past_end if a not in self._answers]):
            lines = self._code.source.look_up(new, self._digits)
            self._can_look_up = lines is not None
            if lines:
                self._answers |= {a: _last_before(self._key_after(a), lines) for a in new}
        for address in past_end:
            found[address] = self._answers.get(address) or _end_mark(self._digits, address)
        return sorted({*self._text_start, *found.values()} - {b""})

    def _cached_line(self, address: int) -> bytes:
        key = self._key_after(address)
        pages = _last_before(key, self._kernel_pages), _last_before(key, self._module_pages)
        return max(_last_before(key, page.splitlines(keepends=True)) for page in pages)

    def _read_if_stale(self) -> None:
        if self._code.modules == self._modules:
            return
        self.clear()
        self._modules = self._code.modules
        # The core kernel's lines come in order, so they are never all in memory as objects.
        others: list[bytes] = []
        suffixes = (_MODULE_SUFFIX, _END_MARK)
        for lines in self._code.symbols():
            lines.sort()
            self._digits = lines[0].index(b" ")
            self._text_start += [line for line in lines if line.endswith(_TEXT_START)]
            others += [line for line in lines if line.endswith(suffixes)]
            self._kernel_pages += _paged([line for line in lines if not line.endswith(suffixes)])
        self._kernel_pages.sort()
        self._module_pages = _paged(sorted(others))

    def _key_after(self, address: int) -> bytes:
        """A key that sorts right after the line for this address."""
        return b"%0*x!" % (self._digits, address)


def _module_lines(blocks: Iterable[list[bytes]]) -> list[bytes]:
    late = (lines for lines in blocks if lines[-1].endswith(_MODULE_SUFFIX))
    return [line for lines in late for line in lines if line.endswith(_MODULE_SUFFIX)]


def _functions_by_module(lines: list[bytes]) -> dict[bytes, list[CodeRange]]:
    """Returns each module's functions in order. The last one extends to the end of its page."""
    by_module: dict[bytes, list[tuple[int, bytes]]] = {}
    for start, kind, name, module, *_ in map(bytes.split, sorted(lines)):
        if kind in kernel.TEXT_TYPES and int(start, 16):
            by_module.setdefault(module, []).append((int(start, 16), name + b"\t" + module))
    return {
        module: [
            CodeRange(start, end, name)
            for (start, name), (end, _) in pairwise([*rows, (_page_end(rows[-1][0]), b"")])
            if start < end
        ]
        for module, rows in by_module.items()
    }


def _starts_in(text: bytes, line_end: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(line_end, at + 1)) >= 0:
        yield _address_of(text[text.rfind(b"\n", 0, at) + 1 : at])


def _last_before(key: bytes, lines: list[bytes]) -> bytes:
    index = bisect_right(lines, key)
    return lines[index - 1] if index else b""


def _paged(lines: list[bytes]) -> list[bytes]:
    return [b"".join(lines[n : n + _LINES_PER_PAGE]) for n in range(0, len(lines), _LINES_PER_PAGE)]


def _page_end(address: int) -> int:
    return (address | mmap.PAGESIZE - 1) + 1


def _address_of(line: bytes) -> int:
    return int(line.partition(b" ")[0], 16)


def _line(digits: int, start: int, name: bytes) -> bytes:
    return b"%0*x t %s\n" % (digits, start, name)


def _end_mark(digits: int, address: int) -> bytes:
    return b"%0*x%s" % (digits, address, _END_MARK)


def _is_text_start(line: bytes) -> bool:
    return line.endswith(_TEXT_START)
