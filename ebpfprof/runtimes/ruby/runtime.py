"""Detects Ruby, and gives each run of its control frames to the evaluator's frame that runs it."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import MAX_TIME_NS, SECTION_RUBY_FRAMES, Sample
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import (
    CODE,
    DETAILS,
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
from ebpfprof.runtimes.ruby import yjit
from ebpfprof.runtimes.ruby.layout import Build, UnknownBuildError, read_build
from ebpfprof.runtimes.ruby.objects import Objects, fitted_to_process
from ebpfprof.runtimes.ruby.remote import list_frames
from ebpfprof.runtimes.unsupported import WHOLE_FILE, FunctionSet, attach_unsupported, is_generated
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_COMPLETE: Final = Outcome.COMPLETE


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    try:
        build = read_build(elf)
    except UnknownBuildError as error:
        functions = FunctionSet(image.path, WHOLE_FILE)
        return attach_unsupported(
            lambda site: functions.covers(site) or is_generated(site),
            str(error),
            "rbspy and stackprof show Ruby's methods",
        )
    if build is None:
        return None
    file = RuntimeFile(image, elf, RubyReader(image, build))
    code = max(elf.code_segments(), key=lambda segment: segment.size)
    jit = yjit.JitFrames(image, BY_ELF_MACHINE[elf.machine], code.address, code.address + code.size)

    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> Runtime:
        runtime = RubyRuntime(file.lister(context, space, mapping), jit)
        if not mapping.origin.time:  # it ran before the recording, so it has its classes
            runtime.fit_layout()
        return runtime

    return attach


class RubyReader(FrameReader):
    def __init__(self, image: Image, build: Build) -> None:
        description = (
            f"Ruby {build.version}. Its stacks show methods, blocks and C functions with their "
            "classes, files and lines, between the native frames, with or without YJIT."
        )
        super().__init__("ruby", SECTION_RUBY_FRAMES, "[ruby]", description)
        self.is_fitted = False  # whether a process has confirmed the layout
        self._image = image
        self._layout = build.layout
        self._object_class = build.object_class
        self._evaluator = FunctionSet(image.path, build.evaluator)
        self._interpreter = FunctionSet(image.path, build.interpreter)

    def layout(self) -> bytes:
        return self._layout.packed()

    def fit_layout(self, memory: Memory) -> bool:
        """Returns whether that has changed it."""
        before = self._layout
        if fitted := fitted_to_process(memory, before, self._object_class):
            self._layout, self.is_fitted = fitted, True
        return self._layout != before

    def read_code(self, memory: Memory, frame: ListedFrame) -> Code | None:
        return Objects(memory, self._layout, self._image.elf).code(frame)

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        return list_frames(memory, self._layout, thread_pointer)

    def is_evaluator(self, site: Site) -> bool:
        return self._evaluator.covers(site)

    def is_part_of_evaluator(self, site: Site) -> bool:
        return self._interpreter.covers(site) or site.rule.method == yjit.METHOD


class RubyRuntime(InterpreterRuntime):
    def __init__(self, lister: FrameLister, jit: yjit.JitFrames) -> None:
        super().__init__(lister, True)
        self._jit = jit
        self._bias: i64 = lister.bias
        self._has_tried_to_fit = False
        # Of the current sample.
        self._anchors: list[int] = []  # the SP of each evaluator's frame, leaf first
        self._has_root = False

    def forked(self, pid: int) -> Runtime:
        return RubyRuntime(self.lister.forked(pid), self._jit)

    def handles(self, sites: ImageSites) -> bool:
        image = sites.image
        return image.elf is None and not image.is_unreadable

    def site_at(self, cursor: FrameCursor) -> Site | None:
        if not self.handles(cursor.sites):
            return None
        site = self._jit.site_at(cursor, self._bias, self.lister.context)
        if site is not None:
            cursor.repeatable_until = MAX_TIME_NS
        return site

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        self._anchors = [int(frame_list.sp(index)) for index in self.evaluators(frame_list, 0)]
        self._has_root = frame_list.outcome is _COMPLETE
        if self._has_root and not self._anchors:  # such as at the exit, once the context is freed
            self.prefetch(sample)
            self.listed = b""
            return None
        return super().merge_frames(sample, frame_list)

    def frames_of(self, sample: Sample) -> bytes:
        listed = super().frames_of(sample)
        if len(listed) > HEAD_BYTES and not self._has_tried_to_fit:
            self._has_tried_to_fit = True
            self.fit_layout()
        if listed and _is_of_another_stack(listed, sample):
            self.lister.read_codes(sample, listed)
            return b""
        return listed

    def runs(self, sample: Sample, listed: bytes, reused_from: i64) -> list[FrameRun]:
        """Control frames have no native addresses, so runs and evaluators are paired in order."""
        runs, anchors = super().runs(sample, listed, reused_from), self._anchors
        if field(listed, ENDING) == LIST_COMPLETE:
            if runs and field(listed, len(listed) - FRAME_BYTES + CODE):
                _join_outermost(runs)
            # A frame is pushed before the evaluator is called, and popped before that returns.
            surplus = len(runs) - len(anchors) if self._has_root else 0
            runs, anchors = runs[max(surplus, 0) :], anchors[max(-surplus, 0) :]
        for index, run in enumerate(runs):
            run.anchor = anchors[index] if index < len(anchors) else 0
        return runs

    def fit_layout(self) -> None:
        reader, lister = self.reader, self.lister
        assert isinstance(reader, RubyReader)
        if not reader.is_fitted and reader.fit_layout(lister.memory()) and lister.context.control:
            lister.file.register(lister.context.control)


def _is_of_another_stack(listed: bytes, sample: Sample) -> bool:
    """This can happen during a switch of fibers. A fiber's innermost tag is in a native frame."""
    tag = field(listed, DETAILS)
    if not tag or not sample.stack:
        return False
    return tag < sample.stack[0].address or (tag >= sample.stack_top() and not sample.cut_at)


def _join_outermost(runs: list[FrameRun]) -> None:
    """These C functions have no evaluator, as when the option -r calls `require`."""
    outermost = runs.pop()
    if runs:
        runs[-1].sites += outermost.sites
        runs[-1].reused += outermost.reused
