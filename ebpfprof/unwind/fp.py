"""The `fp` method: trusting the frame pointer, for want of anything better."""

from functools import cache

from ebpfprof.arch.descriptor import Arch
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, layout_rule


@cache
def frame_pointer_rule(arch: Arch, why_no_table: Outcome) -> Rule:
    rule = layout_rule("fp", arch.frame_record, arch)
    rule.guessed_for = why_no_table
    return rule
