"""The rule that leads from a frame to its caller. Every unwinding method produces these."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.native import i64, vec
from ebpfprof.unwind.cfi import CfiRow
from ebpfprof.unwind.outcome import Outcome


class Rule:
    """Nearly every rule is a few integers:

        higher  | caller's frame |
        CFA ->  +----------------+  = register `base` + `size`, and the caller's SP
                | return address |  at CFA + offset, for each (register, offset) in `saved`
                | saved register |
                | locals         |
        SP  ->  +----------------+

    A CFI row that does not fit this form is kept whole, in `row`.
    """

    def __init__(self, method: str) -> None:
        self.method = method
        self.ending: Outcome | None = None  # set if there is no caller, or it cannot be found
        self.base: i64 = 0
        self.size: i64 = 0
        self.saved = vec[i64]()
        self.row: CfiRow | None = None
        self.return_register: i64 = 0
        self.is_signal_frame = False  # the caller was interrupted, maybe on another stack
        self.switches_stacks = False  # the caller's SP may be lower
        self.is_guess = False  # the return address counts only if a call precedes it
        self.is_frame_record = False  # the other saved registers are unknown
        self.alternative: Rule | None = None  # another compiler's frame record
        self.is_plain = False  # the fast path can apply it
        # Offsets from the CFA. 0 if the rule needs more than SP and the frame pointer, or does not
        # save that register.
        self.return_slot: i64 = 0
        self.frame_pointer_slot: i64 = 0
        self.other_slots = vec[i64]()  # what else a runtime has read to choose the site and rule
        self._is_classified = False  # many sites share a rule

    def shape(self) -> tuple[object, ...]:
        """A key that is equal for interchangeable rules."""
        kind = self.is_signal_frame, self.switches_stacks, self.is_guess, self.is_frame_record
        frame = self.base, self.size, self.return_register, *self.saved
        return self.method, self.ending, self.row, self.alternative, kind, frame

    def classify(self, sp: i64, frame_pointer: i64) -> None:
        """Sets the slots if the rule is based on SP or the frame pointer, and reads the stack.

        Its frames can then be reused. It is plain if it is also not a guess.
        """
        if self._is_classified:
            return
        self._is_classified = True
        is_special = self.is_signal_frame or self.switches_stacks
        if is_special or self.ending or self.row or self.alternative:
            return
        slots = self._slots()
        if self.base in (sp, frame_pointer) and sp not in slots and slots.get(frame_pointer) != 0:
            self.return_slot = slots.get(self.return_register, 0)
            self.frame_pointer_slot = slots.get(frame_pointer, 0)
            self.is_plain = self.return_slot != 0 and not (self.is_guess or self.is_frame_record)

    def is_equivalent_to(self, other: "Rule") -> bool:
        """`other` may also restore registers that this rule knows to be unchanged."""
        ours, theirs, link = self._slots(), other._slots(), self.return_register
        return (
            (self.base, self.size, link) == (other.base, other.size, other.return_register)
            and ours.items() <= theirs.items()
            and (link in ours) == (link in theirs)
        )

    def leaves_return_address_in(self, register: i64) -> bool:
        if self.ending is not None or self.row is not None or self.return_register != register:
            return False
        saved = self.saved
        return not any(saved[n] == register for n in range(0, len(saved), 2))

    def _slots(self) -> dict[int, int]:
        saved = self.saved
        return {saved[n]: saved[n + 1] for n in range(0, len(saved), 2)}


_FRAME_POINTER_RULES: Final[dict[tuple[int, int], Rule]] = {}


def ending_rule(outcome: Outcome) -> Rule:
    rule = Rule("")
    rule.ending = outcome
    return rule


def layout_rule(method: str, layout: FrameLayout, arch: Arch) -> Rule:
    if layout.is_root:
        return ending_rule(Outcome.COMPLETE)
    rule = Rule(method)
    rule.base = layout.base
    rule.size = layout.size
    rule.saved = vec[i64]([number for pair in layout.saved for number in pair])
    is_usual = layout.return_register < 0
    rule.return_register = arch.return_register if is_usual else layout.return_register
    rule.is_signal_frame = layout.is_signal_frame
    return rule


def guessed_rule(method: str, layout: FrameLayout, arch: Arch) -> Rule:
    rule = layout_rule(method, layout, arch)
    rule.is_guess = True
    return rule


def frame_pointer_rule(arch: Arch, instruction_set: int) -> Rule:
    """The `fp` method: assumes that the frame pointer points at a frame record."""
    key = arch.elf_machine, instruction_set
    if key not in _FRAME_POINTER_RULES:
        rules = [guessed_rule("fp", layout, arch) for layout in arch.frame_records[instruction_set]]
        for rule, alternative in zip(rules, [*rules[1:], None], strict=True):
            rule.is_frame_record = True
            rule.alternative = alternative
        _FRAME_POINTER_RULES[key] = rules[0]
    return _FRAME_POINTER_RULES[key]
