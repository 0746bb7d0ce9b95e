"""Assembles the agent and runs it."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from ebpfprof.agent.config import SECRET_VARIABLES
from ebpfprof.agent.loop import Agent
from ebpfprof.agent.settings import AgentSettings
from ebpfprof.agent.sinks import Sinks
from ebpfprof.agent.status import AgentStatus
from ebpfprof.capture.targets import Target, TargetSelector
from ebpfprof.capture.targets.command import LaunchedCommand, command_user
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.session.continuous import ContinuousSession
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.launch import Launch
from ebpfprof.session.signals import AgentSignals
from ebpfprof.session.targets import running_target

_GC_THRESHOLD = 50_000  # we make few reference cycles, but over months they add up

_log = logging.getLogger(__name__)


class _BorrowedCommand(Target):
    """A launched command as the target of a second session, which must not start or end it."""

    def __init__(self, command: LaunchedCommand) -> None:
        self.scope, self.pidfds = command.scope, command.pidfds
        self._command = command

    def select(self, selection: TargetSelector) -> None:
        self._command.select(selection)

    def close(self) -> None:
        """The first session's target closes the command."""


def run(
    settings: AgentSettings, signals: AgentSignals, read_settings: Callable[[], AgentSettings]
) -> int:
    gc.set_threshold(_GC_THRESHOLD)
    fixed = settings.fixed
    # The cpu session starts last, since it releases a launched command.
    kinds = ["offcpu", "cpu"] if fixed.with_offcpu else ["cpu"]
    with ExitStack() as outer:
        # Fork first, so that the child inherits none of our threads, locks and sockets.
        launch = None
        if fixed.command:
            user = command_user(fixed.command_user)
            launch = Launch(fixed.command, user, signals, hidden_variables=SECRET_VARIABLES)
            outer.enter_context(launch)
        forbid_core_dumps()
        with ExitStack() as cleanup:
            sinks, status = cleanup.enter_context(closing(Sinks(settings))), AgentStatus(kinds)
            unwind = UnwindOptions(
                debug_dirs=fixed.debug_dirs, with_lines=fixed.with_lines, log=_log.info
            )
            sessions = {}
            for kind in kinds:
                target: Target
                if launch:
                    target = launch.command if kind == "cpu" else _BorrowedCommand(launch.command)
                else:
                    target = running_target(fixed.pids, fixed.cgroup)
                    cleanup.callback(target.close)
                options = fixed.options._replace(mode=kind, frequency=settings.frequency)
                sessions[kind] = cleanup.enter_context(ContinuousSession(target, options, unwind))
            agent = Agent(settings, sessions, sinks, status)
            if fixed.listen:
                from ebpfprof.agent.listener import Listener  # noqa: PLC0415 - rarely needed

                Listener(fixed.listen, status, sinks)
            if launch:
                launch.relay.start()
            agent.run(signals, read_settings, target.pidfds)
            deaths = target.deaths()
        _log.info("Stopped.")
        exit_status = launch.command.wait() if launch else 0
        for line in launch.command.deaths() if launch else deaths:
            _log.warning("%s", line.removeprefix("Warning: "))
        return exit_status
