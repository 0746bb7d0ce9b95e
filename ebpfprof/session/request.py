"""What a recording is asked to do. The command line and the API validate it here."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.errors import UsageError
from ebpfprof.modes.registry import MODES
from ebpfprof.unwind.outcome import METHODS

if TYPE_CHECKING:
    from ebpfprof.pipeline.options import UnwindOptions

_DEFAULTS = CaptureOptions()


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


def make_request(
    command: list[str],
    *,
    pid: Sequence[int] = (),
    cgroup: str | None = None,
    all_processes: bool = False,
    user: str | None = None,
    no_children: bool = False,
    duration: float = math.inf,
    paused: bool = False,
    mode: str = _DEFAULTS.mode,
    event: str = _DEFAULTS.perf_event.name,
    frequency: int = _DEFAULTS.frequency,
    sample_bytes: int | None = None,
    stack_limit: int = _DEFAULTS.stack_limit,
    ring_size: int = _DEFAULTS.ring_size,
    loader: str = _DEFAULTS.loader,
    jit_maps: str = _DEFAULTS.jit_maps,
    ask_dotnet: bool = False,
    raw: str | None = None,
    unwind: frozenset[str] = frozenset(METHODS),
    debug_dir: Sequence[str] = (),
    no_inline: bool = False,
    **_other_options: object,
) -> RecordingRequest:
    """Takes parsed options by their argparse names, and rejects invalid combinations."""
    targets = {"--pid": pid, "--cgroup": cgroup, "--all": all_processes, "a command": command}
    match [name for name, value in targets.items() if value]:
        case []:
            raise UsageError(
                "nothing to record: give --pid N, --cgroup PATH, --all or -- COMMAND; see --help"
            )
        case ["--cgroup" | "--all" as name, "a command"]:
            raise UsageError(f"give either {name} or a command, not both; -d limits the time")
        case names:
            check_single_target(names, no_children)
    if user is not None and not command:
        raise UsageError("--user is for a command, and selects no processes: leave it out")
    _check_mode_options(
        mode, {"--event": not PERF_EVENTS[event].is_clock, "--sample-bytes": bool(sample_bytes)}
    )
    options = CaptureOptions(
        perf_event=PERF_EVENTS[event],
        frequency=frequency,
        stack_limit=stack_limit,
        follow_children=not no_children,
        loader=loader,
        mode=mode,
        sample_bytes=sample_bytes or _DEFAULTS.sample_bytes,
        jit_maps=jit_maps,
        ask_dotnet=ask_dotnet,
        ring_size=ring_size,
    )
    return RecordingRequest(
        pids=list(pid),
        cgroup=cgroup,
        command=command,
        user=user,
        options=options,
        duration=duration,
        starts_paused=paused,
        raw=raw,
        methods=unwind,
        debug_dirs=list(debug_dir),
        with_lines=not no_inline,
    )


def _check_mode_options(mode: str, given: dict[str, bool]) -> None:
    for option, is_given in given.items():
        if is_given and option not in MODES[mode].own_options:
            modes = " or ".join(name for name, spec in MODES.items() if option in spec.own_options)
            raise UsageError(
                f"{option} has no meaning with --mode {mode}: leave it out, or use --mode {modes}"
            )


def check_single_target(targets: list[str], no_children: bool) -> None:
    """`targets` are the names of the target options that were given."""
    match targets:
        case [first, second, *_]:
            raise UsageError(f"give either {first} or {second}, not both")
        case ["--cgroup" | "--all" as name] if no_children:
            raise UsageError(f"--no-children has no meaning with {name}: leave it out")
