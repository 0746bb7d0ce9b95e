"""Puts top together, and runs it."""

import gc
import os
import shlex
import stat
from contextlib import ExitStack, closing, suppress
from functools import partial

from ebpfprof.capture.targets import Target
from ebpfprof.capture.users import command_user
from ebpfprof.cli import results, sampling
from ebpfprof.cli.summary import how_to_open
from ebpfprof.cli.terminal import log
from ebpfprof.cli.top import plain
from ebpfprof.cli.top.arguments import Request
from ebpfprof.cli.top.feed import Feed
from ebpfprof.cli.top.launched import Launched
from ebpfprof.cli.top.state import State
from ebpfprof.errors import ProfilerError
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.report.encoding import encoded
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.signals import StopSignals
from ebpfprof.session.targets import running_target
from ebpfprof.top.history import History, Scope

_STDIN, _STDOUT, _STDERR = range(3)
_GC_THRESHOLD = 50_000  # few cycles are made, but over days they would add up
_FIRST_PICTURE_S = 0.3


def run(request: Request) -> int:
    recording = request.recording
    results.check(recording.outputs)
    gc.set_threshold(_GC_THRESHOLD)
    stops = StopSignals()
    display = _STDERR if recording.command and not os.isatty(_STDOUT) else _STDOUT
    keyboard = None if request.is_plain else _keyboard_for(display)
    state = _first_state(request, has_screen=keyboard is not None)
    with ExitStack() as cleanup:
        launched = None
        if recording.command:
            user = command_user(recording.user)
            launched = Launched(recording.command, user, stops, has_screen=keyboard is not None)
            target: Target = cleanup.enter_context(launched.launch).command
        else:
            target = cleanup.enter_context(
                closing(running_target(recording.pids, recording.cgroup))
            )
        forbid_core_dumps()
        # A command has its own copies by now, so these two are free to mean our terminal.
        os.dup2(display, _STDOUT)
        if keyboard is not None:
            os.dup2(keyboard, _STDIN)
        tell = log if keyboard is None else state.notes.append
        unwind = UnwindOptions(recording.methods, recording.debug_dirs, recording.with_lines, tell)
        with Feed(target, request, unwind, state.live) as feed:
            stops.raise_if_pending()
            if launched:
                launched.launch.relay.start()
            if recording.is_verbose:
                tell(f"Loader: {feed.loader}.")
            try:
                if keyboard is None:
                    feed.start(request.interval_s)
                    plain.watch(state, feed, stops, request.lines)
                else:
                    _watch_on_screen(request, state, feed, stops, launched)
                feed.stop()
            finally:
                status = _write_outputs(recording.outputs.profiles, state)
        if feed.failure:
            log(f"ebpfprof: sampling failed: {feed.failure}")
            status = ProfilerError.exit_status
        if launched:
            return launched.finish(state.wants_to_quit) or status
        log(*target.deaths())
        return status


def _watch_on_screen(
    request: Request, state: State, feed: Feed, stops: StopSignals, launched: Launched | None
) -> None:
    from ebpfprof.cli.top import interactive  # noqa: PLC0415 - it imports curses

    state.output = launched.latest_lines if launched else None
    feed.start(min(request.interval_s, _FIRST_PICTURE_S))
    has_deadline = request.recording.duration < float("inf")
    interactive.watch(state, feed, stops, launched, has_deadline)
    if has_deadline and feed.stopped_by:  # or nothing would be left to see
        state.paused, state.scope = None, Scope()
        plain.print_table(state, stops, request.lines)


def _keyboard_for(display: int) -> int | None:
    """None unless the screen can be ours. What reads a command's output may be a pager."""
    if not os.isatty(display) or _is_pipe(_STDOUT):
        return None
    try:
        from ebpfprof.cli.top.screen import can_draw_on  # noqa: PLC0415
    except ImportError:
        log("Warning: this Python was built without curses, so top prints tables.")
        return None
    if os.environ.get("TERM") != "dumb" and can_draw_on(display):
        with suppress(OSError):
            return _STDIN if os.isatty(_STDIN) else os.open("/dev/tty", os.O_RDWR)
    return None


def _is_pipe(fd: int) -> bool:
    with suppress(OSError):
        return stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    return False


def _first_state(request: Request, has_screen: bool) -> State:
    recent = request.windows_on_screen() if has_screen else request.recent_windows or 1
    options = request.recording.options
    state = State(History(recent), _describe(request.recording), options.mode == "offcpu")
    state.hertz, state.scope = options.frequency, Scope(request.is_cumulative)
    state.functions.order, state.functions.words = request.order, request.words
    return state


def _describe(recording: sampling.Request) -> str:
    if recording.cgroup is not None:
        return f"cgroup {recording.cgroup}"
    if recording.pids:
        return f"pid {','.join(map(str, recording.pids))}"
    return shlex.join(recording.command) or "all processes"


def _write_outputs(paths: list[str], state: State) -> int:
    """Returns the exit status."""
    profile = state.live.profile(Scope()) if paths else None
    written = [p for p in paths if profile and results.save(p, partial(encoded, profile, p))]
    log(*map(how_to_open, dict.fromkeys(state.saved + written)))
    return 0 if written == paths else ProfilerError.exit_status
