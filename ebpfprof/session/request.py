"""What a recording is asked to do. The command line and the API validate it here."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.errors import UsageError
from ebpfprof.modes.registry import MODES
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


def make_request(command: list[str], given: Mapping[str, Any]) -> RecordingRequest:
    """Rejects invalid combinations. `given` has any of the parsed options, by argparse name."""
    get = given.get
    targets = {"--pid": get("pid"), "--cgroup": get("cgroup"), "--all": get("all")}
    match [name for name, value in (*targets.items(), ("a command", command)) if value]:
        case []:
            raise UsageError(
                "nothing to record: give --pid N, --cgroup PATH, --all or -- COMMAND; see --help"
            )
        case ["--cgroup" | "--all" as name, "a command"]:
            raise UsageError(f"give either {name} or a command, not both; -d limits the time")
        case names:
            check_single_target(names, get("no_children", False))
    if get("user") is not None and not command:
        raise UsageError("--user is for a command, and selects no processes: leave it out")
    options = CaptureOptions(
        perf_event=PERF_EVENTS[get("event", "cpu-clock")],
        follow_children=not get("no_children"),
        **{name: given[name] for name in CaptureOptions._fields if get(name)},
    )
    if not options.perf_event.is_clock:
        _check_mode_has(options.mode, "--event")
    if get("sample_bytes"):
        _check_mode_has(options.mode, "--sample-bytes")
    return RecordingRequest(
        pids=get("pid", []),
        cgroup=get("cgroup"),
        command=command,
        user=get("user"),
        options=options,
        duration=get("duration", math.inf),
        starts_paused=get("paused", False),
        raw=get("raw"),
        methods=get("unwind", frozenset(METHODS)),
        debug_dirs=get("debug_dir", []),
        with_lines=not get("no_inline"),
    )


def _check_mode_has(mode: str, option: str) -> None:
    if option not in MODES[mode].own_options:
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
