"""How long a file system may take to answer."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_HURRIED_S = 0.5
_PATIENT_S = 5.0


class StalledError(OSError):
    """It says nothing about the file, so the call can be made again later."""

    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "Its file system does not answer")


class Patience:
    """For the whole process, since all its threads serve the same rings."""

    _hurries = 0

    @classmethod
    @contextmanager
    def hurried(cls) -> Iterator[None]:
        """While rings have to be drained."""
        cls._hurries += 1
        try:
            yield
        finally:
            cls._hurries -= 1

    @classmethod
    def is_hurried(cls) -> bool:
        return cls._hurries > 0

    @classmethod
    def seconds(cls, has_stalled_before: bool) -> float:
        return _HURRIED_S if has_stalled_before or cls.is_hurried() else _PATIENT_S
