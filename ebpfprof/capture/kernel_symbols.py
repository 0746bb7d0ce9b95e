"""Kernel code that is loaded or unloaded during a recording: BPF programs and modules.

Kernel frames are named long after they are sampled, when other code may have their addresses.
So once a range is known to have changed, a sample's addresses in it are replaced by aliases:
low addresses, with symbols of their own, that stand for the code that was there at that time.
A true address in such a range is then from before its first change.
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
from ebpfprof.capture.bpf import loaders
from ebpfprof.capture.bpf.loaders import BpfSettings, BpfSource, LoaderError
from ebpfprof.capture.preflight import kernel_version
from ebpfprof.linux import bpf
from ebpfprof.linux.host import Module, ModuleWatch
from ebpfprof.symbolize import kernel
from ebpfprof.symbolize.kernel import KernelSymbol

_FIRST_ALIAS = 1 << 16  # stands for all code once there are too many
_ALIAS_LIMIT = 1 << 30  # no kernel has code below
_MAX_ALIASES = 1 << 16
_MAX_EVENTS = 1 << 17
_MAX_PLAIN_STACKS = 1 << 13
_PAGE_BITS = 12


class Symbol(NamedTuple):
    start: int
    end: int
    name: bytes  # with its module, as /proc/kallsyms has it


class CodeChanges:
    def __init__(self) -> None:
        self.has_any = False
        self.has_gap = False  # records of BPF programs are missing
        # For each symbol, by the pages that it is in: times, and whether it was unloaded then.
        self._events: dict[int, dict[Symbol, list[tuple[int, bool]]]] = {}
        self._event_count = 0
        self._bounds: list[int] = []  # of the changed ranges, in order: start, end, start...
        self._plain_stacks: set[bytes] = set()  # known to lie outside them
        self._aliases: list[Symbol] = []  # in order
        self._alias_starts: dict[tuple[bytes, int], int] = {}

    def add(self, symbol: Symbol, time: int, is_unloaded: bool) -> None:
        """In any order of time."""
        self._event_count += 1
        self.has_gap |= self._event_count > _MAX_EVENTS
        if self.has_gap and kernel.is_of_bpf(symbol.name):
            return
        self.has_any = True
        for page in range(symbol.start >> _PAGE_BITS, (symbol.end - 1 >> _PAGE_BITS) + 1):
            insort(self._events.setdefault(page, {}).setdefault(symbol, []), (time, is_unloaded))
        first, last = (
            bisect_left(self._bounds, symbol.start),
            bisect_right(self._bounds, symbol.end),
        )
        bounds = [symbol.start][first % 2 :] + [symbol.end][last % 2 :]
        if self._bounds[first:last] != bounds:
            self._bounds[first:last] = bounds
            self._plain_stacks.clear()

    def is_long(self) -> bool:
        return self._event_count > _MAX_EVENTS // 16

    def start_anew(self) -> None:
        """When no true address waits to be named. Aliases keep their names."""
        self.has_any = self.has_gap = False
        self._events, self._event_count, self._bounds = {}, 0, []

    def with_aliases(self, stack: bytes, time: int) -> bytes:
        if stack in self._plain_stacks:
            return stack
        addresses = kernel.instructions(stack)
        if not any(map(self.has_changed, addresses)):
            if len(self._plain_stacks) == _MAX_PLAIN_STACKS:
                self._plain_stacks.clear()
            self._plain_stacks.add(stack)
            return stack
        leaf, *calls = [self._alias(a, time) if self.has_changed(a) else a for a in addresses]
        return pack(f"<{len(addresses)}Q", leaf, *(call + 1 for call in calls))

    def has_changed(self, address: int) -> bool:
        return bisect_right(self._bounds, address) % 2 == 1

    def is_ours_to_name(self, address: int) -> bool:
        """Whether the kernel's own answer would be wrong."""
        return address < _ALIAS_LIMIT or self.has_changed(address)

    def symbol_of(self, address: int) -> Symbol | None:
        """For an alias, or a true address in a changed range."""
        if address >= _ALIAS_LIMIT:
            return self._symbol_at(address, -1)
        index = bisect_left(self._aliases, (address + 1,)) - 1
        found = self._aliases[index] if index >= 0 else None
        return found if found and found.name and address < found.end else None

    def _symbol_at(self, address: int, time: int) -> Symbol | None:
        found = [
            symbol
            for symbol, events in self._events.get(address >> _PAGE_BITS, {}).items()
            if symbol.start <= address < symbol.end and _is_loaded(events, time)
        ]
        if len(found) != 1 or (self.has_gap and kernel.is_of_bpf(found[0].name)):
            return None
        return found[0]

    def _alias(self, address: int, time: int) -> int:
        symbol = self._symbol_at(address, time) or Symbol(address, address + 1, b"")
        size = symbol.end - symbol.start
        # A program that is loaded again and again, wherever, takes one alias.
        key = (symbol.name, size if symbol.name else address)
        if key not in self._alias_starts:
            start = self._aliases[-1].end if self._aliases else _FIRST_ALIAS + 1
            if len(self._aliases) == _MAX_ALIASES or start + size > _ALIAS_LIMIT:
                return _FIRST_ALIAS
            self._aliases.append(Symbol(start, start + size, symbol.name))
            self._alias_starts[key] = start
        return self._alias_starts[key] + address - symbol.start


