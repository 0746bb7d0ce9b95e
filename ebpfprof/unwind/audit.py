"""Compares a file's unwind tables with its code, for `ebpfprof check`.

It uses the unwinder's own readers and not pyelftools, since it reports what they can use.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.exidx import Exidx
from ebpfprof.binary.frame_table import Fde, FrameTable
from ebpfprof.binary.plt import plt_section_at
from ebpfprof.binary.tables import ElfTables
from ebpfprof.unwind import cfi, ehabi
from ebpfprof.unwind.code import CodeMethod
from ebpfprof.unwind.outcome import Outcome, UnwindError

Span = tuple[int, int]

_MAX_ADDRESSES_PER_ENTRY = 200
_MAX_SWEPT_BYTES = 4096


class Disagreement(NamedTuple):
    address: int
    by_table: FrameLayout
    by_code: FrameLayout


class TableAudit:
    def __init__(self, name: str) -> None:
        self.name = name
        self.entries = 0
        self.covered: list[Span] = []
        self.unusable: Counter[Outcome] = Counter()  # entries
        self.compared = 0  # entries, each compared at one address or more
        self.disagreements: list[Disagreement] = []  # at most one for each entry


class UnwindAudit:
    """Code analysis is slow, so about `limit` evenly spread entries of each table are compared."""

    def __init__(self, tables: ElfTables, arch: Arch, limit: int) -> None:
        self._tables = tables
        self._arch = arch
        self._limit = limit
        self._code = CodeMethod(arch, tables)
        self._decode = self._code.analyzer.code.at if self._code.analyzer else lambda address: None
        elf = tables.elf
        spans = [(s.address, s.address + s.size) for s in elf.sections if s.is_code and s.size]
        self.code = _merged(spans or [(s.address, s.address + s.size) for s in elf.code_segments()])
        by_name = {".eh_frame": tables.eh_frame, ".debug_frame": tables.debug_frame}
        self.tables = [self._dwarf(name, table) for name, table in by_name.items() if table]
        if tables.exidx is not None:
            self.tables.append(self._ehabi(tables.exidx))

    def code_bytes_in(self, spans: list[Span]) -> int:
        merged = _merged(spans)
        # What is in both is counted twice in their sum, and once in their union.
        return _size(merged) + _size(self.code) - _size(_merged(merged + self.code))

    def _dwarf(self, name: str, table: FrameTable) -> TableAudit:
        audit, entries = TableAudit(name), []
        for fde in table.entries():
            audit.entries += 1
            if fde is None:
                audit.unusable[Outcome.CORRUPT_TABLE] += 1
            else:
                entries.append(fde)
        for index, fde in enumerate(entries):
            try:
                cfi.row_at(fde, fde.end - 1)
            except (BadFileError, UnwindError) as error:
                outcome = error.outcome if isinstance(error, UnwindError) else Outcome.CORRUPT_TABLE
                audit.unusable[outcome] += 1
                continue
            audit.covered.append((fde.start, fde.end))
            if self._is_sampled(index, len(entries)):
                self._compare(audit, self._rows(fde), is_interrupted=True)
        return audit

    def _ehabi(self, table: Exidx) -> TableAudit:
        audit = TableAudit(".ARM.exidx")
        code_end = self.code[-1][1] if self.code else 0
        for index, (start, end) in enumerate(pairwise([*table.starts, code_end])):
            audit.entries += 1
            try:
                layout = ehabi.layout_at(table, start)
            except UnwindError as error:
                audit.unusable[error.outcome] += 1
                continue
            audit.covered.append((start, end))
            if self._is_sampled(index, len(table.starts)):
                layouts = ((address, layout) for address in self._return_addresses(start, end))
                self._compare(audit, layouts, is_interrupted=False)
        return audit

    def _is_sampled(self, index: int, count: int) -> bool:
        return index * self._limit // count != (index + 1) * self._limit // count

    def _compare(
        self, audit: TableAudit, layouts: Iterator[tuple[int, FrameLayout]], is_interrupted: bool
    ) -> None:
        was_compared = False
        for address, by_table in islice(layouts, _MAX_ADDRESSES_PER_ENTRY):
            by_code = self._code.layout_at(address, is_interrupted)
            if by_code is None:
                continue
            was_compared = True
            agree = self._agree_on_caller if is_interrupted else ehabi.agree
            if not agree(by_table, by_code):
                audit.disagreements.append(Disagreement(address, by_table, by_code))
                break
        audit.compared += was_compared

    def _rows(self, fde: Fde) -> Iterator[tuple[int, FrameLayout]]:
        """Each row's first instruction, except for padding and rows that are not a FrameLayout."""
        elf, cie, address = self._tables.elf, fde.cie, fde.start
        thumb_bit = 0
        if mask := self._arch.instruction_set_mask:
            start = self._tables.function_start(address | mask)
            if start is None:
                return
            thumb_bit = start & mask
        while address < fde.end and not (cie.is_signal_frame or plt_section_at(elf, address)):
            row = cfi.row_at(fde, address)
            saved = tuple((n, r.operand) for n, r in row.rules.items() if r.kind == cfi.AT_OFFSET)
            is_simple = row.cfa_expression is None and len(saved) == len(row.rules)
            instruction = self._decode(address | thumb_bit)
            if is_simple and not (instruction and instruction.flow is Flow.PADDING):
                yield address | thumb_bit, FrameLayout(row.cfa_register, row.cfa_offset, saved)
            address = row.end

    def _return_addresses(self, start: int, end: int) -> list[int]:
        """A stripped file does not mark Thumb code, so this takes the decoding with more calls."""
        end = min(end, start + _MAX_SWEPT_BYTES)
        function = self._tables.function_start(start | 1)
        thumb_bits = (0, 1) if function is None else (function & 1,)
        thumb_bits = thumb_bits if start % 4 == 0 else (1,)
        return max((self._sweep(start | thumb_bit, end) for thumb_bit in thumb_bits), key=len)

    def _sweep(self, address: int, end: int) -> list[int]:
        """Return addresses, by a linear sweep. Data among the instructions can mislead it."""
        found = []
        while address < end and (instruction := self._decode(address)):
            address = instruction.end
            if instruction.flow is Flow.CALL:
                found.append(address)
        return found

    def _agree_on_caller(self, by_table: FrameLayout, by_code: FrameLayout) -> bool:
        """A value that is both saved and still in its register may be taken from either."""
        if by_table.base == by_code.base and by_table.size != by_code.size:
            return False
        slots = [dict(each.saved).get(self._arch.return_register) for each in (by_table, by_code)]
        return None in slots or slots[0] == slots[1] or self._arch.sp in dict(by_code.saved)


def _size(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)


def _merged(spans: list[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result
