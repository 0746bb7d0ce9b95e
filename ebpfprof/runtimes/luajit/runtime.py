"""Detects LuaJIT, unwinds its interpreter and its traces, and puts Lua's frames in their place."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import Sample
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Line
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import (
    ADDRESS,
    CODE,
    DETAILS,
    ENDING,
    FRAME_BYTES,
    HEAD_BYTES,
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    field,
)
from ebpfprof.runtimes.listing.merge import FrameRun, merge_runs
from ebpfprof.runtimes.listing.names import HIDDEN, UNNAMED
from ebpfprof.runtimes.luajit.blocked_threads import IS_TRACE
from ebpfprof.runtimes.luajit.builds import Build
from ebpfprof.runtimes.luajit.interpreter import UnsupportedBuildError
from ebpfprof.runtimes.luajit.names import LuaNames
from ebpfprof.runtimes.luajit.reader import BUILTINS, TRACE_CODE, LuaReader
from ebpfprof.runtimes.luajit.rules import InterpreterRules
from ebpfprof.runtimes.luajit.trace_index import TraceIndex
from ebpfprof.runtimes.luajit.traces import Trace
from ebpfprof.runtimes.unsupported import (
    WHOLE_FILE,
    FunctionSet,
    attach_unsupported,
    is_generated,
    symbol_bounds,
)
from ebpfprof.unwind.frame import StackMemory
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_ENTRY_POINTS: Final = ("lua_pcall", "lua_call", "lua_cpcall", "lua_resume")
_LATE: Final = MissingFrames(Outcome.RUNTIME_LATE)
_ALWAYS: Final[i64] = 1 << 62
_TRACE_ENTRY_BYTES: Final = 16  # the interpreter lowers SP by this before it runs a trace


def detect(image: Image, warn: Warn) -> Attach | None:
    elf, tables = image.elf, image.tables
    if elf is None or tables is None:
        return None
    try:
        build = Build(tables)
    except UnsupportedBuildError as error:
        if "luaJIT_setmode" not in symbol_bounds(elf, ["luaJIT_setmode"]):
            return None  # it only calls the library
        return _attach_unsupported(image, str(error))
    reader, rules = LuaReader(image.path, elf, build), InterpreterRules(build)
    file = RuntimeFile(image, elf, reader)
    return lambda context, space, mapping: LuaRuntime(
        file.lister(context, space, mapping), reader, rules, image
    )


def _attach_unsupported(image: Image, cause: str) -> Attach:
    """In a larger program, only the functions that enter the interpreter are known."""
    is_alone = "luajit" in image.path.rpartition("/")[2]
    found = list(symbol_bounds(image.elf, _ENTRY_POINTS).values()) if image.elf else []
    functions = FunctionSet(image.path, WHOLE_FILE if is_alone else found)
    return attach_unsupported(
        lambda site: is_generated(site) or functions.covers(site),
        cause,
        "Its option -jp shows Lua's functions",
    )


class LuaRuntime(Runtime):
    def __init__(
        self, lister: FrameLister, reader: LuaReader, rules: InterpreterRules, image: Image
    ) -> None:
        self._lister = lister
        self._reader = reader
        self._rules = rules
        self._image = image
        self._names = LuaNames(lister, reader)
        self._traces = TraceIndex(lister.memory())
        build, bias = reader.build, lister.bias
        self._start: i64 = build.start + bias
        self._end: i64 = build.end + bias
        self._exit_start: i64 = self._start + build.interpreter.exit_handler[0]
        self._exit_end: i64 = self._start + build.interpreter.exit_handler[1]
        self._c_frame_bytes: i64 = build.c_frame.layout.size
        lines = [Line(TRACE_CODE, 0)]
        self._trace_site = lister.context.make_site(reader.path, lines, Rule(reader.name))
        self._rule: Rule | None = None  # of the current frame, if its site's does not apply
        # The current sample's.
        self._time: i64 = -1
        self._tid: i64 = 0
        self._listed = b""
        self._trace_pc: i64 = 0  # 0 if no frame is in a trace
        self._is_trace_interrupted = False
        self._stack: StackMemory | None = None
        self._has_unnamed = False

    def describe(self) -> str:
        return self._reader.description

    def forked(self, pid: int) -> Runtime:
        return LuaRuntime(self._lister.forked(pid), self._reader, self._rules, self._image)

    def handles(self, sites: ImageSites) -> bool:
        return sites.image.elf is None or sites.image is self._image

    def site_at(self, cursor: FrameCursor) -> Site | None:
        pc, sp, image = cursor.pc, cursor.sp, cursor.sites.image
        self._rule = None
        if image.elf is not None and not self._start <= pc <= self._end:
            if image is self._image:
                cursor.repeatable_until = _ALWAYS
            return None
        listed = self._frames_of(cursor.sample)
        added = field(listed, DETAILS) - sp if listed else i64(-1)  # below the innermost C frame
        is_in_trace = added >= 0 and field(listed, DETAILS + 8) != 0
        self._stack = cursor.stack
        if image.elf is None:
            if is_in_trace:
                self._rule = self._rules.below_c_frame(int(added), True)
                self._trace_pc = pc if cursor.is_interrupted else pc - 1
                self._is_trace_interrupted = cursor.is_interrupted
            return self._trace_site if self._rule else None
        if cursor.is_interrupted:
            self._rule = self._rules.partial.get(int(pc) - self._lister.bias)
        if self._rule is None:
            if self._exit_start < pc < self._exit_end:
                self._rule = self._rules.below_c_frame(int(_next_c_frame(listed, sp) - sp), True)
            elif added > 0 and (is_in_trace or added < self._c_frame_bytes):
                self._rule = self._rules.below_c_frame(int(added), False)
            elif not cursor.is_interrupted:
                cursor.repeatable_until = _ALWAYS
        return cursor.native_site() if self._rule else None

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        return self._rule or site.rule

    def merges_frames(self) -> bool:
        return True

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        listed = self._frames_of(sample)
        self._has_unnamed = False
        if not listed:
            return None
        runs = self._runs(sample, listed)
        ending, truncation = read_i64_le(listed, ENDING), None
        if ending != LIST_COMPLETE:
            truncation = Outcome.TOO_DEEP if ending == LIST_TOO_DEEP else Outcome.RUNTIME_UNREADABLE
        found = self._count_paired(runs, frame_list)
        if found >= 0:
            del runs[found:]
            truncation = truncation or Outcome.RUNTIME_UNREADABLE
        elif not runs:  # the thread runs no Lua
            return None
        return merge_runs(runs, frame_list, self._reader, truncation)

    def missing_frames_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        if self._listed:
            return UNKNOWN_FUNCTION if self._has_unnamed else None
        for index in range(frame_list.count):
            site = frame_list.site(index)
            if self._reader.is_evaluator(site) or is_generated(site):
                return _LATE
        return None

    def _frames_of(self, sample: Sample) -> bytes:
        if sample.time != self._time or sample.thread.tid != self._tid:
            self._time, self._tid = sample.time, sample.thread.tid
            self._listed, self._trace_pc, self._stack = self._lister.frames_of(sample), 0, None
        return self._listed

    def _runs(self, sample: Sample, listed: bytes) -> list[FrameRun]:
        """The frames of each C frame. The last has no anchor if the list is cut short."""
        runs: list[FrameRun] = []
        run, first = FrameRun(), i64(HEAD_BYTES)
        if field(listed, DETAILS + 8):
            first = self._add_trace(run, sample, listed)
        for offset in range(first, len(listed) - FRAME_BYTES + 1, FRAME_BYTES):
            if field(listed, offset + CODE):
                self._add(run, self._names.site(sample, listed, offset))
            else:
                run.anchor = field(listed, offset + ADDRESS)
                runs.append(run)
                run = FrameRun()
        if run.sites:
            runs.append(run)
        return runs

    def _add_trace(self, run: FrameRun, sample: Sample, listed: bytes) -> i64:
        """Adds the frames that a trace runs. Returns the offset of the next listed frame."""
        offset, pc = i64(HEAD_BYTES), self._trace_pc
        trace: Trace | None = None
        code = field(listed, offset + CODE) if len(listed) >= offset + FRAME_BYTES else i64(0)
        if code >= BUILTINS and code & IS_TRACE:
            found = self._lister.code(sample, listed, offset)
            if isinstance(found, Trace):
                trace = found
                self._traces.add(found)
            self._has_unnamed |= trace is None
            offset += FRAME_BYTES
        elif pc:
            trace = self._traces.find(int(pc), int(sample.time), int(field(listed, DETAILS + 8)))
        if trace is None or len(listed) < offset + FRAME_BYTES or not field(listed, offset + CODE):
            return offset
        stack, is_calling = self._stack, pc == 0 or not self._is_trace_interrupted
        if not pc and stack is not None:  # the trace has called a routine of the interpreter
            slot = field(listed, DETAILS) - _TRACE_ENTRY_BYTES - i64(trace.stack_bytes) - 8
            pc = stack.word(slot) - 1 if stack.has_word(slot) else i64(0)
        if not trace.start <= int(pc) < trace.end:  # it is being entered or left
            return offset
        for site in self._names.sites_in_trace(sample, listed, offset, trace, int(pc), is_calling):
            self._add(run, site)
        return offset + FRAME_BYTES

    def _add(self, run: FrameRun, site: Site) -> None:
        location = site.location
        if site is not HIDDEN and location is not None:
            run.sites.append(site)
            self._has_unnamed |= location.function is UNNAMED

    def _count_paired(self, runs: list[FrameRun], native: FrameList) -> int:
        """How many runs precede the first evaluator that lacks its own, or -1 if none does.

        The innermost may lack one, while it builds or removes its C frame.
        """
        paired, may_lack = 0, True
        for index in range(native.count - 1):
            if self._reader.is_evaluator(native.site(index)):
                run = runs[paired] if paired < len(runs) else None
                if run is not None and not run.anchor:
                    run.anchor = native.sp(index)
                if run is not None and run.anchor < native.sp(index + 1):
                    paired += 1
                elif not may_lack:
                    return paired
                may_lack = False
        return -1


def _next_c_frame(listed: bytes, sp: i64) -> i64:
    """0 if there is none."""
    for offset in range(i64(HEAD_BYTES), len(listed) - FRAME_BYTES + 1, FRAME_BYTES):
        if not field(listed, offset + CODE) and field(listed, offset + ADDRESS) >= sp:
            return field(listed, offset + ADDRESS)
    return 0