def _is_loaded(events: list[tuple[int, bool]], time: int) -> bool:
    """Code whose first event is its unloading was there from the start."""
    count = bisect_right(events, (time, True))
    return not events[count - 1][1] if count else events[0][1]


# MERGED: The names of the running kernel's code. An address gets the right name, or none.


END_MARK = b" A end\n"  # a line of our own making, where code ends

_BLOCK_BYTES = 32 << 10
_LABEL = re.compile(rb" [.$]")
_TEXT_START = b" _stext\n"
_FIRST_TO_BE_ASKED = (5, 13)


class KernelCode:
    """It answers in the lines of /proc/kallsyms, which sort and compare unparsed."""

    def __init__(self) -> None:
        self.changes = CodeChanges()
        self._kept: list[int] = []
        self._watch = ModuleWatch()
        self._modules_seen_at = time.monotonic_ns()
        self.modules = self._watch.loaded()
        self._new_modules: dict[Module, list[Symbol]] = {}  # loaded during the recording

    def keep_loaded(self, program: int) -> None:
        """Takes over one of our own. Once closed, its name lingers, but nothing tells its end."""
        self._kept.append(program)

    def close(self) -> None:
        while self._kept:
            os.close(self._kept.pop())

    def add(self, start: int, size: int, name: bytes, time: int = 0, is_gone: bool = False) -> None:
        """A BPF program that was loaded or unloaded during the recording."""
        self.changes.add(Symbol(start, start + size, name + kernel.OF_BPF), time, is_gone)

    def follow(self, has_gap: bool) -> None:
        """After each reading of perf's records, some of which may have been lost."""
        self.changes.has_gap |= has_gap
        self._follow_modules()

    def start_anew(self) -> None:
        """When no address waits to be named: the code that is there now counts as the first."""
        self.changes.start_anew()
        self._new_modules.clear()

    def symbols_for(self, addresses: list[int]) -> list[list[bytes]]:
        lines = self.lines_for(addresses, self._look_up)
        return [lines] if lines else []

    def lines_for(
        self, addresses: list[int], look_up: Callable[[list[int]], list[bytes]]
    ) -> list[bytes]:
        """The few, in order, that name these addresses. `look_up` tells of the present code."""
        changes = self.changes
        present = sorted({a for a in addresses if not changes.is_ours_to_name(a)})
        lines = look_up(present)
        self._follow_modules()  # one may have come just now
        if not kernel.text_start(lines):  # the addresses are hidden from us
            return []
        digits, listed = lines[0].index(b" "), kernel.symbols_of(lines, present)
        found = set(filter(_is_start, lines))
        for address in addresses:
            symbol = self._symbol_of(address, listed.get(address))
            found.add(_line(digits, *symbol) if symbol else _end_mark(digits, address))
        return sorted(found)

    def asked(self, addresses: list[int], digits: int) -> list[bytes] | None:
        """What the kernel says of these, which are in order. None if it cannot be asked."""
        with suppress(LoaderError, OSError):
            lines = [
                _line(digits, address, name) if name else _end_mark(digits, address)
                for address, name in symbols_at(addresses)
            ]
            return None if any(map(_LABEL.search, lines)) else lines
        return None

    def symbols(self) -> Iterator[list[bytes]]:
        """With marks where code ends: code with no symbol, such as a seccomp filter, may follow."""
        others: list[bytes] = []
        for lines in self._listed():
            others += _of_modules([lines])
            yield lines
        if others and others[0].partition(b" ")[0].strip(b"0"):
            digits = others[0].index(b" ")
            yield [_end_mark(digits, end) for end in self._ends(others)]

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        starts: dict[bytes, list[int]] = {}
        for lines in self._listed():
            for start, _, name, *_ in map(bytes.split, lines):
                if name in names and int(start, 16):
                    starts.setdefault(name, []).append(int(start, 16))
        return starts

    def build_id(self) -> str:
        with suppress(OSError), open("/sys/kernel/notes", "rb") as file:
            return build_id_in(file.read())
        return ""

    def _follow_modules(self) -> None:
        """A new one names only the samples between its first sighting and its last."""
        before, seen_at = self.modules, self._modules_seen_at
        self._modules_seen_at, self.modules = time.monotonic_ns(), self._watch.loaded()
        if self.modules == before:
            return
        for module in before - self.modules:
            for symbol in self._new_modules.pop(module, ()):
                self.changes.add(symbol, seen_at, is_unloaded=True)
        if new := self.modules - before:
            now = time.monotonic_ns()
            found = _functions_by_owner(_of_modules(self._listed()))
            for module in new:
                self._new_modules[module] = found.get(b"[%s]" % module.name, [])
                for symbol in self._new_modules[module]:
                    self.changes.add(symbol, now, is_unloaded=False)

    def _symbol_of(self, address: int, listed: KernelSymbol | None) -> tuple[int, bytes] | None:
        if self.changes.is_ours_to_name(address):
            symbol = self.changes.symbol_of(address)
            return (symbol.start, symbol.name) if symbol else None
        if listed is None or self.changes.has_changed(listed.start):
            return None
        name = f"{listed.name}\t{listed.module}".rstrip().encode()
        return None if self.changes.has_gap and kernel.is_of_bpf(name) else (listed.start, name)

    def _look_up(self, addresses: list[int]) -> list[bytes]:
        listed = (line for lines in self._listed() for line in lines)
        start = next(filter(_is_start, listed), b"")
        if not kernel.text_start([start]):
            return []
        asked = self.asked(addresses, start.index(b" "))
        if asked is None:
            return kernel.lines_for(self.symbols(), addresses)
        return sorted({start, *asked})

    def _ends(self, lines: list[bytes]) -> Iterator[int]:
        """Of modules and BPF programs. Where one is unknown, the least that it can be."""
        programs = chain(self._kept, bpf.loaded_programs())
        known = {start: end for program in programs for start, end in bpf.code_ranges(program)}
        # Later kernels put several programs in a page, but can be asked.
        has_own_pages = kernel_version() < _FIRST_TO_BE_ASKED
        for start in (int(line.partition(b" ")[0], 16) for line in filter(kernel.is_of_bpf, lines)):
            yield known.get(start) or (_page_end(start) if has_own_pages else start + 1)
        modules = [line for line in lines if not kernel.is_of_bpf(line)]
        yield from (functions[-1].end for functions in _functions_by_owner(modules).values())

    def _listed(self) -> Iterator[list[bytes]]:
        last = b""
        with suppress(OSError), open("/proc/kallsyms", "rb", _BLOCK_BYTES) as file:
            while lines := file.readlines(_BLOCK_BYTES):
                digits = lines[0].index(b" ")
                if lines[-1].endswith(b"]\n"):  # modules come last, and riscv64's keep their labels
                    lines = [line for line in lines if not _LABEL.search(line)]
                if lines := _without_aliases(last, lines, digits):
                    last = lines[-1]
                    yield lines


