"""The parts of a recording that are left out."""


class Pauses:
    """Times are on the events' clock."""

    def __init__(self) -> None:
        self.count = 0
        self._began: int | None = None
        self._ended_ns = 0

    @property
    def is_open(self) -> bool:
        return self._began is not None

    def begin(self, now: int) -> None:
        self._began = now
        self.count += 1

    def end(self, now: int) -> None:
        self._began, self._ended_ns = None, self.total_ns(now)

    def total_ns(self, now: int) -> int:
        return self._ended_ns + (0 if self._began is None else now - self._began)
