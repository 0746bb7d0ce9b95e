"""Merges the Python frames that BPF has listed into the native stack trace."""

# Compiled with mypyc.

from collections.abc import Callable
from struct import pack
from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.events import (
    SECTION_MEMORY,
    SECTION_PYTHON_FRAMES,
    SECTION_THREAD_POINTER,
    Sample,
    Thread,
)
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.cpython.builds import (
    PythonBuild,
    UnknownBuildError,
    evaluator_functions,
    identify_build,
)
from ebpfprof.runtimes.cpython.code_objects import UNNAMED, PythonSymbolizer
from ebpfprof.runtimes.cpython.remote import RemoteInterpreter, word_in
from ebpfprof.runtimes.unsupported import attach_unsupported
from ebpfprof.unwind.frame import StackMemory
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

# The fields of `struct python_frames` and `struct python_frame` in bpf/cpython_records.h.
_CFRAME: Final = 0
_FIRST_UNLISTED: Final = 8
_LIST_HEAD_BYTES: Final = 16
_ADDRESS: Final = 0
_CODE: Final = 8
_INSTRUCTION: Final = 16
_CODE_HASH: Final = 24
_FRAME_BYTES: Final = 32

_LOWEST_FRAME_LIMIT: Final = 128  # BPF's limit on listed frames under bcc
_CFRAME_FRAME: Final = 8  # in 3.11
_CFRAME_PREVIOUS: Final = 16
_LOW_60_BITS: Final = (1 << 60) - 1
_RECONFIGURE_NS: Final = 1_000_000_000
_FEW_SAMPLES: Final = 400  # so that one program's start causes no warning
_MISSED_WARNING: Final = (
    "shows _PyEval_EvalFrameDefault in place of Python's frames in its first moments, before BPF "
    "knows that it is an interpreter. Give each process more work, or fork them from a running one."
)
_LATE: Final = MissingFrames(Outcome.RUNTIME_LATE)
_INIT_SHIM: Final = "__init__"  # the file of a frame that 3.13 puts under a call of __init__
_COMPLETE: Final = Outcome.COMPLETE
_REMEDY: Final = "Run it on a Python that ebpfprof knows, or use py-spy"


def detect(image: Image, warn: Warn) -> Attach | None:
    if image.elf is None:
        return None
    try:
        build = identify_build(image.elf, image.path)
    except UnknownBuildError as error:
        evaluators = evaluator_functions(image.elf, image.path)
        return attach_unsupported(evaluators.covers, str(error), _REMEDY)
    if build is None:
        return None
    symbolizer = PythonSymbolizer(build.layout)

    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> PythonRuntime:
        runtime = build.runtime + image.load_bias(mapping.origin)
        salt = mapping.origin.time << 22 | space.pid
        return PythonRuntime(context, space.pid, build, symbolizer, runtime, salt)

    return attach


@mypyc_attr(acyclic=True)
class FrameRun:
    """The Python frames of one call of the evaluator, innermost first."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.reused: i64 = 0  # further frames, which the last merge of the stack has named
        self.anchor: i64 = 0  # an address within the evaluator's native frame, if one is known

    def size(self) -> i64:
        return len(self.sites) + self.reused


@mypyc_attr(acyclic=True)
class _LastMerge:
    """The input of a stack's last merge, if that was complete."""

    def __init__(self, symbolizer: PythonSymbolizer, listed: bytes, runs: list[FrameRun]) -> None:
        self.symbolizer = symbolizer
        self.listed = listed
        self.runs = runs


_NO_RUNS: Final[list[FrameRun]] = []