def _of_modules(blocks: Iterable[list[bytes]]) -> list[bytes]:
    """And of BPF programs."""
    late = (lines for lines in blocks if lines[-1].endswith(b"]\n"))
    return [line for lines in late for line in lines if line.endswith(b"]\n")]


def _functions_by_owner(lines: list[bytes]) -> dict[bytes, list[Symbol]]:
    """Each module's, in order. The last has at least the rest of its page."""
    by_owner: dict[bytes, list[tuple[int, bytes]]] = {}
    for start, kind, name, owner, *_ in map(bytes.split, sorted(lines)):
        if kind in kernel.TEXT_TYPES and int(start, 16):
            by_owner.setdefault(owner, []).append((int(start, 16), name + b"\t" + owner))
    return {
        owner: [
            Symbol(start, end, name)
            for (start, name), (end, _) in pairwise([*rows, (_page_end(rows[-1][0]), b"")])
            if start < end
        ]
        for owner, rows in by_owner.items()
    }


def _page_end(address: int) -> int:
    return (address | mmap.PAGESIZE - 1) + 1


def _line(digits: int, start: int, name: bytes) -> bytes:
    return b"%0*x t %s\n" % (digits, start, name)


def _end_mark(digits: int, address: int) -> bytes:
    return b"%0*x%s" % (digits, address, END_MARK)


