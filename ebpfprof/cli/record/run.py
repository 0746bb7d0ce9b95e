"""Sees a recording through, for every command that makes one."""

import os
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from ebpfprof.aggregate.book import Mode
from ebpfprof.capture.facts import Facts, Stop
from ebpfprof.capture.launch import Command, original_environment
from ebpfprof.capture.targets import AllProcesses, RunningProcesses, Target
from ebpfprof.cli import results, stats
from ebpfprof.cli.sampling import Request
from ebpfprof.cli.signals import RecordingSignals, StopSignals
from ebpfprof.cli.terminal import BottomLine, LiveLine, say
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.output import StandardOutput, check_private, private_file, room_kept_for
from ebpfprof.pipeline import UnwindOptions
from ebpfprof.session import Recording, Session
from ebpfprof.syscalls import readable

if TYPE_CHECKING:
    from ebpfprof.probing.calls import CallPlanner

_PAUSED = "Paused. Resume with: kill -USR2 {}"


def run(request: Request) -> int:
    return drive(request, lambda recording: _report(recording, request))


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
            recording = _record(target, request, signals, mode, planner)
        return report(recording)

    with closing(Command(request.command, original_environment())) as command:
        recording = _record(command, request, signals, mode, planner)
        signals.pass_on(command.pid)
        our_status = report(recording)
        if recording.facts.stopped_by in (Stop.DURATION, Stop.CUT):
            say(f"Waiting for {request.command[0]}, which runs on unprofiled.")
        return wait_for(command, signals) or our_status


def running_target(pids: list[int], cgroup: str | None) -> Target:
    if cgroup is not None:
        from ebpfprof.capture.cgroups.target import Cgroup  # noqa: PLC0415 - few runs need it

        return Cgroup(cgroup)
    return RunningProcesses(pids) if pids else AllProcesses()


def _record(
    target: Target,
    request: Request,
    signals: RecordingSignals,
    mode: Mode | None,
    planner: "CallPlanner | None",
) -> Recording:
    line = BottomLine() if request.command else LiveLine()
    unwind = (
        UnwindOptions(request.methods, request.debug_dirs, request.with_lines, say)
        if request.outputs.profiles or mode
        else None
    )
    with ExitStack() as cleanup:
        session = cleanup.enter_context(Session(target, request.options, unwind, mode, planner))
        signals.refuse_if_pending()
        if request.is_verbose:
            unwinder = "compiled" if stats.is_compiled() else "not compiled"
            say(f"Loader: {session.options.loader}. Unwinder: {unwinder}.")
        if request.starts_paused:  # before a command can say anything
            say(_PAUSED.format(os.getpid()))
        session.start(request.starts_paused)
        signals.set_paused = partial(_set_paused, session, line)
        if request.raw is not None:
            profiles, stats_path = request.outputs
            cleanup.enter_context(room_kept_for(filter(None, (*profiles, stats_path))))
            session.save_to(cleanup.enter_context(private_file(request.raw)))
        cleanup.callback(line.clear)
        return session.run(
            request.duration, signals, lambda facts: line.show(_progress(facts, session.is_paused))
        )


def _set_paused(session: Session, line: LiveLine | BottomLine, is_paused: bool) -> bool:
    if has_changed := session.set_paused(is_paused):
        if isinstance(line, LiveLine):
            line.clear()
        say(_PAUSED.format(os.getpid()) if is_paused else "Resumed.")
    return has_changed


def _progress(facts: Facts, is_paused: bool) -> str:
    seconds, lost = facts.duration_ns / 1e9, facts.counts.lost
    samples = facts.counts.taken - lost
    state = "Paused" if is_paused else "Recording"
    return f"{state}: {seconds:.0f} s, {samples:,} samples, {lost:,} lost. Ctrl-C stops."


def _report(recording: Recording, request: Request) -> int:
    status = results.deliver(recording.facts, recording.result, request.outputs)
    if recording.raw_failure:
        reason = reason_of(recording.raw_failure)
        say(f"ebpfprof: {request.raw} is cut short: {reason}; choose another path, or lower -F")
        return ProfilerError.exit_status
    if request.raw is not None and not isinstance(request.raw, StandardOutput):
        say(f"Wrote {request.raw}. Unwind it with: ebpfprof replay {shlex.quote(request.raw)}")
    return status


def wait_for(command: Command, signals: StopSignals) -> int:
    while readable([signals.fd, *command.pidfds], None) == {signals.fd}:
        signals.pass_on(command.pid)
    return command.wait()
