"""Whether a function's frame is up at a jump. If so, the jump is no tail call."""

from functools import cached_property

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.scanning import scanner_for
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.tables import Tables
from ebpfprof.unwind.cfi import Row, row_at
from ebpfprof.unwind.code import CodeMethod
from ebpfprof.unwind.outcome import UnwindError


class Frames:
    """Each answer is None where that source does not tell."""

    def __init__(self, arch: Arch, tables: Tables) -> None:
        self._arch = arch
        self._tables = tables
        self._cfa_at_entry = arch.sp, scanner_for(arch).pushed_by_call

    def is_up(self, address: int, returns: list[int]) -> bool | None:
        by_tables = self.is_up_by_tables(address)
        if by_tables is False or (by_tables and self._describe_epilogues(returns)):
            return by_tables
        layout = self._analysis.layout_at(address, is_interrupted=True)
        return (layout.base, layout.size) != self._cfa_at_entry if layout else None

    def is_up_by_tables(self, address: int) -> bool | None:
        if (row := self._row_at(address)) is None:
            return None
        cfa = row.cfa_register, row.cfa_offset
        return row.cfa_expression is not None or cfa != self._cfa_at_entry

    def cfa_at(self, address: int) -> tuple[int, int] | None:
        """A register and an offset."""
        row = self._row_at(address)
        return (row.cfa_register, row.cfa_offset) if row and not row.cfa_expression else None

    def _row_at(self, address: int) -> Row | None:
        fde = self._tables.sound_dwarf_entry(address)
        try:
            return row_at(fde, address) if fde else None
        except (BadFileError, UnwindError):
            return None

    def _describe_epilogues(self, returns: list[int]) -> bool:
        """Tables made for exceptions alone do not. On x86 such tables are long out of use."""
        return not self.is_up_by_tables(returns[0]) if returns else self._cfa_at_entry[1] > 0

    @cached_property
    def _analysis(self) -> CodeMethod:
        return CodeMethod(self._arch, self._tables)
