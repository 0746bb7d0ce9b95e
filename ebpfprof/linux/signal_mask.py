"""Remembers which signals we have blocked, so that a launched command gets our original mask."""

import signal
from collections.abc import Iterable

blocked_by_us: set[int] = set()


def block(numbers: Iterable[int]) -> None:
    wanted = set(numbers)
    blocked_by_us.update(wanted - signal.pthread_sigmask(signal.SIG_BLOCK, wanted))


def restore() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked_by_us)
