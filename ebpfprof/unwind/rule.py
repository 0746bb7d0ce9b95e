"""How to get from a frame to its caller. Every method answers with one of these."""

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.native import i64, vec
from ebpfprof.unwind.cfi import Row
from ebpfprof.unwind.outcome import Outcome


class Rule:
    """Nearly always a few integers:

        higher  | caller's frame |
        CFA ->  +----------------+  = register `base` + `size`, and the caller's SP
                | return address |  at CFA + offset, for each (register, offset) in `saved`
                | saved register |
                | locals         |
        SP  ->  +----------------+

    Any other row of a DWARF table is kept whole, in `row`.
    """

    def __init__(self, method: str) -> None:
        self.method = method
        self.ending: Outcome | None = None  # set where there is no caller, or no way to it
        self.base: i64 = 0
        self.size: i64 = 0
        self.saved = vec[i64]()
        self.row: Row | None = None
        self.return_register: i64 = 0
        self.is_signal_frame = False  # so the caller was interrupted, maybe on another stack
        self.root_if_zero: i64 = -1
        self.guessed_for: Outcome | None = None  # why no table spoke, if this is only a guess


def ending_rule(method: str, outcome: Outcome) -> Rule:
    rule = Rule(method)
    rule.ending = outcome
    return rule


def layout_rule(method: str, layout: FrameLayout, arch: Arch) -> Rule:
    rule = Rule(method)
    rule.ending = Outcome.COMPLETE if layout.is_root else None
    rule.base = layout.base
    rule.size = layout.size
    rule.saved = vec[i64]([number for pair in layout.saved for number in pair])
    rule.return_register = arch.pc
    rule.is_signal_frame = layout.is_signal_frame
    rule.root_if_zero = layout.root_if_zero
    return rule
