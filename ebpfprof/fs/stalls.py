"""How long a file system may take to answer."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_WHILE_SAMPLING_S = 0.5
_OTHERWISE_S = 5.0


class StalledError(OSError):
    """It says nothing about the file, so the call can be made again later."""

    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "Its file system does not answer")


class Timeouts:
    """For the whole process, since all its threads serve the same rings."""

    _samplers = 0
    _attachers = 0

    @classmethod
    @contextmanager
    def while_sampling(cls) -> Iterator[None]:
        """While rings have to be drained."""
        cls._samplers += 1
        try:
            yield
        finally:
            cls._samplers -= 1

    @classmethod
    @contextmanager
    def while_attaching(cls) -> Iterator[None]:
        """As short as while sampling. But a slow mount is not throttled: no ring fills yet."""
        cls._attachers += 1
        try:
            yield
        finally:
            cls._attachers -= 1

    @classmethod
    def are_short(cls) -> bool:
        return cls._samplers + cls._attachers > 0

    @classmethod
    def is_sampling(cls) -> bool:
        return cls._samplers > 0

    @classmethod
    def seconds(cls, has_stalled_before: bool) -> float:
        return _WHILE_SAMPLING_S if has_stalled_before or cls.are_short() else _OTHERWISE_S