class PythonRuntime(Runtime):
    def __init__(
        self,
        context: RuntimeContext,
        pid: int,
        build: PythonBuild,
        symbolizer: PythonSymbolizer,
        runtime: int,
        salt: int,
    ) -> None:
        self._build = build
        self._minor: i64 = build.layout.minor
        self._symbolizer = symbolizer
        self._runtime = runtime
        self._salt = salt % (1 << 64)
        self._remote = RemoteInterpreter(context, pid, build.layout, runtime, self._salt)
        # Up to 3.10 the instruction is an int, which has another beside it.
        self._instruction_mask: i64 = _LOW_60_BITS if self._minor >= 11 else 0xFFFFFFFF
        self._stack = StackMemory(8)
        self._configured_at: i64 = 0
        self._shim_end: i64 = 0  # of the outermost one that `_runs` has found in the list
        self._is_listed = False  # whether the current sample has its list of frames
        self._missed: Thread | None = None  # a thread whose sample had none
        self._evaluator_start: int = build.evaluator.start
        self._evaluator_end: int = build.evaluator.stop
        self._is_suspect = _suspect_test(build)
        self._configure_bpf()

    def forked(self, pid: int) -> Runtime:
        context = self._remote.context
        return PythonRuntime(context, pid, self._build, self._symbolizer, self._runtime, self._salt)

    def merges_frames(self) -> bool:
        return True

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        listed = self._listed_frames(sample)
        self._is_listed = len(listed) >= _LIST_HEAD_BYTES
        if not self._is_listed:
            return None
        self._symbolizer.listed_samples += 1
        unlisted = read_i64_le(listed, _FIRST_UNLISTED)
        if self._minor >= 11 and not unlisted and frame_list.outcome is _COMPLETE:
            return self._merge_whole(sample, listed, frame_list)
        runs = self._runs(sample, listed, len(listed))
        if self._minor <= 10:
            frames = runs[0].sites if runs else []
            evaluators = self._evaluators(frame_list, len(frames))
            runs = _pair_with_evaluators(frames, evaluators, frame_list, not unlisted)
        if not unlisted:
            return _merge_runs(runs, frame_list, None)
        if runs and not runs[-1].anchor:  # its entry frame is among the missing
            above = runs[-2].anchor if len(runs) > 1 else i64(0)
            sps = [int(frame_list.sp(index)) for index in self._evaluators(frame_list, 0)]
            runs[-1].anchor = min([sp for sp in sps if sp > above], default=0)
        is_long = len(listed) >= _LOWEST_FRAME_LIMIT * _FRAME_BYTES
        truncation = Outcome.TOO_DEEP if is_long else Outcome.RUNTIME_UNREADABLE
        return _merge_runs(runs, frame_list, truncation)

    def missing_frames_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        if self._is_listed:
            is_whole = not frame_list.has(self._is_suspect) or self._has_all_frames(frame_list)
            return None if is_whole else UNKNOWN_FUNCTION
        for index in range(frame_list.count):
            if self._build.evaluating.covers(frame_list.site(index)):
                self._symbolizer.missed_samples += 1
                self._missed = sample.thread
                return _LATE
        return None

    def prefetch(self, sample: Sample) -> bool:
        listed = self._listed_frames(sample)
        words = memoryview(listed)[_LIST_HEAD_BYTES : len(listed) // 8 * 8].cast("Q")
        if not self._symbolizer.has_read(set(words[_CODE_HASH // 8 :: _FRAME_BYTES // 8]) - {0}):
            self._runs(sample, listed, len(listed))
        return True

    def can_wait(self) -> bool:
        """BPF copies the objects that name the frames."""
        return True

    def close(self) -> None:
        missed, listed = self._symbolizer.missed_samples, self._symbolizer.listed_samples
        if self._missed and missed * 20 > listed + _FEW_SAMPLES:
            self._remote.context.warn_about(self._missed, _MISSED_WARNING)

    def _merge_whole(self, sample: Sample, listed: bytes, native: FrameList) -> FrameList:
        """Names and merges only the frames that differ from the stack's last merge."""
        last, runs, kept = native.notes, _NO_RUNS, i64(0)
        self._shim_end = 0
        if isinstance(last, _LastMerge) and last.symbolizer is self._symbolizer:
            runs = self._runs(sample, listed, _common_end(listed, last.listed))
            kept = _kept_frames(runs, last.runs, native)
        if not kept:
            runs = self._runs(sample, listed, len(listed))
        merged = _merge_runs(runs, native, None, kept)
        if merged.outcome is _COMPLETE:
            # A shim is listed but not shown, so frames can be counted only outside of it.
            outer = listed[self._shim_end - _LIST_HEAD_BYTES :] if self._shim_end else listed
            native.notes = _LastMerge(self._symbolizer, outer, runs)
        return merged

    def _has_all_frames(self, frame_list: FrameList) -> bool:
        """Only the innermost evaluator may lack a Python frame, while it starts or ends a call."""
        has_any = has_bare_evaluator = False
        for index in range(frame_list.count):
            site = frame_list.site(index)
            location = site.location
            if location is not None:
                if location.function is UNNAMED:
                    return False
                has_any = True
            elif self._is_evaluator(site):
                if has_any or has_bare_evaluator:
                    return False
                has_bare_evaluator = True
        return has_any or not has_bare_evaluator

    def _is_evaluator(self, site: Site) -> bool:
        is_in_range = self._evaluator_start <= site.address < self._evaluator_end
        return is_in_range and _is_in_file(site, self._build.path)

    def _listed_frames(self, sample: Sample) -> bytes:
        if listed := sample.section(SECTION_PYTHON_FRAMES):
            return listed
        if thread_pointer := sample.section(SECTION_THREAD_POINTER):
            return self._remote.frames_of(word_in(thread_pointer, 0), sample.time)
        # BPF does not know this process yet, or has forgotten it.
        if sample.time - _RECONFIGURE_NS > self._configured_at:
            self._configured_at = sample.time
            self._configure_bpf()
        return b""

    def _configure_bpf(self) -> None:
        if control := self._remote.context.control:
            described = self._build.layout.for_bpf(self._runtime % (1 << 60), self._salt)
            control.update_map("interpreters", pack("=I", self._remote.pid), described)

    def _runs(self, sample: Sample, listed: bytes, reused_from: i64) -> list[FrameRun]:
        """From 3.12, an entry frame ends each run. In 3.11, a cframe points to each run's start.

        Frames from position `reused_from` on are only counted.
        """
        runs: list[FrameRun] = []
        run, stack = FrameRun(), self._stack
        stack.start(sample)
        next_start: i64 = 0
        if self._minor == 11:
            run.anchor = read_i64_le(listed, _CFRAME) & _LOW_60_BITS
            next_start = _word(stack, _word(stack, run.anchor + _CFRAME_PREVIOUS) + _CFRAME_FRAME)
        end: i64 = len(listed) - _FRAME_BYTES + 1
        for position in range(i64(_LIST_HEAD_BYTES), end, _FRAME_BYTES):
            address = read_i64_le(listed, position + _ADDRESS)
            if address == next_start:
                runs.append(run)
                cframe, run = _word(stack, run.anchor + _CFRAME_PREVIOUS), FrameRun()
                run.anchor = cframe
                next_start = _word(stack, _word(stack, cframe + _CFRAME_PREVIOUS) + _CFRAME_FRAME)
            if not read_i64_le(listed, position + _CODE):
                run.anchor = address
                runs.append(run)
                run = FrameRun()
            elif position >= reused_from:
                run.reused += 1
            else:
                site = self._site(sample, listed, position)
                if self._minor >= 13 and _is_shim(site):
                    self._shim_end = position + _FRAME_BYTES
                else:
                    run.sites.append(site)
        if run.size():
            runs.append(run)
        return runs

    def _site(self, sample: Sample, listed: bytes, position: i64) -> Site:
        code_hash = read_i64_le(listed, position + _CODE_HASH) & _LOW_60_BITS
        instruction = read_i64_le(listed, position + _INSTRUCTION) & self._instruction_mask
        site = self._symbolizer.sites.get(code_hash + instruction)
        if site is None:
            code = read_i64_le(listed, position + _CODE)
            copies = [each for each in sample.sections if each.tag == SECTION_MEMORY]
            self._symbolizer.read_code(code_hash, code, copies, self._remote)
            site = self._symbolizer.site_at(code_hash, code, instruction, self._remote)
        return site

    def _evaluators(self, frame_list: FrameList, wanted: int) -> list[int]:
        """The indexes of the evaluator's frames. Its cold part is found by the frame size."""
        path = self._build.path
        own = [n for n in range(int(frame_list.count) - 1) if _is_in_file(frame_list.site(n), path)]
        found = [n for n in own if self._is_evaluator(frame_list.site(n))]
        if 0 < len(found) < wanted and frame_list.outcome is Outcome.COMPLETE:
            size = frame_list.sp(found[-1] + 1) - frame_list.sp(found[-1])
            same_size = [
                n for n in own if n in found or frame_list.sp(n + 1) - frame_list.sp(n) == size
            ]
            return same_size if len(same_size) == wanted else found
        return found


def _suspect_test(build: PythonBuild) -> Callable[[Site], bool]:
    """Finds the frames that may show a gap: those of the evaluator, and those without a name."""
    start: int = build.evaluator.start
    end: int = build.evaluator.stop

    def is_suspect(site: Site) -> bool:
        location = site.location
        return location.function is UNNAMED if location else start <= site.address < end

    return is_suspect


def _word(stack: StackMemory, address: i64) -> i64:
    return stack.word(address) & _LOW_60_BITS if stack.has_word(address) else i64(0)


def _is_shim(site: Site) -> bool:
    return site.location is not None and site.location.function.file == _INIT_SHIM


def _is_in_file(site: Site, path: str) -> bool:
    return site.image is not None and site.image.path == path


def _common_end(listed: bytes, other: bytes) -> i64:
    """The position in `listed` from which on both lists have the same code and instructions."""
    at: i64 = len(listed)
    other_at: i64 = len(other)
    if (at - _LIST_HEAD_BYTES) % _FRAME_BYTES or (other_at - _LIST_HEAD_BYTES) % _FRAME_BYTES:
        return at
    while at > _LIST_HEAD_BYTES and other_at > _LIST_HEAD_BYTES:
        frame, other_at = at - _FRAME_BYTES, other_at - _FRAME_BYTES
        if read_i64_le(listed, frame + _CODE_HASH) != read_i64_le(other, other_at + _CODE_HASH):
            break
        if read_i64_le(listed, frame + _INSTRUCTION) != read_i64_le(other, other_at + _INSTRUCTION):
            break
        at = frame
    return at


def _evaluator_of(run: FrameRun, native: FrameList, index: i64) -> i64:
    """The first frame from `index` on that contains the anchor, or else the root or beyond."""
    while index < native.count - 1 and not native.sp(index) <= run.anchor < native.sp(index + 1):
        index += 1
    return index


def _kept_frames(runs: list[FrameRun], last_runs: list[FrameRun], native: FrameList) -> i64:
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
        if run.reused and number > first:
            kept -= 1  # the evaluator's frame
    edited = native.edited
    if edited is None or kept > edited.count or edited.sp(edited.count - kept) != native.sp(index):
        return 0
    return kept


def _merge_runs(
    runs: list[FrameRun], native: FrameList, truncation: Outcome | None, kept: i64 = 0
) -> FrameList:
    """Replaces each evaluator frame by its run. `truncation` is set if frames are missing."""
    count, merged = native.count, native.new_builder()
    copied: i64 = 0
    for run in runs:
        index = _evaluator_of(run, native, copied)
        is_found = index < count - 1
        if not is_found and native.outcome is _COMPLETE:
            # The list and the stack are from different moments.
            truncation = Outcome.RUNTIME_UNREADABLE
            break
        # If the native stack trace ends early, the Python callers are still known.
        end = index if is_found else count
        merged.copy_from(native, copied, end)
        sp = native.sp(min(index, count - 1))
        for site in run.sites:
            merged.add_runtime_site(site, sp)
        if run.reused:
            result = merged.frame_list(_COMPLETE, kept)
            result.add_steps(result.count - kept, _count_reused(runs))
            return result
        copied = end + 1 if is_found and run.sites else end
    # After missing frames, the native callers would appear to call the wrong Python frame.
    if truncation is None or merged.count == 0:
        merged.copy_from(native, copied, count)
    outcome = truncation if truncation and native.outcome is _COMPLETE else native.outcome
    return merged.frame_list(outcome)


def _count_reused(runs: list[FrameRun]) -> i64:
    count: i64 = 0
    for run in runs:
        count += run.reused
    return count


def _pair_with_evaluators(
    frames: list[Site], evaluators: list[int], native: FrameList, is_complete: bool
) -> list[FrameRun]:
    """Up to 3.10, each Python frame has its own evaluator call, so they are paired in order."""
    surplus = len(evaluators) - len(frames)
    if is_complete and native.outcome is _COMPLETE:
        if surplus == 1:  # the innermost has yet to link its frame, or has unlinked it
            evaluators = evaluators[1:]
        elif surplus < 0 and evaluators:  # C code has linked frames of its own
            evaluators = evaluators[:1] * -surplus + evaluators
    runs: list[FrameRun] = []
    for index, site in enumerate(frames):
        anchor = native.sp(evaluators[index]) if index < len(evaluators) else i64(0)
        if not runs or runs[-1].anchor != anchor:
            runs.append(FrameRun())
            runs[-1].anchor = anchor
        runs[-1].sites.append(site)
    return runs
