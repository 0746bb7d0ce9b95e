"""Tells BPF which parts of a stack no walk reads: what is above its root, and in a large frame."""

# Compiled with mypyc.

from struct import Struct, pack
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import SECTION_GOROUTINE, CaptureControl, Sample
from ebpfprof.unwind.frame import StackMemory
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.unwinder import UnwindResult

_SLACK_ABOVE_ROOT: Final = 4 << 10
_SLACK_ABOVE_FAILURE: Final = 32 << 10  # other walks on that stack may get further
_TOLERATED_WASTE: Final = 16 << 10

_MIN_FRAME_BYTES: Final = 128 << 10
_MAX_FRAME_BYTES: Final = 1 << 30

# As in bpf/records.h.
LARGE_FRAME: Final = Struct("=QIIII")
FRAME_MARGIN: Final = 512

_COMPLETE: Final = Outcome.COMPLETE  # compiled code would look the members up each time
_COPY_LIMIT: Final = Outcome.COPY_LIMIT
_UNREADABLE: Final = Outcome.STACK_UNREADABLE


def update_copy_hints(control: CaptureControl, sample: Sample, walk: UnwindResult) -> None:
    _update_stack_top(control, sample, walk)
    if walk.native_outcome is _UNREADABLE and len(sample.stack) > 1:
        # The frame that BPF has skipped may be gone.
        _set_large_frame(control, sample, bytes(LARGE_FRAME.size))
    elif walk.frames and walk.native_outcome is _COPY_LIMIT:
        _find_large_frame(control, sample, walk.frames)


def _update_stack_top(control: CaptureControl, sample: Sample, walk: UnwindResult) -> None:
    if sample.top_was_learned:
        if walk.native_outcome is _COPY_LIMIT:
            control.forget_stack_top(sample.thread.pid, walk.first_sp)
        return
    waste = (sample.cut_at or sample.stack_top()) - walk.last_sp
    if waste <= _TOLERATED_WASTE or walk.last_sp < walk.first_sp:
        return
    if not sample.stack or sample.section(SECTION_GOROUTINE):  # a goroutine's bounds are known
        return
    if walk.native_outcome is _COMPLETE:
        slack = _SLACK_ABOVE_ROOT
    elif sample.cut_at and walk.native_outcome is not _COPY_LIMIT:
        slack = _SLACK_ABOVE_FAILURE
    else:
        return
    if waste > slack:
        control.learn_stack_top(sample.thread.pid, walk.first_sp, walk.last_sp + slack)


def _find_large_frame(control: CaptureControl, sample: Sample, frames: FrameList) -> None:
    arch, stack = BY_ELF_MACHINE[sample.machine], StackMemory(4)
    stack.start(sample)
    for index in range(1, frames.count):
        rule, callee = frames.site(index).rule, frames.site(index - 1).rule
        slot = callee.return_slot
        if _can_skip(rule, arch.sp) and callee.is_plain and -FRAME_MARGIN <= slot < 0:
            inner, top = frames.sp(index) + slot, frames.sp(index) + rule.size
            if stack.has_word(inner):
                frame = LARGE_FRAME.pack(top, top - inner, -rule.return_slot, stack.word(inner), 0)
                _set_large_frame(control, sample, frame)
            return


def _can_skip(rule: Rule, sp_register: int) -> bool:
    """The frame must have a fixed size, and save its registers at its ends."""
    is_large = rule.is_plain and _MIN_FRAME_BYTES <= rule.size <= _MAX_FRAME_BYTES
    if not (is_large and -rule.size <= rule.return_slot < 0 and rule.base == sp_register):
        return False
    saved = rule.saved
    inside = range(FRAME_MARGIN - 8 - rule.size, -FRAME_MARGIN)
    return not any(int(saved[n]) in inside for n in range(1, len(saved), 2))


def _set_large_frame(control: CaptureControl, sample: Sample, frame: bytes) -> None:
    control.update_map("large_frames", pack("=II", sample.thread.pid, sample.thread.tid), frame)
