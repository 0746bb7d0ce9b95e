"""A plugin that makes pytest-timeout's limit also end the processes that the test started.

Without that, a test that timed out would hang again while its cleanup waits for them.
"""

import faulthandler
import itertools
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from pytest_timeout import is_debugging

# Linux does not enforce this limit. Processes inherit it, even daemons and those that clear their
# environment, so a value that is unique to a test marks all the processes of that test.
_RLIMIT_LOCKS = 10
_marks = itertools.count(os.getpid() << 32)
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(2)  # while tests run, descriptor 2 is captured


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    mark = next(_marks)
    resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))

    def on_timeout(*_):
        if not is_debugging():
            killed = ", ".join(_kill_marked(mark)) or "none"
            pytest.fail(f"Timeout: not done in {settings.timeout:g} s. Processes killed: {killed}")

    signal.signal(signal.SIGALRM, on_timeout)
    # The timer repeats, since the cleanup can hang too.
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, settings.timeout)
    # A loop in compiled code runs no signal handler. This prints the stack and ends pytest.
    last_s = 3 * settings.timeout + 10
    faulthandler.dump_traceback_later(last_s, exit=True, file=item.config.stash[_STDERR])
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_cancel_timer():
    """pytest-timeout calls this as soon as a test fails, which is before the cleanup."""
    return True


def pytest_runtest_logfinish():
    signal.setitimer(signal.ITIMER_REAL, 0)
    faulthandler.cancel_dump_traceback_later()


def _kill_marked(mark):
    """Returns the names of the processes. It repeats, since they may be forking."""
    killed = {}
    while pids := set(_marked(mark)) - killed.keys():
        for pid in pids:
            with suppress(OSError):
                killed[pid] = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                os.kill(pid, signal.SIGKILL)
    return list(killed.values())


def _marked(mark):
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if pid != os.getpid() and resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark:
                yield pid
