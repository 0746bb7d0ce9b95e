"""Logging for one endpoint. An agent runs for months, so repeated problems are logged rarely."""

import logging
import time

_REPEAT_AFTER_S = 600
_MAX_TOPICS = 16

_log = logging.getLogger("ebpfprof.push")


class ThrottledLog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._causes: dict[str, set[str]] = {}  # those logged so far, by subject
        self._logged_at: dict[str, float] = {}

    def warn(self, text: str) -> None:
        _log.warning("%s: %s", self._name, text)

    def warn_rarely(self, topic: str, text: str) -> None:
        """Logs a topic at most every ten minutes. For problems that have no clear end."""
        now = time.monotonic()
        recent = {
            logged: at
            for logged, at in self._logged_at.copy().items()
            if now - at < _REPEAT_AFTER_S
        }
        if topic not in recent and len(recent) < _MAX_TOPICS:
            self._logged_at = recent | {topic: now}
            self.warn(text)

    def warn_once(self, subject: str, cause: str, text: str) -> None:
        """Logs each cause once, until `recovered` is called for the subject."""
        causes = self._causes.setdefault(subject, set())
        if cause not in causes and len(causes) < _MAX_TOPICS:
            causes.add(cause)
            self.warn(text)

    def recovered(self, subject: str, text: str) -> None:
        if self._causes.pop(subject, None):
            _log.info("%s: %s", self._name, text)
