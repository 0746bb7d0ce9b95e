"""All that a runtime may ask about the process that it runs in."""

# Compiled with mypyc.

from collections.abc import Callable, Sequence
from typing import Final

from ebpfprof.events import CLOCK_PID, CaptureControl, JitFiles, Mapped, ProcessMemory, Thread
from ebpfprof.process.space import Mapping
from ebpfprof.profile import model
from ebpfprof.unwind.gaps import MissingFrames
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

_MAX_READ_BYTES: Final = 16 << 20
_MAX_NOTES: Final = 20
_MAX_NOTED_PROGRAMS: Final = 64
_MAPPINGS: Final = {path: model.Mapping(path, 0, 0, 0, "") for path in model.MANAGED_PATHS}


class RuntimeContext:
    """The machine on which the processes run, or the raw capture that stands for it."""

    def __init__(
        self,
        memory: ProcessMemory | None,
        control: CaptureControl | None,
        with_lines: bool,
        jit_files: JitFiles | None = None,
    ) -> None:
        self.control = control
        self.with_lines = with_lines
        self.reads_lines = with_lines  # or else for a raw capture, whose replay may want them
        self.notes: dict[str, None] = {}  # a set that keeps its order
        # Set while there is much to learn that will be gone with the process.
        self.is_learning = False
        self.is_unsettled = False  # set when a runtime is met, or has freed what names frames
        self.jit_files = jit_files
        # What a process has mapped so far, also before its runtime was found.
        self.mappings_of: Callable[[int], list[Mapped]] = lambda pid: []
        self._memory = memory
        self._noted: set[tuple[str, str]] = set()  # by process name

    def read(self, pid: int, address: int, size: int) -> bytes:
        """All of it or nothing. It is read now, which is later than the sample at hand."""
        if self._memory is None or not (0 < size <= _MAX_READ_BYTES and 0 < address < 1 << 60):
            return b""
        self.is_learning = True
        return self._memory.read(pid, address, size)

    def reread(self, pid: int, spans: bytes) -> bytes:
        """To check what is known, which is no reason for the recording to hurry."""
        return self._memory.gather(pid, spans) if self._memory else b""

    def word(self, pid: int, address: int) -> int:
        """64 bits, or 0 if they cannot be read."""
        return int.from_bytes(self.read(pid, address, 8), "little")

    def clock(self) -> int:
        """When what is read now is read, by the samples' clock. 0 if that is not known."""
        return int.from_bytes(self._memory.read(CLOCK_PID, 0, 8), "little") if self._memory else 0

    def warn(self, line: str) -> None:
        """Tells the user, once."""
        if len(self.notes) - len(self._noted) < _MAX_NOTES:
            self.notes[line] = None

    def note_on(self, thread: Thread, predicate: str) -> None:
        """Tells the user of a process, once for all processes of its name."""
        key = (thread.process_name, predicate)
        if key not in self._noted and len(self._noted) < _MAX_NOTED_PROGRAMS:
            self._noted.add(key)
            self.notes[f"{thread.process_name} (pid {thread.pid}) {predicate}"] = None

    def gap(self, outcome: Outcome, predicate: str) -> MissingFrames:
        """One that brings a note on the process, with the cause and the remedy."""
        return MissingFrames(outcome, lambda thread: self.note_on(thread, predicate))

    def site(self, path: str, lines: Sequence[model.Line], rule: Rule) -> Site:
        """For code that no file names. `path` is one of MANAGED_PATHS; `lines` run outward."""
        if not self.with_lines:
            lines = [model.Line(line.function, 0) for line in lines]
        outer, inlined, site = lines[-1], tuple(lines[:-1]), Site(-1, None, 0, rule)
        site.location = model.Location(outer.function, _MAPPINGS[path], 0, outer.number, inlined)
        return site


# Starts a runtime for a pid, given the mapping of the file in which it was recognised.
Attach = Callable[[RuntimeContext, int, Mapping], Runtime | None]