def _is_start(line: bytes) -> bool:
    return line.endswith(_TEXT_START)


def _without_aliases(previous: bytes, lines: list[bytes], digits: int) -> list[bytes]:
    """At one address the kernel lists first the name that it goes by."""
    pairs = pairwise([previous, *lines])
    return [line for before, line in pairs if line[:digits] != before[:digits] or _is_start(line)]


# MERGED: Asks the kernel for the names of some addresses: listing them all takes about 80 ms.


_SOURCE = BpfSource("names", {"name_address": bpf.RAW_TRACEPOINT_PROGRAM})
_SETTINGS = BpfSettings(0, own=(int.from_bytes(b"%pS\0", "little"),))
_ANSWER_BYTES = 1024
_ANSWER = re.compile(rb"(\S+)\+0x(\w+)/0x(\w+)(?: (\[\S+\]))?\0")
_MADE_BY_BPF = re.compile(rb"bpf_(prog_[0-9a-f]{16}|trampoline_\d|dispatcher_xdp$|_\w+_ops_)")
# It is loaded last, perhaps where sampled code has been.
_OURSELVES = re.compile(rb"bpf_prog_\w{16}_name_address")


def symbols_at(addresses: list[int]) -> Iterator[tuple[int, bytes]]:
    """The start of each one's symbol, with the name and module as /proc/kallsyms has them.

    The addresses are in order. One without a symbol comes itself, with no name.
    Raises LoaderError or OSError.
    """
    with ExitStack() as cleanup:
        fd = bpf.create_map("answer", bpf.ARRAY, 4, _ANSWER_BYTES, 1, bpf.MMAPABLE)
        cleanup.callback(os.close, fd)
        [program] = loaders.load_with_libbpf(_SOURCE, {"answer": fd}, _SETTINGS).values()
        cleanup.callback(os.close, program)
        answer = cleanup.enter_context(bpf.map_memory(fd, _ANSWER_BYTES))
        end = 0
        for address in addresses:
            if address < end:
                continue
            length = bpf.run_program(program, (address,))
            if not 0 < length <= _ANSWER_BYTES:
                raise OSError("the kernel gives no answer")
            found = _ANSWER.fullmatch(answer[:length])
            if found and not _OURSELVES.fullmatch(found[1]):
                name, offset, size, module = found.groups()
                module = module or (b"[bpf]" if _MADE_BY_BPF.match(name) else b"")
                start = address - int(offset, 16)
                end = start + int(size, 16)
                yield start, name + b"\t" + module if module else name
            else:
                yield address, b""


# MERGED: /proc/kallsyms, kept in memory and up to date: one reading costs as much as several windows.


_LINES_PER_PAGE = 32
_MAX_ANSWERS = 1 << 14
_TEXT_START = b" _stext\n"
_OF_OTHERS = (b"]\n", END_MARK)


