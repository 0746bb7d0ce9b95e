"""The helper process that records for the API. link.py starts it."""

import gc
import gzip
import json
import os
import select
import socket
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from ebpfprof.api.link import PAUSE, STARTED, STOP
from ebpfprof.capture.options import LOADERS, PERF_EVENTS
from ebpfprof.capture.targets import Target, have_exited
from ebpfprof.capture.targets.command import LaunchedCommand, command_user, original_environment
from ebpfprof.errors import DEBUG_HINT, ProfilerError, is_debugging
from ebpfprof.linux import signal_mask
from ebpfprof.modes.registry import RECORD_MODES
from ebpfprof.output import PrivateFile, check_private
from ebpfprof.profile import pprof
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.session import statistics, values
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.recording import RecordingSession
from ebpfprof.session.request import RecordingRequest, make_request
from ebpfprof.session.targets import running_target

_MAX_REQUESTS = 256


def _one_of(choices: Collection[str], text: str) -> str:
    if text not in choices:
        raise values.invalid(text, f"one of {', '.join(choices)}")
    return text


# The keywords of `record` that arrive as text, and are parsed as on the command line.
_PARSERS: dict[str, Callable[[Any], object]] = {
    "pid": values.pids,
    "cgroup": values.cgroup,
    "duration": values.duration,
    "mode": partial(_one_of, RECORD_MODES),
    "frequency": values.frequency,
    "event": partial(_one_of, PERF_EVENTS),
    "sample_bytes": values.sample_bytes,
    "stack_limit": values.stack_limit,
    "ring_size": values.ring_size,
    "loader": partial(_one_of, ("auto", *LOADERS)),
    "debug_dirs": lambda folders: list(map(values.folder, folders)),
}


class _Caller:
    """The process that called `record`. Its forks share the socket, so a pidfd detects its exit."""

    def __init__(self, pid: int, control_fd: int) -> None:
        self.control = socket.socket(fileno=control_fd)
        self.control.setblocking(True)
        self.session: RecordingSession | None = None
        self._pidfd = os.pidfd_open(pid)
        self._poller = select.epoll()
        self._poller.register(self._pidfd, select.EPOLLIN)
        self._poller.register(self.control, select.EPOLLIN)
        self.fd = self._poller.fileno()
        self._wants_stop = False

    def take(self) -> bool:
        """Handles requests. Never asks to stop twice, which would drop the queued samples."""
        for fd, _ in self._poller.poll(0):
            requests = b""
            with suppress(ConnectionError):
                requests = b"" if fd == self._pidfd else self.control.recv(_MAX_REQUESTS)
            if not requests:
                raise SystemExit  # the caller has gone
            for index in range(len(requests)):
                self._handle(requests[index : index + 1])
        return self._wants_stop and not (self.session and self.session.has_stopped)

    def send(self, message: bytes) -> None:
        with suppress(OSError):
            self.control.send(message)

    def wait_for(self, command: LaunchedCommand) -> int:
        self._poller.register(command.pidfds[0], select.EPOLLIN)
        while all(fd != command.pidfds[0] for fd, _ in self._poller.poll()):
            self.take()
        return command.shell_status()

    def _handle(self, request: bytes) -> None:
        if request == STOP:
            self._wants_stop = True
        else:
            if self.session:
                self.session.set_paused(request == PAUSE)
            self.send(request)


def main(
    keywords: dict[str, Any],
    command: list[str],
    caller: int,
    control_fd: int,
    result_fd: int,
    newly_blocked: set[int],
) -> int:
    """Returns a launched command's exit status."""
    signal_mask.blocked_by_us.update(newly_blocked)  # a launched command must not inherit them
    gc.set_threshold(1_000_000)  # the pipeline makes many long-lived objects, and few cycles
    for fd in (control_fd, result_fd):
        os.set_inheritable(fd, False)
    peer, profile = _Caller(caller, control_fd), b""
    target: Target | None = None
    with ExitStack() as cleanup:
        try:
            request = parse_request(keywords, command)
            if request.raw is not None:
                check_private(request.raw)
            if command:
                user = command_user(request.user)
                target = LaunchedCommand(command, original_environment(), user)
            else:
                target = running_target(request.pids, request.cgroup)
            cleanup.enter_context(closing(target))
            forbid_core_dumps()
            result, profile = _record(target, request, peer)
        except ProfilerError as error:
            result, target = {"error": str(error)}, None
        except Exception as error:
            if is_debugging():
                raise
            result, target = {"error": f"internal error: {error!r}; {DEBUG_HINT}"}, None
        with open(result_fd, "wb") as file:
            file.writelines([json.dumps(result | {"size": len(profile)}).encode(), b"\n", profile])
        with suppress(OSError):
            peer.control.shutdown(socket.SHUT_WR)
        gc.freeze()  # skips the collection at exit
        return peer.wait_for(target) if isinstance(target, LaunchedCommand) else 0


def parse_request(keywords: dict[str, Any], command: list[str]) -> RecordingRequest:
    parsed = dict(keywords)
    for name in filter(_PARSERS.__contains__, keywords):
        try:
            parsed[name] = _PARSERS[name](keywords[name])
        except ArgumentTypeError as error:
            raise ProfilerError(f"{name}: {error}") from None
    return make_request(command, parsed | {"debug_dir": parsed["debug_dirs"]})


def _record(
    target: Target, request: RecordingRequest, peer: _Caller
) -> tuple[dict[str, object], bytes]:
    notes: list[str] = []
    raw = None
    unwind, saves_raw = request.unwind_options(notes.append), request.raw is not None
    with ExitStack() as cleanup:
        session = peer.session = cleanup.enter_context(
            RecordingSession(target, request.options, unwind, saves_raw=saves_raw)
        )
        session.start(request.starts_paused)
        if request.raw is not None:
            raw = cleanup.enter_context(closing(PrivateFile(request.raw)))
            session.save_to(raw.as_file())
        peer.send(STARTED.pack(target.pid if isinstance(target, LaunchedCommand) else 0))
        metadata, result, raw_failure = session.run(request.duration, peer)
    assert result is not None
    notes += statistics.loss_warnings(metadata.counts)
    notes += [*result.diagnostics.lines, *metadata.diagnostics.lines]
    if isinstance(target, LaunchedCommand) and have_exited(target.pidfds):
        target.wait()
    notes += target.deaths()
    if raw:
        notes += statistics.raw_file_errors(raw, raw_failure)
    unwinding = UnwindOutcomes(result.profile, result.method_stats)
    stats = json.loads(statistics.stats_json(metadata, unwinding, result.diagnostics))
    profile = gzip.decompress(b"".join(pprof.encode(result.profile)))
    return {"stats": stats, "notes": notes}, profile
