"""Detects Perl, and pairs its frames with the calls of its run loop."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import SECTION_PERL_FRAMES, Sample
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import (
    CODE,
    ENDING,
    FRAME_BYTES,
    HEAD_BYTES,
    LIST_COMPLETE,
    ListedFrame,
    field,
)
from ebpfprof.runtimes.listing.merge import FrameRun
from ebpfprof.runtimes.listing.reader import Code, FrameReader, Memory
from ebpfprof.runtimes.listing.runtime import InterpreterRuntime
from ebpfprof.runtimes.perl.builds import RUN_LOOPS, PerlLayout, find_layout, version_of
from ebpfprof.runtimes.perl.contexts import list_frames
from ebpfprof.runtimes.perl.subs import SORT_BLOCK, read_sub
from ebpfprof.runtimes.unsupported import FunctionSet, attach_unsupported, symbol_bounds
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

_RUN_PROGRAM: Final = "perl_run"


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    found = symbol_bounds(elf, [*RUN_LOOPS, _RUN_PROGRAM]) if elf else {}
    if elf is None or not found.keys() & set(RUN_LOOPS):  # it only loads libperl
        return None
    run_loops = FunctionSet(image.path, [found[name] for name in RUN_LOOPS if name in found])
    layout = find_layout(elf)
    if layout is None or _RUN_PROGRAM not in found:
        cause = "it runs a Perl whose structures have an unknown layout"
        return attach_unsupported(run_loops.covers, cause, "Devel::NYTProf shows its subroutines")
    run_program = FunctionSet(image.path, [found[_RUN_PROGRAM]])
    reader = PerlReader(layout, version_of(elf), run_loops, run_program)
    file = RuntimeFile(image, elf, reader)
    return lambda context, space, mapping: PerlRuntime(file.lister(context, space, mapping), reader)


class PerlReader(FrameReader):
    def __init__(
        self, layout: PerlLayout, version: int, run_loops: FunctionSet, run_program: FunctionSet
    ) -> None:
        description = f"Perl 5.{version}: subs with their packages, files and lines."
        super().__init__("perl", SECTION_PERL_FRAMES, "[perl]", description)
        self.run_program = run_program
        self.docatch = -1  # the address of its call of the run loop, once that has been seen
        self._layout = layout
        self._run_loops = run_loops

    def layout(self) -> bytes:
        return self._layout.for_bpf()

    def read_code(self, memory: Memory, frame: ListedFrame) -> Code | None:
        return read_sub(self._layout, memory, frame)

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        is_main = sample.thread.tid == sample.thread.pid
        return list_frames(self._layout, memory, thread_pointer, is_main)

    def is_evaluator(self, site: Site) -> bool:
        return self._run_loops.covers(site)

    def is_part_of_evaluator(self, site: Site) -> bool:
        return site.address == self.docatch or self._run_loops.covers(site)


class PerlRuntime(InterpreterRuntime):
    def __init__(self, lister: FrameLister, reader: PerlReader) -> None:
        super().__init__(lister)
        self._perl = reader
        self._is_run_program = reader.run_program.covers
        # Of the current sample.
        self._is_in_program = False
        self._run_loops: list[int] = []

    def forked(self, pid: int) -> Runtime:
        return PerlRuntime(self.lister.forked(pid), self._perl)

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        is_cut = frame_list.outcome is not Outcome.COMPLETE
        self._is_in_program = is_cut or frame_list.has(self._is_run_program)
        self._run_loops = self._find_run_loops(frame_list)
        return super().merge_frames(sample, frame_list)

    def prefetch(self, sample: Sample) -> bool:
        self.lister.read_codes(sample, self.frames_of(sample))
        return True

    def runs(self, sample: Sample, listed: bytes, reused_from: i64) -> list[FrameRun]:
        found = super().runs(sample, listed, reused_from)
        # Under BEGIN, END or another thread's sub, no run loop runs the program's top level.
        if not self._is_in_program and field(listed, ENDING) == LIST_COMPLETE:
            del found[-1:]
        runs: list[FrameRun] = []
        offset: i64 = HEAD_BYTES
        surplus = len(found) - len(self._run_loops)
        for run in found:
            # A call at the end of a sort block returns to no op, as if native code had made it.
            if surplus > 0 and runs and field(listed, offset + CODE) == SORT_BLOCK:
                runs[-1].sites += run.sites
                surplus -= 1
            else:
                runs.append(run)
            offset += (len(run.sites) + 1) * FRAME_BYTES
        return runs

    def evaluators(self, frame_list: FrameList, wanted: int) -> list[int]:
        return self._run_loops

    def _find_run_loops(self, frame_list: FrameList) -> list[int]:
        """To catch exceptions, docatch starts a run loop that has no context of its own.

        It has no symbol, but is the only function that a run loop calls and that calls another.
        """
        found, perl = super().evaluators(frame_list, 0), self._perl
        for index in found if perl.docatch < 0 else ():
            if index + 2 in found:
                perl.docatch = frame_list.site(index + 1).address
        return [index for index in found if frame_list.site(index + 1).address != perl.docatch]
