"""What a recording is asked to do. The command line and the API validate it here."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.errors import UsageError
from ebpfprof.unwind.outcome import METHODS

if TYPE_CHECKING:
    from ebpfprof.pipeline.options import UnwindOptions


class RecordingRequest(NamedTuple):
    pids: list[int]
    cgroup: str | None
    command: list[str]  # if all three are empty, every process is recorded
    user: str | None  # who runs the command
    options: CaptureOptions
    duration: float  # in seconds
    starts_paused: bool
    raw: str | None  # where to save the capture
    methods: frozenset[str]
    debug_dirs: list[str]
    with_lines: bool

    def unwind_options(self, warn: Callable[[str], None]) -> "UnwindOptions":
        from ebpfprof.pipeline.options import UnwindOptions  # noqa: PLC0415 - not for --help

        return UnwindOptions(self.methods, self.debug_dirs, self.with_lines, warn)


def check_single_target(targets: list[str], no_children: bool) -> None:
    """`targets` are the names of the target options that were given."""
    match targets:
        case [first, second, *_]:
            raise UsageError(f"give either {first} or {second}, not both")
        case ["--cgroup" | "--all" as name] if no_children:
            raise UsageError(f"--no-children has no meaning with {name}: leave it out")
