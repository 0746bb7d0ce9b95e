"""Selects the command, and turns its errors into messages."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ebpfprof.cli import commands
from ebpfprof.cli.terminal import log, set_quiet
from ebpfprof.errors import DEBUG_HINT, ProfilerError, is_debugging

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status.

    Without `arguments` it runs `sys.argv`, and the process must exit next. Signals then stay
    blocked, so that a late one cannot change the exit status.
    """
    if arguments is not None:
        with _process_state_restored():
            status = _run_and_log_errors(list(arguments))
        return status if status >= 0 else 128 - status
    status = _run_and_log_errors(sys.argv[1:])
    gc.freeze()  # skips the collection at exit
    return status if status >= 0 else _die_of(-status)


def main_after_launcher() -> int:
    """The entry point of `ebpfprof-python`. It takes the launcher's name, for `killall`."""
    with suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(b"ebpfprof")
    status: list[int] = []
    atexit.register(_exit_at_once, status)  # the first handler runs last
    status.append(main())
    return status[0]


def _exit_at_once(status: list[int]) -> None:
    """Skips the freeing of every module and object, which takes a twentieth of a short run."""
    if status:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status[0])


def _run(arguments: list[str]) -> int:
    match arguments:
        case ["help", *topic]:
            return _run([*topic[:1], "--help"])
        case [name, *rest] if name in commands.COMMANDS:
            return int(commands.load(name).main(rest))
    return _run(["record", *arguments])


def _run_and_log_errors(arguments: list[str]) -> int:
    """A negative result is the signal that killed a launched command."""
    # The pipeline makes many small, long-lived objects, and hardly any cycles.
    gc.set_threshold(1_000_000)
    try:
        return _run(arguments)
    except ProfilerError as error:
        log(f"ebpfprof: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        cause = _known_cause(error)
        if not cause and is_debugging():
            raise
        log(f"ebpfprof: {cause or f'internal error: {error!r}; {DEBUG_HINT}'}")
        return ProfilerError.exit_status


def _known_cause(error: Exception) -> str | None:
    """Explains the errors that limits and sandboxes can raise anywhere."""
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError):
        return "out of memory: raise ulimit -v or the cgroup's limit, or ask for less"
    if number in (errno.EMFILE, errno.ENFILE):
        return "too many open files: raise ulimit -n, or the sysctl fs.file-max"
    if number in (errno.ENOSYS, errno.EPERM):  # some calls are used before the preflight check
        from ebpfprof.capture import preflight  # noqa: PLC0415 - not for --help

        try:
            preflight.check_system_calls()
        except ProfilerError as refusal:
            return str(refusal)
    return None


@contextmanager
def _process_state_restored() -> Iterator[None]:
    import signal  # noqa: PLC0415 - not for --help

    mask, thresholds = signal.pthread_sigmask(signal.SIG_BLOCK, ()), gc.get_threshold()
    try:
        yield
    finally:
        set_quiet(False)
        gc.set_threshold(*thresholds)
        blocked_by_command = signal.pthread_sigmask(signal.SIG_BLOCK, ()) - mask
        while signal.sigtimedwait(blocked_by_command, 0):  # these were meant for the command
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _die_of(number: int) -> int:
    """Dies as the launched command did. A shell ends a loop only if SIGINT killed its child."""
    import signal  # noqa: PLC0415 - not for --help

    with suppress(OSError):  # the action of SIGKILL cannot be set
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    return 128 + number  # the first process of a PID namespace survives
