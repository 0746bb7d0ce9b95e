"""Log lines about one endpoint. An agent runs for months, so none is said for each attempt."""

import logging
import time

_QUIET_S = 600
_MOST_TOPICS = 16

_log = logging.getLogger("ebpfprof.push")


class ThrottledLog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._troubles: dict[str, set[str]] = {}  # the causes told so far, by what is in trouble
        self._told_at: dict[str, float] = {}

    def warn(self, text: str) -> None:
        _log.warning("%s: %s", self._name, text)

    def warn_rarely(self, topic: str, text: str) -> None:
        """For what may happen to any one parcel, and so has no clear end."""
        now = time.monotonic()
        recent = {told: at for told, at in self._told_at.copy().items() if now - at < _QUIET_S}
        if topic not in recent and len(recent) < _MOST_TOPICS:
            self._told_at = recent | {topic: now}
            self.warn(text)

    def trouble(self, subject: str, cause: str, text: str) -> None:
        """Each cause is told once, until the subject has recovered."""
        causes = self._troubles.setdefault(subject, set())
        if cause not in causes and len(causes) < _MOST_TOPICS:
            causes.add(cause)
            self.warn(text)

    def recovery(self, subject: str, text: str) -> None:
        if self._troubles.pop(subject, None):
            _log.info("%s: %s", self._name, text)
