"""Picks the command, and turns its errors into messages."""

import errno
import gc
import os
import sys
from collections.abc import Sequence

from ebpfprof.cli import commands
from ebpfprof.cli.terminal import say, set_quiet
from ebpfprof.errors import ProfilerError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    # The pipeline makes many small objects that live long, and hardly any cycles.
    gc.set_threshold(1_000_000)
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except ProfilerError as error:
        say(f"ebpfprof: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except MemoryError:
        say("ebpfprof: out of memory: raise ulimit -v or the cgroup's limit, or ask for less")
        return ProfilerError.exit_status
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            say("ebpfprof: too many open files: raise ulimit -n, or the sysctl fs.file-max")
            return ProfilerError.exit_status
        if os.environ.get("EBPFPROF_DEBUG"):
            raise
        say(f"ebpfprof: internal error: {error!r}; EBPFPROF_DEBUG=1 gives details for a report")
        return ProfilerError.exit_status
    finally:
        set_quiet(False)
        gc.freeze()  # spares the collection at exit


def _run(arguments: list[str]) -> int:
    match arguments:
        case ["help", *topic]:
            return _run([*topic[:1], "--help"])
        case [name, *rest] if name in commands.COMMANDS:
            return commands.load(name).main(rest)
    return commands.load("record").main(arguments)
