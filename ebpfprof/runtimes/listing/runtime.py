"""The runtime of an interpreter: it merges the frames that BPF has listed into the stack trace."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import Sample
from ebpfprof.native import i64, read_i64_le
from ebpfprof.runtimes.listing.lister import FrameLister
from ebpfprof.runtimes.listing.lists import (
    ADDRESS,
    CODE,
    ENDING,
    FRAME_BYTES,
    HEAD_BYTES,
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    field,
)
from ebpfprof.runtimes.listing.merge import (
    FrameRun,
    common_end,
    kept_frames,
    merge_runs,
    pair_with_evaluators,
)
from ebpfprof.runtimes.listing.names import HIDDEN, UNNAMED
from ebpfprof.runtimes.listing.reader import FrameReader
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

_COMPLETE: Final = Outcome.COMPLETE
_LATE: Final = MissingFrames(Outcome.RUNTIME_LATE)


@mypyc_attr(acyclic=True)
class _LastMerge:
    """The input of a stack's last merge, if that was complete."""

    def __init__(self, reader: FrameReader, listed: bytes, runs: list[FrameRun]) -> None:
        self.reader = reader
        self.listed = listed
        self.runs = runs


@mypyc_attr(allow_interpreted_subclasses=True)
class InterpreterRuntime(Runtime):
    """With `has_anchors`, entry frames have addresses. Otherwise they are paired in order.

    A subclass that adds state overrides `forked`. One with a JIT adds `handles` and `site_at`.
    """

    def __init__(self, lister: FrameLister, has_anchors: bool = False) -> None:
        self.lister = lister
        self.reader = lister.file.reader
        self.has_anchors = has_anchors
        self.listed = b""  # the current sample's list
        self._is_suspect = _suspect_test(self.reader)
        self._reusable_from: i64 = 0  # the offset after the outermost hidden or unnamed frame

    def forked(self, pid: int) -> Runtime:
        return InterpreterRuntime(self.lister.forked(pid), self.has_anchors)

    def describe(self) -> str:
        return self.reader.description

    def merges_frames(self) -> bool:
        return True

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        listed = self.listed = self.frames_of(sample)
        if not listed:
            return None
        ending = read_i64_le(listed, ENDING)
        is_complete = ending == LIST_COMPLETE
        if self.has_anchors and is_complete and frame_list.outcome is _COMPLETE:
            return self._merge_whole(sample, listed, frame_list)
        runs = self.runs(sample, listed, len(listed))
        if not self.has_anchors:
            evaluators = self.evaluators(frame_list, len(runs))
            runs = pair_with_evaluators(runs, evaluators, frame_list, is_complete)
        if is_complete:
            return merge_runs(runs, frame_list, self.reader, None)
        if runs and not runs[-1].anchor:  # its entry frame is among the missing
            above = runs[-2].anchor if len(runs) > 1 else i64(0)
            sps = [int(frame_list.sp(index)) for index in self.evaluators(frame_list, 0)]
            runs[-1].anchor = min([sp for sp in sps if sp > above], default=0)
        truncation = Outcome.TOO_DEEP if ending == LIST_TOO_DEEP else Outcome.RUNTIME_UNREADABLE
        return merge_runs(runs, frame_list, self.reader, truncation)

    def missing_frames_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        if self.listed:
            is_whole = not frame_list.has(self._is_suspect) or self._has_all_frames(frame_list)
            return None if is_whole else UNKNOWN_FUNCTION
        for index in range(frame_list.count):
            if self.reader.runs_code(frame_list.site(index)):
                return _LATE
        return None

    def can_wait(self) -> bool:
        """BPF copies the objects that name the frames."""
        return True

    def frames_of(self, sample: Sample) -> bytes:
        return self.lister.frames_of(sample)

    def runs(self, sample: Sample, listed: bytes, reused_from: i64) -> list[FrameRun]:
        """Splits the list at its entry frames. Frames from `reused_from` on are only counted."""
        runs: list[FrameRun] = []
        run = FrameRun()
        for offset in range(i64(HEAD_BYTES), len(listed) - FRAME_BYTES + 1, FRAME_BYTES):
            if not read_i64_le(listed, offset + CODE):
                run.anchor = field(listed, offset + ADDRESS)
                runs.append(run)
                run = FrameRun()
            elif offset >= reused_from:
                run.reused += 1
            else:
                self.add_frame(run, sample, listed, offset)
        if run.size():
            runs.append(run)
        return runs

    def add_frame(self, run: FrameRun, sample: Sample, listed: bytes, offset: i64) -> None:
        site = self.lister.site(sample, listed, offset)
        location = site.location
        if location is None or location.function is UNNAMED:
            self._reusable_from = offset + FRAME_BYTES
        if site is not HIDDEN:
            run.sites.append(site)

    def evaluators(self, frame_list: FrameList, wanted: int) -> list[int]:
        """The indexes of the evaluator's frames, leaf first. `wanted` is the number of runs."""
        reader = self.reader
        return [
            n for n in range(int(frame_list.count) - 1) if reader.is_evaluator(frame_list.site(n))
        ]

    def _merge_whole(self, sample: Sample, listed: bytes, native: FrameList) -> FrameList:
        """Names and merges only the frames that differ from the stack's last merge."""
        last, kept = native.notes, i64(0)
        runs: list[FrameRun] = []
        self._reusable_from = HEAD_BYTES
        if isinstance(last, _LastMerge) and last.reader is self.reader:
            runs = self.runs(sample, listed, common_end(listed, last.listed))
            kept = kept_frames(runs, last.runs, native)
        if not kept:
            runs = self.runs(sample, listed, len(listed))
        merged = merge_runs(runs, native, self.reader, None, kept)
        if merged.outcome is _COMPLETE:
            # A hidden frame cannot be counted, and an unnamed one may get its name.
            start = self._reusable_from - HEAD_BYTES
            native.notes = _LastMerge(self.reader, listed[start:] if start else listed, runs)
        return merged

    def _has_all_frames(self, frame_list: FrameList) -> bool:
        """Only the innermost evaluator may lack a listed frame, while it starts or ends a call."""
        has_any = has_bare_evaluator = False
        for index in range(frame_list.count):
            site = frame_list.site(index)
            location = site.location
            if self.reader.is_evaluator(site):
                if has_any or has_bare_evaluator:
                    return False
                has_bare_evaluator = True
            elif location is not None and site.rule.method == self.reader.name:
                if location.function is UNNAMED:
                    return False
                has_any = True
        return has_any or not has_bare_evaluator


def _suspect_test(reader: FrameReader) -> Callable[[Site], bool]:
    """Finds the frames that may show a gap: those of the evaluator, and those without a name."""

    def is_suspect(site: Site) -> bool:
        location = site.location
        return (location is not None and location.function is UNNAMED) or reader.is_evaluator(site)

    return is_suspect
