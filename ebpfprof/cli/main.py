"""Picks the command, and turns its errors into messages."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ebpfprof.cli import record_arguments
from ebpfprof.cli.terminal import say
from ebpfprof.errors import ProfilerError

_OTHER_COMMANDS = ("trace", "agent", "query", "replay", "check")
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
    except Exception as error:
        if os.environ.get("EBPFPROF_DEBUG"):
            raise
        say(f"ebpfprof: internal error: {error!r}; EBPFPROF_DEBUG=1 gives details for a report")
        return ProfilerError.exit_status
    finally:
        gc.freeze()  # spares the collection at exit


def _run(arguments: list[str]) -> int:
    """Each command imports only what it needs, and --help no pipeline at all."""
    name = arguments[0] if arguments else ""
    if name in _OTHER_COMMANDS:
        status: int = import_module(f"ebpfprof.cli.{name}").main(arguments[1:])
        return status
    request = record_arguments.parse(arguments[name == "record" :])
    from ebpfprof.cli import record  # noqa: PLC0415

    return record.run(request)
