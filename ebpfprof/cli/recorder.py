"""Runs one recording for `record` or `trace`, and shows its progress."""

import os
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.capture.targets import Target
from ebpfprof.capture.targets.command import command_user
from ebpfprof.cli import output_files
from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.terminal import BottomLine, LiveLine, can_show_progress, log
from ebpfprof.errors import ProfilerError
from ebpfprof.output import PrivateFile, StandardOutput, check_private, space_reserved_for
from ebpfprof.pipeline.mode import Mode
from ebpfprof.session import statistics
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.recording import RecordingResult, RecordingSession
from ebpfprof.session.request import RecordingRequest
from ebpfprof.session.signals import RecordingSignals
from ebpfprof.session.targets import running_target

_PAUSED = "Paused. Resume with: kill -USR2 {}"


class Recorder:
    def __init__(
        self,
        request: RecordingRequest,
        outputs: Outputs,
        is_verbose: bool,
        mode: Mode | None = None,
    ) -> None:
        """Fails if an output cannot be written. `mode` replaces the one that `request` names."""
        output_files.check(outputs)
        if request.raw is not None:
            check_private(request.raw)
        self._request, self._outputs, self._is_verbose = request, outputs, is_verbose
        self._mode = mode
        self._signals = RecordingSignals()
        self._line = BottomLine() if request.command else LiveLine()
        self._raw: PrivateFile | None = None

    def run(self, report: Callable[[RecordingResult], int]) -> int:
        """Records, calls `report`, and waits for a launched command. Returns the exit status."""
        request = self._request
        if not request.command:
            with closing(running_target(request.pids, request.cgroup)) as target:
                recording = self._record(target)
                deaths = target.deaths()
            status = max(report(recording), self._report_raw(recording))
            log(*deaths)
            return status

        from ebpfprof.session.launch import Launch  # noqa: PLC0415 - only a command needs it

        with Launch(request.command, command_user(request.user), self._signals) as launch:
            recording = self._record(launch.command, launch.relay.start)
            status = max(report(recording), self._report_raw(recording))
            if recording.metadata.stopped_by in (StopReason.DURATION, StopReason.CUT):
                log(f"Waiting for {request.command[0]}, which runs on unprofiled.")
            command_status = launch.command.wait()
            log(*launch.command.deaths())
            return command_status or status

    def _record(
        self, target: Target, before_start: Callable[[], None] = lambda: None
    ) -> RecordingResult:
        forbid_core_dumps()
        request, signals = self._request, self._signals
        unwind = request.unwind_options(log) if self._outputs.profiles or self._mode else None
        saves_raw = request.raw is not None
        with ExitStack() as cleanup:
            session = cleanup.enter_context(
                RecordingSession(target, request.options, unwind, self._mode, saves_raw=saves_raw)
            )
            signals.raise_if_pending()
            before_start()
            if self._is_verbose:
                unwinder = "compiled" if statistics.is_compiled() else "not compiled"
                log(f"Loader: {session.options.loader}. Unwinder: {unwinder}.")
            if request.starts_paused:  # before a launched command can print anything
                log(_PAUSED.format(os.getpid()))
            session.start(request.starts_paused)
            signals.set_paused = partial(self._set_paused, session)
            if request.raw is not None:
                cleanup.enter_context(space_reserved_for(self._outputs.paths()))
                self._raw = cleanup.enter_context(closing(PrivateFile(request.raw)))
                session.save_to(self._raw.as_file())
            cleanup.callback(self._line.clear)
            progress = partial(self._show_progress, session) if can_show_progress() else None
            return session.run(request.duration, signals, progress)

    def _set_paused(self, session: RecordingSession, is_paused: bool) -> bool:
        if has_changed := session.set_paused(is_paused):
            if isinstance(self._line, LiveLine):
                self._line.clear()
            log(_PAUSED.format(os.getpid()) if is_paused else "Resumed.")
        return has_changed

    def _show_progress(self, session: RecordingSession, metadata: CaptureMetadata) -> None:
        state = "Paused" if session.is_paused else "Recording"
        seconds, lost = metadata.duration_ns / 1e9, metadata.counts.lost
        samples = metadata.counts.taken - lost
        self._line.show(
            f"{state}: {seconds:.0f} s, {samples:,} samples, {lost:,} lost. Ctrl-C stops."
        )

    def _report_raw(self, recording: RecordingResult) -> int:
        """Returns the exit status."""
        if (raw := self._raw) is None:
            return 0
        if errors := list(statistics.raw_file_errors(raw, recording.raw_failure)):
            log(*(f"ebpfprof: {error}" for error in errors))
            return ProfilerError.exit_status
        if not isinstance(raw.path, StandardOutput):
            log(f"Wrote {raw.path}. Unwind it with: ebpfprof replay {shlex.quote(raw.path)}")
        return 0
