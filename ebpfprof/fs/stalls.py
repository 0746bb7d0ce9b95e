"""How long a file system may take to answer."""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar

_SHORT_S = 0.5
_LONG_S = 5.0


class StalledError(OSError):
    """A file system did not answer in time. The call may succeed later."""

    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "Its file system does not answer")


class Timeouts:
    """The state is global, since all threads of the process serve the same rings."""

    _phases: ClassVar[list[str]] = []  # those under way

    @classmethod
    def while_sampling(cls) -> AbstractContextManager[None]:
        """Timeouts are short and slow mounts are throttled, since rings have to be drained."""
        return cls._during("sampling")

    @classmethod
    def while_attaching(cls) -> AbstractContextManager[None]:
        """Timeouts are short. Slow mounts are not throttled, since no ring is filling yet."""
        return cls._during("attaching")

    @classmethod
    def are_short(cls) -> bool:
        return bool(cls._phases)

    @classmethod
    def is_sampling(cls) -> bool:
        return "sampling" in cls._phases

    @classmethod
    def seconds(cls, has_stalled_before: bool = False) -> float:
        return _SHORT_S if has_stalled_before or cls.are_short() else _LONG_S

    @classmethod
    @contextmanager
    def _during(cls, phase: str) -> Iterator[None]:
        cls._phases.append(phase)
        try:
            yield
        finally:
            cls._phases.remove(phase)
