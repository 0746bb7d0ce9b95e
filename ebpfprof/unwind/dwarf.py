"""The `dwarf` method: rules from .eh_frame and .debug_frame."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import Cie, Fde
from ebpfprof.binary.tables import ElfTables
from ebpfprof.native import i64, vec
from ebpfprof.unwind.cfi import AT_OFFSET, UNDEFINED, CfiInterpreter, CfiRow
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule, ending_rule

_MAX_OFFSET: Final = 1 << 40  # keeps sums of addresses and offsets within a machine word
# An FDE is run again for each of its rows. Compilers write few long ones, of up to 20 KiB.
_LONG_ENTRY_BYTES: Final = 4096
MAX_LONG_ENTRY_WORK: Final = 256 << 20


@mypyc_attr(acyclic=True)
class _KnownRow:
    """The rule for the link addresses from `start` up to `end`."""

    def __init__(self, start: int, end: int, rule: Rule) -> None:
        self.start = start
        self.end = end
        self.rule = rule


class DwarfMethod:
    def __init__(self, arch: Arch) -> None:
        self._register_count = arch.register_count
        self._pc_register = arch.pc
        self._work_left = MAX_LONG_ENTRY_WORK
        # Most addresses in a function share a row, and most functions share a frame layout.
        self._rows: dict[Fde, list[_KnownRow]] = {}
        self._by_shape: dict[bytes, Rule] = {}

    def rule_at(self, tables: ElfTables, address: int) -> Rule | None:
        """None if no FDE covers the address.

        A damaged FDE ends the walk instead. Its function probably keeps no frame pointer, and
        following one would silently skip callers.
        """
        try:
            fde = tables.fde_at(address)
            return None if fde is None else self.rule_in(fde, address)
        except BadFileError:
            return ending_rule(Outcome.CORRUPT_TABLE)
        except UnwindError as error:
            return ending_rule(error.outcome)

    def rule_in(self, fde: Fde, address: int) -> Rule:
        rows = self._rows.get(fde)
        if rows is None:
            rows = self._rows[fde] = []
        for row in rows:
            if row.start <= address < row.end:
                return row.rule
        if len(fde.instructions) > _LONG_ENTRY_BYTES:
            self._work_left -= len(fde.instructions)
            if self._work_left < 0:
                raise BadFileError("its long entries take too long")
        interpreter = CfiInterpreter(fde, address)
        rule = self._rule_from(interpreter, fde.cie)
        start, end = interpreter.bounds()
        rows.append(_KnownRow(start, end, rule))
        return rule

    def _rule_from(self, interpreter: CfiInterpreter, cie: Cie) -> Rule:
        shape = interpreter.shape()
        rule = self._by_shape.get(shape)
        if rule is None:
            rule = self._reduce(interpreter.row(), cie)
            if shape:
                self._by_shape[shape] = rule
        return rule

    def _reduce(self, row: CfiRow, cie: Cie) -> Rule:
        return_address = row.rules.get(cie.return_register)
        if return_address is not None and return_address.kind == UNDEFINED:
            return ending_rule(Outcome.COMPLETE)
        if return_address is None and cie.return_register == self._pc_register:
            raise BadFileError("a frame is its own caller")
        self._check_bounds(row, cie)
        rule = Rule("dwarf")
        rule.return_register = cie.return_register
        rule.is_signal_frame = cie.is_signal_frame
        if row.cfa_expression is None and all(r.kind == AT_OFFSET for r in row.rules.values()):
            saved = [n for register, r in row.rules.items() for n in (register, r.operand)]
            rule.base, rule.size, rule.saved = row.cfa_register, row.cfa_offset, vec[i64](saved)
        else:
            rule.row = row
        return rule

    def _check_bounds(self, row: CfiRow, cie: Cie) -> None:
        count = self._register_count
        is_valid = (
            cie.return_register < count
            and (row.cfa_expression is not None or 0 <= row.cfa_register < count)
            and abs(row.cfa_offset) < _MAX_OFFSET
        )
        for register in list(row.rules):
            if register >= count:  # a vector register, which never leads to a caller
                del row.rules[register]
            elif abs(row.rules[register].operand) >= _MAX_OFFSET:
                is_valid = False
        if not is_valid:
            raise BadFileError("a row is invalid for this CPU")
