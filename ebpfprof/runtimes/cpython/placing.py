"""Puts runs of Python frames in the place of the native frames that evaluate them."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.native import i64
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site

_COMPLETE: Final = Outcome.COMPLETE


@mypyc_attr(acyclic=True)
class Run:
    """The Python frames of one call of the evaluator, innermost first."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.anchor: i64 = 0  # an address within the evaluator's native frame, if one is known


def place(runs: list[Run], native: FrameList, why_cut: Outcome | None) -> FrameList:
    """`why_cut` is given if there are more Python frames than the runs hold."""
    count, woven = native.count, native.redraft()
    copied: i64 = 0
    for run in runs:
        index = copied
        while index < count - 1 and not native.sp(index) <= run.anchor < native.sp(index + 1):
            index += 1
        is_found = index < count - 1
        if not is_found and native.outcome is _COMPLETE:
            why_cut = Outcome.RUNTIME_UNREADABLE  # the list and the stack are of different moments
            break
        # Where the native walk has ended early, Python's callers are known all the same.
        end = index if is_found else count
        woven.copy_from(native, copied, end)
        sp = native.sp(min(index, count - 1))
        for site in run.sites:
            woven.add_named(site, sp)
        copied = end + 1 if is_found and run.sites else end
    # The native callers of frames that are missing would seem to have called those that are not.
    if not (why_cut and woven.count):
        woven.copy_from(native, copied, count)
    return woven.frame_list(why_cut if why_cut and native.outcome is _COMPLETE else native.outcome)


def pair(frames: list[Site], evaluators: list[int], native: FrameList, is_whole: bool) -> list[Run]:
    """Up to 3.10, each frame has a call of the evaluator to itself, and nothing tells which."""
    surplus = len(evaluators) - len(frames)
    if is_whole and native.outcome is _COMPLETE:
        if surplus == 1:  # the innermost has yet to link its frame, or has unlinked it
            evaluators = evaluators[1:]
        elif surplus < 0 and evaluators:  # C code has linked frames of its own
            evaluators = evaluators[:1] * -surplus + evaluators
    runs: list[Run] = []
    for index, site in enumerate(frames):
        anchor = native.sp(evaluators[index]) if index < len(evaluators) else 0
        if not runs or runs[-1].anchor != anchor:
            runs.append(Run())
            runs[-1].anchor = anchor
        runs[-1].sites.append(site)
    return runs
