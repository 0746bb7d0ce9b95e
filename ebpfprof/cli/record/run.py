"""Sees a recording through, for every command that makes one."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.capture.targets import AllProcesses, RunningProcesses, Target
from ebpfprof.capture.users import command_user
from ebpfprof.cli import results
from ebpfprof.cli.sampling import Request
from ebpfprof.cli.terminal import BottomLine, LiveLine, log
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.output import PrivateFile, StandardOutput, check_private, space_reserved_for
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.session import statistics
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.recording import Recording, Session
from ebpfprof.session.signals import RecordingSignals

if TYPE_CHECKING:
    from ebpfprof.uprobes.planning.calls import CallPlanner

_PAUSED = "Paused. Resume with: kill -USR2 {}"


def run(request: Request) -> int:
    return drive(request, lambda done: results.deliver(done.metadata, done.result, request.outputs))


def drive(
    request: Request,
    report: Callable[[Recording], int],
    mode: Mode | None = None,
    planner: "CallPlanner | None" = None,
) -> int:
    """Sees a recording through, from its checks to its command's end."""
    results.check(request.outputs)
    if request.raw is not None:
        check_private(request.raw)
    signals = RecordingSignals()

    if not request.command:
        with closing(running_target(request.pids, request.cgroup)) as target:
            recording, raw = _record(target, request, signals, mode, planner)
            deaths = target.deaths()
        status = max(report(recording), _report_raw(recording, request, raw))
        log(*deaths)
        return status

    from ebpfprof.session.launch import Launch  # noqa: PLC0415 - attaching needs none of it

    with Launch(request.command, command_user(request.user), signals) as launch:
        recording, raw = _record(
            launch.command, request, signals, mode, planner, launch.relay.start
        )
        our_status = max(report(recording), _report_raw(recording, request, raw))
        if recording.metadata.stopped_by in (StopReason.DURATION, StopReason.CUT):
            log(f"Waiting for {request.command[0]}, which runs on unprofiled.")
        status = launch.command.wait()
        log(*launch.command.deaths())
        return status or our_status


def _record(
    target: Target,
    request: Request,
    signals: RecordingSignals,
    mode: Mode | None,
    planner: "CallPlanner | None",
    on_start: Callable[[], None] = lambda: None,
) -> tuple[Recording, PrivateFile | None]:
    forbid_core_dumps()
    raw = None
    line = BottomLine() if request.command else LiveLine()
    unwind = (
        UnwindOptions(request.methods, request.debug_dirs, request.with_lines, log)
        if request.outputs.profiles or mode
        else None
    )
    with ExitStack() as cleanup:
        session = cleanup.enter_context(Session(target, request.options, unwind, mode, planner))
        signals.raise_if_pending()
        on_start()
        if request.is_verbose:
            unwinder = "compiled" if statistics.is_compiled() else "not compiled"
            log(f"Loader: {session.options.loader}. Unwinder: {unwinder}.")
        if request.starts_paused:  # before a command can say anything
            log(_PAUSED.format(os.getpid()))
        session.start(request.starts_paused)
        signals.set_paused = partial(_set_paused, session, line)
        if request.raw is not None:
            profiles, stats_path = request.outputs
            cleanup.enter_context(space_reserved_for(filter(None, (*profiles, stats_path))))
            raw = cleanup.enter_context(closing(PrivateFile(request.raw)))
            session.save_to(raw.as_file())
        cleanup.callback(line.clear)
        recording = session.run(
            request.duration,
            signals,
            lambda metadata: line.show(_progress(metadata, session.is_paused)),
        )
    return recording, raw


def _set_paused(session: Session, line: LiveLine | BottomLine, is_paused: bool) -> bool:
    if has_changed := session.set_paused(is_paused):
        if isinstance(line, LiveLine):
            line.clear()
        log(_PAUSED.format(os.getpid()) if is_paused else "Resumed.")
    return has_changed


def _progress(metadata: CaptureMetadata, is_paused: bool) -> str:
    seconds, lost = metadata.duration_ns / 1e9, metadata.counts.lost
    samples = metadata.counts.taken - lost
    state = "Paused" if is_paused else "Recording"
    return f"{state}: {seconds:.0f} s, {samples:,} samples, {lost:,} lost. Ctrl-C stops."


def _report_raw(recording: Recording, request: Request, raw: PrivateFile | None) -> int:
    """Returns the exit status."""
    if raw is None:
        return 0
    log(*(f"ebpfprof: {line}" for line in raw_troubles(request, raw, recording.raw_failure)))
    has_failed = raw.failure or recording.raw_failure
    if not has_failed and not isinstance(raw.path, StandardOutput):
        log(f"Wrote {raw.path}. Unwind it with: ebpfprof replay {shlex.quote(raw.path)}")
    return ProfilerError.exit_status if has_failed else 0


def raw_troubles(request: Request, raw: PrivateFile, failure: OSError | None) -> Iterator[str]:
    if raw.failure:
        place = f"Saved it as {raw.path} instead" if raw.path != request.raw else "It is lost"
        yield f"cannot write {request.raw}: {raw.failure}. {place}."
    if failure:
        yield f"{raw.path} is cut short: {reason_of(failure)}; choose another path, or lower -F"


from ebpfprof.session.targets import running_target as running_target  # FORWARD  # noqa  # fmt: skip  # isort: skip
