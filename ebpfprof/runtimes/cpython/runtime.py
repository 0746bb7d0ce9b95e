"""Detects CPython, names its frames, and finds the call of the evaluator that runs each."""

# Compiled with mypyc.

from bisect import bisect_right
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.i386 import EBX, ECX, I386
from ebpfprof.events import SECTION_CPYTHON_FRAMES, SECTION_PYTHON_FRAMES, Sample
from ebpfprof.native import i64, read_i64_le
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.process.table import put_bounded
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.cpython.builds import (
    PythonBuild,
    UnknownBuildError,
    evaluator_functions,
    identify_build,
)
from ebpfprof.runtimes.cpython.code_objects import CodeObject, read_function, read_line_table
from ebpfprof.runtimes.cpython.remote import BlockedThreads, is_freed
from ebpfprof.runtimes.cpython.thread_names import thread_name
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import (
    ADDRESS,
    CODE,
    DETAILS,
    FRAME_BYTES,
    HEAD_BYTES,
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    LIST_UNREADABLE,
    LOW_60_BITS,
    ListedFrame,
    field,
    pack_list,
)
from ebpfprof.runtimes.listing.merge import FrameRun
from ebpfprof.runtimes.listing.reader import Code, FrameReader, Memory
from ebpfprof.runtimes.listing.runtime import InterpreterRuntime
from ebpfprof.runtimes.unsupported import attach_unsupported
from ebpfprof.unwind.frame import StackMemory
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

_REMEDY: Final = "Run it on a Python that ebpfprof knows, or use py-spy"
_HOLDING: Final = (("gil", "holding"),)
_WAITING: Final = (("gil", "waiting"),)
_GIL_BYTES: Final = 128  # up to the end of the condition and the mutex on which threads wait
_FUTEX_WAKE: Final = 1
_THREAD_ROOTS: Final = ("_bootstrap", "Thread._bootstrap")
_NAME_VALID_NS: Final = 200_000_000
_MAX_THREAD_NAMES: Final = 4096
_SAVED_HEAD_BYTES: Final = 16  # of SECTION_PYTHON_FRAMES: the cframe, and the first unlisted frame
_SAVED_FRAME_LIMIT: Final = 128  # the lowest at which such a list ends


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
    file = RuntimeFile(image, image.elf, PythonReader(build))

    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> Runtime:
        saved_salt = mapping.origin.time << 22 | space.pid
        return PythonRuntime(file.lister(context, space, mapping), build, saved_salt)

    return attach


class PythonReader(FrameReader):
    def __init__(self, build: PythonBuild) -> None:
        description = f"CPython 3.{build.layout.minor}: functions, files and lines."
        super().__init__("cpython", SECTION_CPYTHON_FRAMES, "[python]", description)
        self._build = build
        self._evaluator_start: int = build.evaluator.start
        self._evaluator_end: int = build.evaluator.stop
        self._blocked = BlockedThreads(build.layout.offsets, build.runtime)

    def layout(self) -> bytes:
        return self._build.layout.for_bpf(self._build.runtime % (1 << 60))

    def read_code(self, memory: Memory, frame: ListedFrame) -> Code | None:
        """What BPF has not copied is read from the process, if the code still exists."""
        layout, address = self._build.layout, frame.code
        function = read_function(layout, memory, address)
        table = read_line_table(layout, memory, address)
        if memory.has_missed and not memory.is_live():
            live = memory.live()
            later = function or read_function(layout, live, address)
            table = read_line_table(layout, live, address)
            if is_freed(layout.offsets, live, frame):
                table = b""
            else:
                function = later
        return CodeObject(layout, address, function, table) if function else None

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        return self._blocked.frames_of(memory, thread_pointer, sample.time)

    def is_evaluator(self, site: Site) -> bool:
        is_in_range = self._evaluator_start <= site.address < self._evaluator_end
        return is_in_range and _is_in_file(site, self._build.path)

    def is_part_of_evaluator(self, site: Site) -> bool:
        handlers = self._build.handlers
        if not (handlers and _is_in_file(site, self._build.path)):
            return False
        start, size = handlers[bisect_right(handlers, (site.address, LOW_60_BITS)) - 1]
        return start <= site.address < start + size

    def runs_code(self, site: Site) -> bool:
        return self._build.evaluating.covers(site)


