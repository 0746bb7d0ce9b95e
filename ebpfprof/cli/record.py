"""`ebpfprof record`: profile a target and write the files."""

import os
import select
from collections.abc import Iterable
from contextlib import closing

from ebpfprof.capture.launch import Command
from ebpfprof.capture.live import Counts
from ebpfprof.capture.targets import RunningProcesses, Target
from ebpfprof.cli import stats
from ebpfprof.cli.record_arguments import Request
from ebpfprof.cli.signals import StopSignals
from ebpfprof.cli.summary import how_to_open, summary
from ebpfprof.cli.terminal import BottomLine, LiveLine, say
from ebpfprof.errors import ProfilerError
from ebpfprof.output import check_writable, write_whole
from ebpfprof.profile.formats import encoder_for
from ebpfprof.report.endings import Endings
from ebpfprof.session import Recording, Session, Stop


def run(request: Request) -> int:
    for path in request.outputs:
        encoder_for(path)
        check_writable(path)
    if request.stats_path is not None:
        check_writable(request.stats_path)
    signals = StopSignals()

    if not request.command:
        with closing(RunningProcesses(request.pids)) as processes:
            recording = _record(processes, request, signals)
        return _report(recording, request)

    with closing(Command(request.command, _original_environment())) as command:
        recording = _record(command, request, signals)
        signals.pass_on(command.pid)
        our_status = _report(recording, request)
        if recording.stopped_by is Stop.DURATION:
            say(f"Waiting for {request.command[0]}, which runs on unprofiled.")
        return _wait_for(command, signals) or our_status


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

    def show(seconds: float, counts: Counts) -> None:
        samples = counts.taken - counts.lost
        line.show(
            f"Recording: {seconds:.0f} s, {samples:,} samples, {counts.lost:,} lost. Ctrl-C stops."
        )

    with Session(target, request.options, request.debug_dirs) as session:
        signals.refuse_if_pending()
        if request.is_verbose:
            unwinder = "compiled" if stats.is_compiled() else "not compiled"
            say(f"Loader: {session.loader}. Unwinder: {unwinder}.")
        try:
            return session.record(request.duration, signals.fd, show)
        finally:
            line.clear()


def _report(recording: Recording, request: Request) -> int:
    endings = Endings(recording.profile)
    say(*summary(recording, endings, request.options))
    failures = 0
    for path in request.outputs:
        if _write(path, encoder_for(path)(recording.profile)):
            say(how_to_open(path))
        else:
            failures += 1
    if request.stats_path is not None:
        failures += not _write(
            request.stats_path, [stats.encode(recording, endings, request.options)]
        )
    return ProfilerError.exit_status if failures else 0


def _write(path: str, chunks: Iterable[bytes]) -> bool:
    """One full disk must not cost the other outputs."""
    try:
        write_whole(path, chunks)
    except ProfilerError as error:
        say(f"ebpfprof: {error}")
        return False
    return True


def _wait_for(command: Command, signals: StopSignals) -> int:
    poller = select.poll()
    for fd in (signals.fd, *command.pidfds):
        poller.register(fd, select.POLLIN)
    while all(fd == signals.fd for fd, _ in poller.poll()):
        signals.pass_on(command.pid)
    return command.wait()
