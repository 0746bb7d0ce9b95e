"""Puts an agent together, and runs it."""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing

from ebpfprof.agent.config import SECRET_VARIABLES, unknown_variables
from ebpfprof.agent.loop import Agent
from ebpfprof.agent.settings import AgentSettings, FixedSettings
from ebpfprof.agent.sinks import Sinks
from ebpfprof.agent.status import AgentStatus
from ebpfprof.capture.targets import Target, TargetSelector
from ebpfprof.capture.targets.command import LaunchedCommand, command_user
from ebpfprof.cli.terminal import is_quiet, warn
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.session.continuous import ContinuousSession
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.launch import Launch
from ebpfprof.session.signals import AgentSignals
from ebpfprof.session.targets import running_target

_GC_THRESHOLD = 50_000  # few cycles are made, but over months they would add up

_log = logging.getLogger("ebpfprof")


class _Lines(logging.Handler):
    """One line for each record, whatever it quotes."""

    def emit(self, record: logging.LogRecord) -> None:
        warn(self.format(record))


class _Passenger(Target):
    """A command, for the session that is not to release it."""

    def __init__(self, command: LaunchedCommand) -> None:
        self.scope, self.pidfds = command.scope, command.pidfds
        self._command = command

    def select(self, selection: TargetSelector) -> None:
        self._command.select(selection)

    def close(self) -> None:
        """The command is another's."""


def run(
    settings: AgentSettings, signals: AgentSignals, read_settings: Callable[[], AgentSettings]
) -> int:
    _start_logging()
    gc.set_threshold(_GC_THRESHOLD)
    fixed = settings.fixed
    kinds = ["offcpu", "cpu"] if fixed.with_offcpu else ["cpu"]
    with ExitStack() as outer:
        # First, so that the child has none of our threads, locks and sockets.
        launch = outer.enter_context(_launch(fixed, signals)) if fixed.command else None
        command = launch.command if launch else None
        forbid_core_dumps()
        with ExitStack() as cleanup:
            outlets, status = cleanup.enter_context(closing(Sinks(settings))), AgentStatus(kinds)
            unwind = UnwindOptions(
                debug_dirs=fixed.debug_dirs, with_lines=fixed.with_lines, tell=_log.info
            )
            sessions = {}
            for kind in kinds:
                if command:
                    target: Target = command if kind == "cpu" else _Passenger(command)
                else:
                    target = cleanup.enter_context(
                        closing(running_target(fixed.pids, fixed.cgroup))
                    )
                options = fixed.options._replace(mode=kind, frequency=settings.frequency)
                sessions[kind] = cleanup.enter_context(ContinuousSession(target, options, unwind))
            agent = Agent(settings, sessions, outlets, status)
            _listen(settings, status, outlets)
            if launch:
                launch.relay.start()
            agent.run(signals, read_settings, target.pidfds)
            deaths = target.deaths()
        _log.info("Stopped.")
        status_of_command = launch.command.wait() if launch else 0
        for line in launch.command.deaths() if launch else deaths:
            _log.warning("%s", line.removeprefix("Warning: "))
        return status_of_command


def _start_logging() -> None:
    handler = _Lines()
    date = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "  # the journal has its own
    handler.setFormatter(
        logging.Formatter(f"{date}%(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
    )
    _log.addHandler(handler)
    level = logging.WARNING if is_quiet() else logging.INFO
    _log.setLevel(logging.DEBUG if os.environ.get("EBPFPROF_DEBUG") else level)
    for remark in unknown_variables(os.environ):
        _log.warning("%s", remark)


def _launch(fixed: FixedSettings, signals: AgentSignals) -> Launch:
    user = command_user(fixed.command_user)
    return Launch(fixed.command, user, signals, hidden_variables=SECRET_VARIABLES)


def _listen(settings: AgentSettings, status: AgentStatus, outlets: Sinks) -> None:
    if address := settings.fixed.listen:
        from ebpfprof.agent.listener import (
            Listener,  # noqa: PLC0415 - most agents serve nothing
            Metrics,  # noqa: PLC0415
        )

        Listener(address, status, Metrics(status, outlets))