class KallsymsCache:
    """It answers in the lines of that file, which sort and compare unparsed."""

    def __init__(self, code: KernelCode) -> None:
        self._code = code
        self.clear()

    def clear(self) -> None:
        self._modules: frozenset[Module] | None = None  # None until the file has been read
        self._digits = 0
        self._text_start: list[bytes] = []
        # Pages are runs of lines, in order. Joined, a line costs no more than its text.
        self._own_pages: list[bytes] = []
        self._other_pages: list[bytes] = []  # of modules and BPF programs
        self._answers: dict[int, bytes] = {}  # the kernel's, for addresses beyond a mark
        self._can_ask = True
        self._starts: dict[bytes, list[int]] = {}  # of the names that have been asked for

    def lines_for(self, addresses: list[int]) -> list[bytes]:
        """The few, in order, that say all there is to say of these addresses."""
        return self._code.lines_for(addresses, self._look_up)

    def starts_of(self, names: set[bytes]) -> dict[bytes, list[int]]:
        """In the kernel and its modules. Leaves out the names that have none."""
        self._read_if_stale()
        if new := names - self._starts.keys():
            own, of_modules = b"".join(self._own_pages), b"".join(self._other_pages)
            for name in new:
                found = *_starts_in(own, b" %s\n" % name), *_starts_in(of_modules, b" %s\t" % name)
                self._starts[name] = [start for start in found if start]
        return {name: self._starts[name] for name in names if self._starts[name]}

    def end_window(self) -> None:
        if self._code.changes.has_gap or self._code.changes.is_long():
            self._code.start_anew()
            self.clear()

    def _look_up(self, addresses: list[int]) -> list[bytes]:
        self._read_if_stale()
        found = {address: self._listed_line(address) for address in addresses}
        # The file gives no sizes, so a mark may lie before the true end.
        beyond = [address for address, line in found.items() if line.endswith(END_MARK)]
        if len(self._answers) > _MAX_ANSWERS:
            self._answers.clear()
        if self._can_ask and (new := [a for a in beyond if a not in self._answers]):
            lines = self._code.asked(new, self._digits)
            self._can_ask = lines is not None
            if lines:
                self._answers |= {a: _last_before(self._key(a) + b"!", lines) for a in new}
        for address in beyond:
            found[address] = self._answers.get(address) or self._key(address) + END_MARK
        return sorted({*self._text_start, *found.values()} - {b""})

    def _listed_line(self, address: int) -> bytes:
        key = self._key(address) + b"!"  # sorts after its line
        pages = _last_before(key, self._own_pages), _last_before(key, self._other_pages)
        return max(_last_before(key, page.splitlines(keepends=True)) for page in pages)

    def _read_if_stale(self) -> None:
        if self._code.modules == self._modules:
            return
        self.clear()
        self._modules = self._code.modules
        # The kernel's own lines come in order, and need never be in memory all at once.
        others: list[bytes] = []
        for lines in self._code.symbols():
            lines.sort()
            self._digits = lines[0].index(b" ")
            self._text_start += [line for line in lines if line.endswith(_TEXT_START)]
            others += [line for line in lines if line.endswith(_OF_OTHERS)]
            self._own_pages += _paged([line for line in lines if not line.endswith(_OF_OTHERS)])
        self._own_pages.sort()
        self._other_pages = _paged(sorted(others))

    def _key(self, address: int) -> bytes:
        return b"%0*x" % (self._digits, address)


def _last_before(key: bytes, lines: list[bytes]) -> bytes:
    index = bisect_right(lines, key)
    return lines[index - 1] if index else b""


def _starts_in(text: bytes, ending: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(ending, at + 1)) >= 0:
        yield int(text[text.rfind(b"\n", 0, at) + 1 : at].split()[0], 16)


def _paged(lines: list[bytes]) -> list[bytes]:
    return [b"".join(lines[n : n + _LINES_PER_PAGE]) for n in range(0, len(lines), _LINES_PER_PAGE)]


KernelIndex = KallsymsCache  # FORWARD  # noqa  # fmt: skip
