"""Assembles top, and runs it on the screen or as plain tables."""

import gc
import locale
import math
import os
import select
import shlex
import stat
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from ebpfprof.capture.targets import Target
from ebpfprof.capture.targets.command import command_user
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.modes.registry import MODES
from ebpfprof.session.core_dumps import forbid_core_dumps
from ebpfprof.session.request import RecordingRequest
from ebpfprof.session.signals import StopSignals
from ebpfprof.session.targets import running_target
from ebpfprof.top.command import PtyCommand
from ebpfprof.top.history import History, Scope
from ebpfprof.top.layout import Charset, plain_table
from ebpfprof.top.options import TopOptions
from ebpfprof.top.sampler import IntervalSampler
from ebpfprof.top.state import TopState

_STDIN, _STDOUT, _STDERR = range(3)
_GC_THRESHOLD = 50_000  # few cycles are made, but over days they would add up
_FIRST_SCREEN_S = 0.3


class Top(ExitStack):
    """Create it, then call `run` and `finish`. `log` writes a line to standard error."""

    def __init__(self, options: TopOptions, log: Callable[[str], None]) -> None:
        super().__init__()
        gc.set_threshold(_GC_THRESHOLD)
        self._options, self._log = options, log
        self._signals = StopSignals()
        request = options.request
        display = _STDERR if request.command and not os.isatty(_STDOUT) else _STDOUT
        keyboard = None if options.is_plain else _open_keyboard(display, log)
        self._has_screen = keyboard is not None
        self.state = _initial_state(options, self._has_screen)
        with ExitStack() as cleanup:
            self._target = self._open_target(request, cleanup)
            forbid_core_dumps()
            # A launched command has its own copies by now, so these two can be our terminal.
            os.dup2(display, _STDOUT)
            if keyboard is not None:
                os.dup2(keyboard, _STDIN)
            warn = self.state.warnings.append if self._has_screen else log
            self._sampler = cleanup.enter_context(
                IntervalSampler(self._target, options, warn, self.state.live)
            )
            self._signals.raise_if_pending()
            if options.is_verbose:
                warn(f"Loader: {self._sampler.loader}.")
            self.push(cleanup.pop_all())

    def run(self) -> None:
        """Samples until the user quits, the duration is over, or nobody reads the tables."""
        if self._command:
            self._command.launch.relay.start()
        if self._has_screen:
            self._run_on_screen()
        else:
            self._run_plain()
        self._sampler.stop()

    def finish(self, show: Callable[[list[str]], None]) -> int:
        """Waits for a launched command, and `show`s its output. Returns the exit status."""
        if failure := self._sampler.failure:
            self._log(f"ebpfprof: sampling failed: {failure}")
        if self._command:
            status = self._command.finish(self.state.wants_to_quit, show, self._log)
        else:
            status = 0
            for line in self._target.deaths():
                self._log(line)
        return status or (ProfilerError.exit_status if failure else 0)

    def _open_target(self, request: RecordingRequest, cleanup: ExitStack) -> Target:
        self._command = None
        if not request.command:
            return cleanup.enter_context(closing(running_target(request.pids, request.cgroup)))
        user = command_user(request.user)
        self._command = PtyCommand(request.command, user, self._signals, self._has_screen)
        return cleanup.enter_context(self._command.launch).command

    def _run_on_screen(self) -> None:
        from ebpfprof.top.screen import run_screen  # noqa: PLC0415 - curses may be missing

        state, sampler = self.state, self._sampler
        state.command_output = self._command.latest_lines if self._command else None
        sampler.start(min(self._options.interval_s, _FIRST_SCREEN_S))
        has_deadline = self._options.request.duration < math.inf
        run_screen(state, sampler, self._signals, self._command, has_deadline)
        if has_deadline and sampler.stopped_by:  # the screen is gone, so leave a table behind
            state.paused, state.scope = None, Scope()
            self._print_table()

    def _run_plain(self) -> None:
        sampler, printed = self._sampler, 0
        sampler.start(self._options.interval_s)
        while not sampler.stopped_by:
            if sampler.wait([self._signals.fd]):  # the signal stays pending, for `_print_table`
                sampler.stop()
            if sampler.intervals > printed and not self._print_table():
                return
            printed = sampler.intervals

    def _print_table(self) -> bool:
        """Returns False if the reader has gone, or if it stalls and a stop signal arrives."""
        encoding = locale.getpreferredencoding()
        lines = plain_table(self.state, Charset(encoding), self._options.max_functions)
        data = memoryview("".join(f"{line}\n" for line in lines).encode(encoding))
        poller = select.poll()
        poller.register(_STDOUT, select.POLLOUT)
        poller.register(self._signals.fd, select.POLLIN)
        while data:
            if _STDOUT not in dict(poller.poll()):
                return False
            try:
                data = data[os.write(_STDOUT, data[: select.PIPE_BUF]) :]
            except BrokenPipeError:
                return False
            except OSError as error:
                raise ProfilerError(f"cannot write the table: {reason_of(error)}") from None
        return True


def _open_keyboard(display: int, log: Callable[[str], None]) -> int | None:
    """Returns None if top cannot take the screen. A pipe may lead to a pager, which needs it."""
    if not os.isatty(display) or _is_pipe(_STDOUT):
        return None
    try:
        from ebpfprof.top.screen import can_draw_on  # noqa: PLC0415
    except ImportError:
        log("Warning: this Python was built without curses, so top prints tables.")
        return None
    if os.environ.get("TERM") != "dumb" and can_draw_on(display):
        with suppress(OSError):
            return _STDIN if os.isatty(_STDIN) else os.open("/dev/tty", os.O_RDWR)
    return None


def _is_pipe(fd: int) -> bool:
    with suppress(OSError):
        return stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    return False


def _initial_state(options: TopOptions, has_screen: bool) -> TopState:
    capture = options.request.options
    state = TopState(
        History(options.recent_intervals(has_screen)),
        target=_describe_target(options.request),
        shows_waits=MODES[capture.mode].table == "waits",
        frequency=capture.frequency,
        scope=Scope(options.is_cumulative),
    )
    state.functions.order, state.functions.filter_words = options.order, options.filter_words
    return state


def _describe_target(request: RecordingRequest) -> str:
    if request.cgroup is not None:
        return f"cgroup {request.cgroup}"
    if request.pids:
        return f"pid {','.join(map(str, request.pids))}"
    return shlex.join(request.command) or "all processes"
