"""The names of the running kernel's code. An address gets the right name, or none."""

import mmap
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, pairwise

from ebpfprof.binary.elf import build_id_in
from ebpfprof.capture.kernel.asking import symbols_at
from ebpfprof.capture.kernel.changes import CodeChanges, Symbol
from ebpfprof.capture.kernel.preflight import kernel_version
from ebpfprof.capture.loaders import LoaderError
from ebpfprof.linux import bpf
from ebpfprof.linux.modules import Module, ModuleWatch
from ebpfprof.symbolize import kernel
from ebpfprof.symbolize.kernel import KernelSymbol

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
