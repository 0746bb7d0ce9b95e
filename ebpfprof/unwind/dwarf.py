"""The `dwarf` method: rules from .eh_frame."""

from typing import Final

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.binary.eh_frame import Cie, EhFrame
from ebpfprof.binary.elf import BadFileError
from ebpfprof.unwind.cfi import AT_OFFSET, UNDEFINED, Row, row_at
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule, ending_rule, layout_rule

_METHOD: Final = "dwarf"
_MAX_OFFSET: Final = 1 << 40  # keeps sums of addresses and offsets within a machine word


class DwarfMethod:
    def __init__(self, arch: Arch) -> None:
        self._arch = arch
        self._shared: dict[tuple[FrameLayout, int], Rule] = {}  # a program has few shapes of frame

    def rule_at(self, table: EhFrame, address: int) -> Rule | None:
        """None where the table has no entry.

        A damaged entry ends the walk instead. The compiler that wrote it had no need of a
        frame pointer, and following one would skip callers unnoticed.
        """
        try:
            fde = table.find(address)
            return None if fde is None else self._reduce(row_at(fde, address), fde.cie)
        except BadFileError:
            return ending_rule(_METHOD, Outcome.CORRUPT_TABLE)
        except UnwindError as error:
            return ending_rule(_METHOD, error.outcome)

    def _reduce(self, row: Row, cie: Cie) -> Rule:
        return_address = row.recoveries.get(cie.return_register)
        if return_address is not None and return_address.kind == UNDEFINED:
            return ending_rule(_METHOD, Outcome.COMPLETE)

        count = self._arch.register_count
        # Vector registers never lead to a caller.
        row.recoveries = {n: recovery for n, recovery in row.recoveries.items() if n < count}
        if (
            cie.return_register >= count
            or (return_address is None and cie.return_register == self._arch.pc)
            or (row.cfa_expression is None and not 0 <= row.cfa_register < count)
            or abs(row.cfa_offset) > _MAX_OFFSET
            or any(abs(recovery.operand) > _MAX_OFFSET for recovery in row.recoveries.values())
        ):
            raise BadFileError("a row makes no sense on this CPU")

        saved = tuple([(n, r.operand) for n, r in row.recoveries.items() if r.kind == AT_OFFSET])
        if row.cfa_expression is not None or len(saved) < len(row.recoveries):
            rule = Rule(_METHOD)
            rule.row = row
            rule.is_signal_frame = cie.is_signal_frame
        else:
            layout = FrameLayout(row.cfa_register, row.cfa_offset, saved, cie.is_signal_frame)
            key = (layout, cie.return_register)
            rule = self._shared.get(key) or layout_rule(_METHOD, layout, self._arch)
            self._shared[key] = rule
        rule.return_register = cie.return_register
        return rule
