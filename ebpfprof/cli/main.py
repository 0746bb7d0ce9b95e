"""Picks the command, and turns its errors into messages."""

import errno
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from ebpfprof.cli import commands
from ebpfprof.cli.terminal import log, set_quiet
from ebpfprof.errors import ProfilerError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    # The pipeline makes many small objects that live long, and hardly any cycles.
    gc.set_threshold(1_000_000)
    try:
        status = _run(list(sys.argv[1:] if arguments is None else arguments))
        return status if status >= 0 else _die_of(-status)
    except ProfilerError as error:
        log(f"ebpfprof: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except MemoryError:
        log("ebpfprof: out of memory: raise ulimit -v or the cgroup's limit, or ask for less")
        return ProfilerError.exit_status
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            log("ebpfprof: too many open files: raise ulimit -n, or the sysctl fs.file-max")
            return ProfilerError.exit_status
        if isinstance(error, OSError) and (refusal := _refused_call(error)):
            log(f"ebpfprof: {refusal}")
            return ProfilerError.exit_status
        if os.environ.get("EBPFPROF_DEBUG"):
            raise
        log(f"ebpfprof: internal error: {error!r}; EBPFPROF_DEBUG=1 gives details for a report")
        return ProfilerError.exit_status
    finally:
        set_quiet(False)
        gc.freeze()  # spares the collection at exit


def _refused_call(error: OSError) -> ProfilerError | None:
    """Some system calls are used before a recording has tried them."""
    if error.errno in (errno.ENOSYS, errno.EPERM):
        from ebpfprof.capture.kernel import preflight  # noqa: PLC0415 - not for --help

        try:
            preflight.check_system_calls()
        except ProfilerError as refusal:
            return refusal
    return None


def main_after_launcher() -> int:
    """For `ebpfprof-python`, which bin/ebpfprof runs. `killall ebpfprof` has to find it."""
    with suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(b"ebpfprof")
    return main()


def _die_of(number: int) -> int:
    """As the command did: a shell, for one, ends a loop only if Ctrl-C has killed its child."""
    import signal  # noqa: PLC0415 - not for --help

    with suppress(OSError):  # SIGKILL has no other action
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    return 128 + number  # the first process of a PID namespace survives


def _run(arguments: list[str]) -> int:
    match arguments:
        case ["help", *topic]:
            return _run([*topic[:1], "--help"])
        case [name, *rest] if name in commands.COMMANDS:
            return commands.load(name).main(rest)
    return commands.load("record").main(arguments)
