"""The `dwarf` method: rules from .eh_frame and .debug_frame."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import Cie, Fde
from ebpfprof.binary.tables import ElfTables
from ebpfprof.native import i64, vec
from ebpfprof.unwind.cfi import AT_OFFSET, UNDEFINED, CfiRow, row_at
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule, ending_rule

_MAX_OFFSET: Final = 1 << 40  # keeps sums of addresses and offsets within a machine word
# An entry is run anew for each of its rows. Compilers write few long ones, of up to 20 KiB.
_LONG_ENTRY_BYTES: Final = 4096
MAX_LONG_ENTRY_WORK = 256 << 20


@mypyc_attr(acyclic=True)
class _Span:
    def __init__(self, start: int, end: int, rule: Rule) -> None:
        self.start = start
        self.end = end
        self.rule = rule


class DwarfMethod:
    def __init__(self, arch: Arch) -> None:
        self._register_count = arch.register_count
        self._pc_register = arch.pc
        self._parse_budget = MAX_LONG_ENTRY_WORK
        # Most addresses in a function share a row, and most functions share a shape of frame.
        self._spans: dict[Fde, list[_Span]] = {}
        self._shapes: dict[tuple[int, ...], Rule] = {}

    def rule_at(self, tables: ElfTables, address: int) -> Rule | None:
        """None where the tables have no entry.

        A damaged entry ends the walk instead. The compiler that wrote it had no need of a
        frame pointer, and following one would skip callers unnoticed.
        """
        try:
            fde = tables.dwarf_entry(address)
            return None if fde is None else self.rule_in(fde, address)
        except BadFileError:
            return ending_rule(Outcome.CORRUPT_TABLE)
        except UnwindError as error:
            return ending_rule(error.outcome)

    def rule_in(self, fde: Fde, address: int) -> Rule:
        spans = self._spans.setdefault(fde, [])
        for span in spans:
            if span.start <= address < span.end:
                return span.rule
        if len(fde.instructions) > _LONG_ENTRY_BYTES:
            self._parse_budget -= len(fde.instructions)
            if self._parse_budget < 0:
                raise BadFileError("its long entries take too long")
        row = row_at(fde, address)
        spans.append(_Span(row.start, row.end, self._reduce(row, fde.cie)))
        return spans[-1].rule

    def _reduce(self, row: CfiRow, cie: Cie) -> Rule:
        saved: list[int] = []
        is_simple = row.cfa_expression is None
        for register, recovery in row.recoveries.items():
            if register < self._register_count:
                is_simple = is_simple and recovery.kind == AT_OFFSET
                saved.append(register)
                saved.append(recovery.operand)
        shape = (row.cfa_register, row.cfa_offset, cie.return_register, cie.is_signal_frame, *saved)
        if is_simple and (known := self._shapes.get(shape)):
            return known

        return_address = row.recoveries.get(cie.return_register)
        if return_address is not None and return_address.kind == UNDEFINED:
            return ending_rule(Outcome.COMPLETE)
        if return_address is None and cie.return_register == self._pc_register:
            raise BadFileError("a frame is its own caller")
        self._check_bounds(row, cie)
        rule = Rule("dwarf")
        rule.return_register = cie.return_register
        rule.is_signal_frame = cie.is_signal_frame
        if is_simple:
            rule.base, rule.size, rule.saved = row.cfa_register, row.cfa_offset, vec[i64](saved)
            self._shapes[shape] = rule
        else:
            rule.row = row
        return rule

    def _check_bounds(self, row: CfiRow, cie: Cie) -> None:
        count = self._register_count
        is_sound = (
            cie.return_register < count
            and (row.cfa_expression is not None or 0 <= row.cfa_register < count)
            and abs(row.cfa_offset) < _MAX_OFFSET
        )
        for register in list(row.recoveries):
            if register >= count:  # a vector register, which never leads to a caller
                del row.recoveries[register]
            elif abs(row.recoveries[register].operand) >= _MAX_OFFSET:
                is_sound = False
        if not is_sound:
            raise BadFileError("a row makes no sense on this CPU")
