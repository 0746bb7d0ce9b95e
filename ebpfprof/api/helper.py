"""The process that records for the API. It takes the arguments of `ebpfprof record`."""

import gc
import gzip
import json
import os
import select
import socket
import sys
from contextlib import ExitStack, closing, suppress

from ebpfprof.api.link import GREETING, PAUSE, STOP
from ebpfprof.capture.launch import Command, original_environment
from ebpfprof.capture.targets import Target, have_exited
from ebpfprof.capture.users import command_user
from ebpfprof.cli.record.arguments import parse
from ebpfprof.cli.record.run import raw_troubles
from ebpfprof.cli.sampling import Request
from ebpfprof.cli.summary import losses
from ebpfprof.errors import ProfilerError
from ebpfprof.output import PrivateFile, check_private
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.profile import pprof
from ebpfprof.report.endings import Endings
from ebpfprof.session import statistics
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.recording import Session
from ebpfprof.session.targets import running_target

_MAX_ORDERS = 256


class _Caller:
    """Its forks have copies of the socket, so only a pidfd tells that it has died."""

    def __init__(self, pid: int, control_fd: int) -> None:
        self.control = socket.socket(fileno=control_fd)
        self.control.setblocking(True)
        self.session: Session | None = None
        self._pidfd = os.pidfd_open(pid)
        self._poller = select.epoll()
        self._poller.register(self._pidfd, select.EPOLLIN)
        self._poller.register(self.control, select.EPOLLIN)
        self.fd = self._poller.fileno()
        self._wants_stop = False

    def take(self) -> bool:
        """Once sampling has stopped, a request would give up the samples that still wait."""
        for fd, _ in self._poller.poll(0):
            orders = b""
            with suppress(ConnectionError):
                orders = b"" if fd == self._pidfd else self.control.recv(_MAX_ORDERS)
            if not orders:
                raise SystemExit  # nobody wants the profile
            for index in range(len(orders)):
                self._obey(orders[index : index + 1])
        return self._wants_stop and not (self.session and self.session.has_stopped)

    def tell(self, message: bytes) -> None:
        with suppress(OSError):
            self.control.send(message)

    def wait_for(self, command: Command) -> int:
        self._poller.register(command.pidfds[0], select.EPOLLIN)
        while all(fd != command.pidfds[0] for fd, _ in self._poller.poll()):
            self.take()
        return command.shell_status()

    def _obey(self, order: bytes) -> None:
        if order == STOP:
            self._wants_stop = True
        else:
            if self.session:
                self.session.set_paused(order == PAUSE)
            self.tell(order)


def main(caller: int, control_fd: int, outcome_fd: int) -> int:
    """Returns a launched command's exit status."""
    gc.set_threshold(1_000_000)  # as in cli/main.py
    for fd in (control_fd, outcome_fd):
        os.set_inheritable(fd, False)
    peer, profile = _Caller(caller, control_fd), b""
    target: Target | None = None
    with ExitStack() as cleanup:
        try:
            request = parse(sys.argv[2:])
            if request.raw is not None:
                check_private(request.raw)
            if request.command:
                target = Command(
                    request.command, original_environment(), command_user(request.user)
                )
            else:
                target = running_target(request.pids, request.cgroup)
            cleanup.enter_context(closing(target))
            forbid_core_dumps()
            outcome, profile = _record(target, request, peer)
        except ProfilerError as error:
            outcome, target = {"error": str(error)}, None
        except Exception as error:
            if os.environ.get("EBPFPROF_DEBUG"):
                raise
            message = f"internal error: {error!r}; EBPFPROF_DEBUG=1 gives details for a report"
            outcome, target = {"error": message}, None
        with open(outcome_fd, "wb") as file:
            file.writelines([json.dumps(outcome | {"size": len(profile)}).encode(), b"\n", profile])
        with suppress(OSError):
            peer.control.shutdown(socket.SHUT_WR)
        gc.freeze()
        return peer.wait_for(target) if isinstance(target, Command) else 0


def _record(target: Target, request: Request, peer: _Caller) -> tuple[dict[str, object], bytes]:
    notes: list[str] = []
    raw = None
    unwind = UnwindOptions(request.methods, request.debug_dirs, request.with_lines, notes.append)
    with ExitStack() as cleanup:
        session = peer.session = cleanup.enter_context(Session(target, request.options, unwind))
        session.start(request.starts_paused)
        if request.raw is not None:
            raw = cleanup.enter_context(closing(PrivateFile(request.raw)))
            session.save_to(raw.as_file())
        peer.tell(GREETING.pack(target.pid if isinstance(target, Command) else 0))
        metadata, result, raw_failure = session.run(request.duration, peer)
    assert result is not None
    notes += [*losses(metadata.counts), *result.diagnostics.lines, *metadata.diagnostics.lines]
    if isinstance(target, Command) and have_exited(target.pidfds):
        target.wait()
    notes += target.deaths()
    if raw:
        notes += raw_troubles(request, raw, raw_failure)
    figures = statistics.encode(
        metadata, Endings(result.profile, result.method_use), result.diagnostics
    )
    profile = gzip.decompress(b"".join(pprof.encode(result.profile)))
    return {"stats": json.loads(figures), "notes": notes}, profile