class PythonRuntime(InterpreterRuntime):
    """`saved_salt` is that of the hashes in a raw capture's SECTION_PYTHON_FRAMES."""

    def __init__(self, lister: FrameLister, build: PythonBuild, saved_salt: int) -> None:
        super().__init__(lister, has_anchors=build.layout.minor >= 11)
        self._build = build
        self._minor: i64 = build.layout.minor
        self._saved_salt = saved_salt
        self._stack = StackMemory(lister.file.word_size)
        self._thread_names: dict[int, tuple[str, int]] = {}  # by tid, with when to read it again

    def forked(self, pid: int) -> Runtime:
        return PythonRuntime(self.lister.forked(pid), self._build, self._saved_salt)

    def frames_of(self, sample: Sample) -> bytes:
        return self.lister.frames_of(sample) or self._saved_list(sample)

    def labels_of(self, sample: Sample) -> tuple[tuple[str, str], ...]:
        listed, self.listed = self.listed, b""  # the next sample may have no user stack
        if len(listed) < HEAD_BYTES + FRAME_BYTES:
            return ()
        labels = _gil_labels(sample, field(listed, DETAILS + 8))
        name = self._thread_name(sample, listed) if sample.thread.tid != sample.thread.pid else ""
        return (*labels, ("thread", name)) if name else labels

    def prefetch(self, sample: Sample) -> bool:
        self.listed = self.frames_of(sample)
        self.lister.read_codes(sample, self.listed)
        self.labels_of(sample)
        return True

    def runs(self, sample: Sample, listed: bytes, reused_from: i64) -> list[FrameRun]:
        """From 3.12, an entry frame ends each run. Up to 3.10, each frame is a run."""
        if self._minor == 11:
            return self._runs_by_cframes(sample, listed, reused_from)
        runs = super().runs(sample, listed, reused_from)
        if self._minor >= 12:
            return runs
        return [_run_of(site) for run in runs for site in run.sites]

    def evaluators(self, frame_list: FrameList, wanted: int) -> list[int]:
        """The evaluator's cold part has no symbol, and is found by the size of its frame."""
        found = super().evaluators(frame_list, wanted)
        if not (0 < len(found) < wanted and frame_list.outcome is Outcome.COMPLETE):
            return found
        size = frame_list.sp(found[-1] + 1) - frame_list.sp(found[-1])
        same_size = [
            n
            for n in range(int(frame_list.count) - 1)
            if _is_in_file(frame_list.site(n), self._build.path)
            and (n in found or frame_list.sp(n + 1) - frame_list.sp(n) == size)
        ]
        return same_size if len(same_size) == wanted else found

    def _runs_by_cframes(self, sample: Sample, listed: bytes, reused_from: i64) -> list[FrameRun]:
        """A cframe lies in each evaluator's frame, and points to the start of its run."""
        runs: list[FrameRun] = []
        run, stack = FrameRun(), self._stack
        stack.start(sample)
        to_frame, to_previous = stack.word_size, 2 * stack.word_size
        run.anchor = field(listed, DETAILS)
        next_start = _word(stack, _word(stack, run.anchor + to_previous) + to_frame)
        for offset in range(i64(HEAD_BYTES), len(listed) - FRAME_BYTES + 1, FRAME_BYTES):
            if read_i64_le(listed, offset + ADDRESS) == next_start:
                runs.append(run)
                cframe, run = _word(stack, run.anchor + to_previous), FrameRun()
                run.anchor = cframe
                next_start = _word(stack, _word(stack, cframe + to_previous) + to_frame)
            if offset >= reused_from:
                run.reused += 1
            else:
                self.add_frame(run, sample, listed, offset)
        if run.size():
            runs.append(run)
        return runs

    def _thread_name(self, sample: Sample, listed: bytes) -> str:
        tid, now = sample.thread.tid, int(sample.time)
        name, due = self._thread_names.get(tid, ("", 0))
        if now < due:
            return name
        root: i64 = len(listed) // FRAME_BYTES * FRAME_BYTES - FRAME_BYTES
        if root > HEAD_BYTES and not field(listed, root + CODE):
            root -= FRAME_BYTES
        code = self.lister.code(sample, listed, root) if field(listed, root + CODE) else None
        if code is None or code.function.name not in _THREAD_ROOTS:
            return ""
        # Read through the thread, which fails once another can have taken its frame's place.
        memory = Memory(self.lister.context, tid, self.lister.bias, self.lister.file.word_size)
        name = thread_name(self._build.layout, memory, field(listed, root + ADDRESS)) or name
        put_bounded(self._thread_names, tid, (name, now + _NAME_VALID_NS), _MAX_THREAD_NAMES)
        return name

    def _saved_list(self, sample: Sample) -> bytes:
        saved = sample.section(SECTION_PYTHON_FRAMES)
        if len(saved) < _SAVED_HEAD_BYTES:
            return b""
        ending = LIST_COMPLETE
        if read_i64_le(saved, 8):
            is_long = len(saved) >= _SAVED_FRAME_LIMIT * FRAME_BYTES
            ending = LIST_TOO_DEEP if is_long else LIST_UNREADABLE
        head = pack_list([], ending, (field(saved, 0), 0), self._saved_salt)
        return head + saved[_SAVED_HEAD_BYTES:]


def _gil_labels(sample: Sample, gil: i64) -> tuple[tuple[str, str], ...]:
    """A thread waits for the GIL in a futex call, whose first argument lies within the GIL."""
    if gil & 1:
        return _HOLDING
    arch = BY_ELF_MACHINE.get(sample.machine) if gil and sample.kernel_stack else None
    if arch is None:
        return ()
    first, second = (EBX, ECX) if arch is I386 else arch.calling.arguments[:2]
    is_in_gil = 0 <= field(sample.registers, 8 * i64(first)) - gil < _GIL_BYTES
    is_waking = field(sample.registers, 8 * i64(second)) & 0x7F == _FUTEX_WAKE
    return _WAITING if is_in_gil and not is_waking else ()


def _run_of(site: Site) -> FrameRun:
    run = FrameRun()
    run.sites.append(site)
    return run


def _word(stack: StackMemory, address: i64) -> i64:
    return stack.word(address) & LOW_60_BITS if stack.has_word(address) else i64(0)


def _is_in_file(site: Site, path: str) -> bool:
    return site.image is not None and site.image.path == path
