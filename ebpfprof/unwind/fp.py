"""The `fp` method: trusting the frame pointer, for want of anything better."""

from functools import cache

from ebpfprof.arch.descriptor import Arch
from ebpfprof.unwind.rule import Rule, guessed_rule


@cache
def frame_pointer_rule(arch: Arch, instruction_set: int) -> Rule:
    rules = [guessed_rule("fp", layout, arch) for layout in arch.frame_records[instruction_set]]
    for rule, alternative in zip(rules, [*rules[1:], None], strict=True):
        rule.is_frame_record = True
        rule.alternative = alternative
    return rules[0]
