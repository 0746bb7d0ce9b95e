"""A launched command as every recording command runs it: its user, its signals and its end."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, closing

from ebpfprof.capture.launch import Command, original_environment
from ebpfprof.capture.users import CommandUser
from ebpfprof.cli.relay import Relay
from ebpfprof.cli.signals import StopSignals
from ebpfprof.cli.terminal import say


class Launch(ExitStack):
    def __init__(
        self,
        arguments: Sequence[str],
        user: CommandUser | None,
        signals: StopSignals,
        *,
        hidden_variables: Collection[str] = (),
        kept_signals: Iterable[int] = (),
    ) -> None:
        super().__init__()
        environment = original_environment()
        for name in hidden_variables:
            environment.pop(name.encode(), None)
        with ExitStack() as cleanup:
            self.command = cleanup.enter_context(closing(Command(arguments, environment, user)))
            self.relay = cleanup.enter_context(
                closing(Relay(self.command.pid, signals, kept_signals))
            )
            self.push(cleanup.pop_all())

    def wait(self) -> int:
        """Its exit status, or minus the signal that it died of, which `main` then dies of."""
        status = self.command.wait()
        say(*self.command.deaths())
        return status
