"""Replaces each of the evaluator's native frames with the listed frames that it runs."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.native import i64
from ebpfprof.runtimes.listing.lists import FRAME_BYTES, HASH, HEAD_BYTES, POSITION, field
from ebpfprof.runtimes.listing.reader import FrameReader
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site

_COMPLETE: Final = Outcome.COMPLETE


@mypyc_attr(acyclic=True)
class FrameRun:
    """The frames of one call of the evaluator, innermost first."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.reused: i64 = 0  # further frames, which the last merge of the stack has named
        self.anchor: i64 = 0  # an address within the evaluator's native frame, if one is known
        self.dropped: i64 = 0  # native frames that the merge has removed for this run

    def size(self) -> i64:
        return len(self.sites) + self.reused


def pair_with_evaluators(
    runs: list[FrameRun], evaluators: list[int], native: FrameList, is_complete: bool
) -> list[FrameRun]:
    """Gives anchors to runs that have none, in order. `evaluators` are indexes of `native`."""
    surplus = len(evaluators) - len(runs)
    if is_complete and native.outcome is _COMPLETE:
        if surplus == 1:  # the innermost has yet to link its frame, or has unlinked it
            evaluators = evaluators[1:]
        elif not evaluators:  # it is about to start, or has ended
            return []
        elif surplus < 0:  # native code has linked frames of its own
            evaluators = evaluators[:1] * -surplus + evaluators
    paired: list[FrameRun] = []
    for index, run in enumerate(runs):
        run.anchor = native.sp(evaluators[index]) if index < len(evaluators) else i64(0)
        if paired and paired[-1].anchor == run.anchor:
            paired[-1].sites += run.sites
        else:
            paired.append(run)
    return paired


def merge_runs(
    runs: list[FrameRun],
    native: FrameList,
    reader: FrameReader,
    truncation: Outcome | None,
    kept: i64 = 0,
) -> FrameList:
    """`truncation` is set if the list lacks frames. `kept` is the result of `kept_frames`."""
    count, merged = native.count, native.new_builder()
    copied: i64 = 0
    for run in runs:
        index = _evaluator_of(run, native, copied)
        is_found = index < count - 1
        if not is_found and native.outcome is _COMPLETE:
            # The list and the stack are from different moments.
            truncation = Outcome.RUNTIME_UNREADABLE
            break
        # If the native stack trace ends early, the listed callers are still known.
        end = first_dropped = index if is_found else count
        if is_found and run.size():
            while first_dropped > copied and reader.is_part_of_evaluator(
                native.site(first_dropped - 1)
            ):
                first_dropped -= 1
            run.dropped = end + 1 - first_dropped
        merged.copy_from(native, copied, first_dropped)
        sp = native.sp(min(index, count - 1))
        for site in run.sites:
            merged.add_runtime_site(site, sp)
        if run.reused:
            result = merged.frame_list(_COMPLETE, kept)
            result.add_steps(result.count - kept, _count_reused(runs))
            return result
        copied = end + 1 if is_found and run.sites else end
    # After missing frames, the native callers would appear to call the wrong listed frame.
    if truncation is None or merged.count == 0:
        merged.copy_from(native, copied, count)
    outcome = truncation if truncation and native.outcome is _COMPLETE else native.outcome
    return merged.frame_list(outcome)


def common_end(listed: bytes, other: bytes) -> i64:
    """The offset in `listed` from which on both lists have the same codes and positions."""
    at: i64 = len(listed)
    other_at: i64 = len(other)
    if (at - HEAD_BYTES) % FRAME_BYTES or (other_at - HEAD_BYTES) % FRAME_BYTES:
        return at
    while at > HEAD_BYTES and other_at > HEAD_BYTES:
        frame, other_at = at - FRAME_BYTES, other_at - FRAME_BYTES
        if field(listed, frame + HASH) != field(other, other_at + HASH):
            break
        if field(listed, frame + POSITION) != field(other, other_at + POSITION):
            break
        at = frame
    return at


def kept_frames(runs: list[FrameRun], last_runs: list[FrameRun], native: FrameList) -> i64:
    """How many outer frames of the last merge end with the reused ones. 0 if any has changed."""
    first: i64 = 0
    index: i64 = 0
    while first < len(runs):
        index = _evaluator_of(runs[first], native, index)
        if runs[first].reused:
            break
        index += 1 if runs[first].sites else 0
        first += 1
    kept, shift = native.count - 1 - index, len(last_runs) - i64(len(runs))
    if first == len(runs) or first + shift < 0 or not 0 < kept <= native.depth_edited:
        return 0
    for number in range(first, i64(len(runs))):
        run, last = runs[number], last_runs[number + shift]
        is_same = run.reused <= last.size() if number == first else run.reused == last.size()
        if run.anchor != last.anchor or not is_same:
            return 0
        kept += run.reused
        if number > first:
            run.dropped = last.dropped
            kept -= run.dropped
    edited = native.edited
    if edited is None or kept > edited.count or edited.sp(edited.count - kept) != native.sp(index):
        return 0
    return kept


def _evaluator_of(run: FrameRun, native: FrameList, index: i64) -> i64:
    """The first frame from `index` on that contains the anchor, or else the root or beyond."""
    while index < native.count - 1 and not native.sp(index) <= run.anchor < native.sp(index + 1):
        index += 1
    return index


def _count_reused(runs: list[FrameRun]) -> i64:
    count: i64 = 0
    for run in runs:
        count += run.reused
    return count
