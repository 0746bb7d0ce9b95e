"""A runtime's access to its process, to BPF and to the user."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final

from ebpfprof.events import CLOCK_PID, CaptureControl, JitFiles, ProcessMemory, Thread
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.profile import model
from ebpfprof.unwind.outcome import MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

_MAX_READ_BYTES: Final = 16 << 20
_MAX_WARNINGS: Final = 20
_MAX_PROCESS_WARNINGS: Final = 64
_MAPPINGS: Final = {path: model.Mapping(path, 0, 0, 0, "") for path in model.MANAGED_PATHS}


def is_readable(address: int, size: int) -> bool:
    """Whether a read is worth trying."""
    return 0 < size <= _MAX_READ_BYTES and 0 < address < 1 << 60


class RuntimeContext:
    """Shared by all runtimes. In a replay, memory and files come from the raw capture."""

    def __init__(
        self,
        memory: ProcessMemory | None,
        control: CaptureControl | None,
        with_lines: bool,
        jit_files: JitFiles | None = None,
    ) -> None:
        self.control = control
        self.with_lines = with_lines
        self.jit_files = jit_files
        self._memory = memory
        self._warnings: dict[str, None] = {}  # an ordered set
        self._process_warnings: set[tuple[str, str]] = set()  # process name and text
        self._has_read = False
        self._has_changed = False

    def read(self, pid: int, address: int, size: int) -> bytes:
        """All the bytes or none. They are read now, which is later than the current sample."""
        if self._memory is None or not is_readable(address, size):
            return b""
        self.report_read()
        return self._memory.read(pid, address, size)

    def read_word(self, pid: int, address: int) -> int:
        """64 bits, or 0 if they cannot be read."""
        return int.from_bytes(self.read(pid, address, 8), "little")

    def reread(self, pid: int, spans: bytes) -> bytes:
        """Reads `events.SPAN`s at once. Unlike `read`, this does not shorten the poll interval."""
        return self._memory.gather(pid, spans) if self._memory else b""

    def clock(self) -> int:
        """The time of a read made now, on the samples' clock. 0 if it is unknown."""
        return int.from_bytes(self._memory.read(CLOCK_PID, 0, 8), "little") if self._memory else 0

    def report_read(self) -> None:
        """A runtime has read new data that will be lost when its process exits."""
        self._has_read = True

    def report_change(self) -> None:
        """A runtime has been detected, or has freed data that names frames."""
        self._has_changed = True

    def take_activity(self) -> tuple[bool, bool]:
        """Whether a change, and whether a read, has been reported since the last call."""
        activity = self._has_changed, self._has_read
        self._has_changed = self._has_read = False
        return activity

    def warn(self, line: str) -> None:
        if len(self._warnings) - len(self._process_warnings) < _MAX_WARNINGS:
            self._warnings[line] = None

    def warn_about(self, thread: Thread, text: str) -> None:
        """Warns with "NAME (pid PID) TEXT", once for all processes of that name."""
        key, known = (thread.process_name, text), self._process_warnings
        if key not in known and len(known) < _MAX_PROCESS_WARNINGS:
            known.add(key)
            self._warnings[f"{thread.process_name} (pid {thread.pid}) {text}"] = None

    def warnings(self) -> list[str]:
        """All so far, without repeats."""
        return list(self._warnings)

    def missing_frames(self, outcome: Outcome, text: str) -> MissingFrames:
        """A reason for an incomplete stack trace, which calls `warn_about` when it is used."""
        return MissingFrames(outcome, lambda thread: self.warn_about(thread, text))

    def make_site(self, path: str, lines: list[model.Line], rule: Rule) -> Site:
        """A site that has its name already. `path` is in MANAGED_PATHS; `lines` start innermost."""
        if not self.with_lines:
            lines = [model.Line(line.function, 0) for line in lines]
        outer, inlined, site = lines[-1], tuple(lines[:-1]), Site(-1, None, 0, rule)
        site.location = model.Location(outer.function, _MAPPINGS[path], 0, outer.number, inlined)
        return site


Warn = Callable[[str], None]
# Makes the runtime of one process, given the mapping of the file in which it was detected.
Attach = Callable[[RuntimeContext, AddressSpace, CodeMapping], Runtime]
