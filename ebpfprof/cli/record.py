"""`ebpfprof record`: profile a target and write the files."""

import os
import select
import shlex
from contextlib import ExitStack, closing

from ebpfprof.capture.cgroups.target import Cgroup
from ebpfprof.capture.facts import Facts, Stop
from ebpfprof.capture.launch import Command
from ebpfprof.capture.targets import AllProcesses, RunningProcesses, Target
from ebpfprof.cli import results, stats
from ebpfprof.cli.record_arguments import Request
from ebpfprof.cli.signals import StopSignals
from ebpfprof.cli.terminal import BottomLine, LiveLine, say
from ebpfprof.errors import ProfilerError
from ebpfprof.output import check_private, private_file
from ebpfprof.pipeline import UnwindOptions
from ebpfprof.session import Recording, Session


def run(request: Request) -> int:
    results.check(request.outputs)
    if request.raw is not None:
        check_private(request.raw)
    signals = StopSignals()

    if not request.command:
        with closing(_running_target(request)) as target:
            recording = _record(target, request, signals)
        return _report(recording, request)

    with closing(Command(request.command, _original_environment())) as command:
        recording = _record(command, request, signals)
        signals.pass_on(command.pid)
        our_status = _report(recording, request)
        if recording.facts.stopped_by in (Stop.DURATION, Stop.CUT):
            say(f"Waiting for {request.command[0]}, which runs on unprofiled.")
        return _wait_for(command, signals) or our_status


def _running_target(request: Request) -> Target:
    if request.cgroup is not None:
        return Cgroup(request.cgroup)
    return RunningProcesses(request.pids) if request.pids else AllProcesses()


def _original_environment() -> dict[bytes, bytes]:
    """Python adds LC_CTYPE to its own in the C locale; the command must not see that."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in entries if name and equals}


def _record(target: Target, request: Request, signals: StopSignals) -> Recording:
    line = BottomLine() if request.command else LiveLine()
    unwind = (
        UnwindOptions(request.methods, request.debug_dirs, request.with_lines, say)
        if request.outputs.profiles
        else None
    )
    with ExitStack() as cleanup:
        session = cleanup.enter_context(Session(target, request.options, unwind))
        signals.refuse_if_pending()
        if request.is_verbose:
            unwinder = "compiled" if stats.is_compiled() else "not compiled"
            say(f"Loader: {session.options.loader}. Unwinder: {unwinder}.")
        session.start()
        if request.raw is not None:
            session.save_to(cleanup.enter_context(private_file(request.raw)))
        cleanup.callback(line.clear)
        return session.run(request.duration, signals, lambda facts: line.show(_progress(facts)))


def _progress(facts: Facts) -> str:
    seconds, lost = facts.duration_ns / 1e9, facts.counts.lost
    samples = facts.counts.taken - lost
    return f"Recording: {seconds:.0f} s, {samples:,} samples, {lost:,} lost. Ctrl-C stops."


def _report(recording: Recording, request: Request) -> int:
    status = results.deliver(recording.facts, recording.result, request.outputs)
    if recording.raw_failure:
        reason = str(recording.raw_failure.strerror).lower()
        say(f"ebpfprof: {request.raw} is cut short: {reason}; choose another path, or lower -F")
        return ProfilerError.exit_status
    if request.raw is not None:
        say(f"Wrote {request.raw}. Unwind it with: ebpfprof replay {shlex.quote(request.raw)}")
    return status


def _wait_for(command: Command, signals: StopSignals) -> int:
    poller = select.poll()
    for fd in (signals.fd, *command.pidfds):
        poller.register(fd, select.POLLIN)
    while all(fd == signals.fd for fd, _ in poller.poll()):
        signals.pass_on(command.pid)
    return command.wait()
