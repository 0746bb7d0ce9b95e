"""Tells BPF where a stack ends, so that it stops copying the memory above it."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import SECTION_GOROUTINE, CaptureControl, Sample
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.unwinder import UnwindResult

_SLACK_ABOVE_ROOT: Final = 4 << 10
_SLACK_ABOVE_FAILURE: Final = 32 << 10  # other walks on that stack may get further
_TOLERATED_WASTE: Final = 16 << 10


def update_stack_top(control: CaptureControl, sample: Sample, walk: UnwindResult) -> None:
    if sample.top_was_learned:
        if walk.native_outcome is Outcome.COPY_LIMIT:
            control.forget_stack_top(sample.thread.pid, walk.first_sp)
        return
    if not sample.stack or sample.section(SECTION_GOROUTINE):  # a goroutine's bounds are known
        return
    waste = (sample.cut_at or sample.stack_top()) - walk.last_sp
    if waste <= _TOLERATED_WASTE or walk.last_sp < walk.first_sp:
        return
    if walk.native_outcome is Outcome.COMPLETE:
        slack = _SLACK_ABOVE_ROOT
    elif sample.cut_at and walk.native_outcome is not Outcome.COPY_LIMIT:
        slack = _SLACK_ABOVE_FAILURE
    else:
        return
    if waste > slack:
        control.learn_stack_top(sample.thread.pid, walk.first_sp, walk.last_sp + slack)
