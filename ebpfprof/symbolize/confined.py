"""Runs native code on crafted input in a child, with limits on its time and its memory."""

import faulthandler
import marshal
import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from ebpfprof.syscalls import libc

MAX_SECONDS_EACH = 0.5
MAX_SECONDS = 10.0
MAX_EXTRA_MEMORY = 64 << 20

_PR_SET_DUMPABLE = 4


def map_confined(function: Callable[[str], str], inputs: list[str]) -> Iterator[tuple[str, str]]:
    """Each input with its result, up to the first that breaks a limit."""
    if not inputs:
        return
    with suppress(OSError, EOFError, ValueError), ExitStack() as cleanup:
        reading, writing = os.pipe()
        answers = cleanup.enter_context(open(reading, "rb"))
        try:
            child = os.fork()
            if child == 0:
                _serve(function, inputs, writing)
        finally:
            os.close(writing)
        cleanup.callback(os.waitpid, child, 0)
        cleanup.callback(os.kill, child, signal.SIGKILL)
        for text in inputs:
            yield text, marshal.load(answers)


def _serve(function: Callable[[str], str], inputs: list[str], writing: int) -> None:
    try:
        with open(writing, "wb", buffering=0) as answers:
            _confine()
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            for text in inputs:
                signal.setitimer(signal.ITIMER_VIRTUAL, MAX_SECONDS_EACH)
                answers.write(marshal.dumps(function(text)))
    finally:
        os._exit(0)


def _confine() -> None:
    """It dies without a word or a core file: our memory holds other programs' stacks."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for timer in (signal.SIGPROF, signal.SIGVTALRM):
        signal.signal(timer, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGPROF, signal.SIGVTALRM))
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    with open("/proc/self/statm", "rb") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_EXTRA_MEMORY
    with suppress(ValueError):  # there is a lower one already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
