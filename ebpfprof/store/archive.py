"""A store's files, in the hands of the one thread that changes them."""

import logging
import os
from contextlib import suppress

from ebpfprof.store import atomic, layout
from ebpfprof.store.batches import DamagedError
from ebpfprof.store.claim import mark_as_store
from ebpfprof.store.dictionary import Dictionary
from ebpfprof.store.layout import SECOND_NS, Segment
from ebpfprof.store.open_segment import OpenSegment
from ebpfprof.store.retention import Odometer, Retention, expired
from ebpfprof.store.rollup import roll_up
from ebpfprof.store.rows import FOREIGN_ROW_ERRORS
from ebpfprof.store.window import KINDS, ProfileWindow

_log = logging.getLogger(__name__)


class Archive:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        for kind in KINDS:
            atomic.remove_drafts(os.path.join(folder, kind))
            atomic.remove_drafts(os.path.join(folder, layout.ROLLUPS, kind))
        segments = layout.segments_in(folder)
        self._sizes = {segment: self._size_of(segment) for segment in segments}
        self._to_roll_up = [s for s in segments if not os.path.exists(s.rollup_path(folder))]
        self._odometer = Odometer(segments[-1] if segments else None)
        self._open: dict[str, OpenSegment] = {}
        self.stored_bytes = sum(self._sizes.values())

    def add(self, window: ProfileWindow, retention: Retention) -> None:
        self._odometer.advance(window.profile.time_ns, window.profile.duration_ns, retention)
        current = self._segment_for(window, retention)
        try:
            current.append(window)
        except OSError:
            raise
        except Exception:  # its dictionary may be half changed
            self._finish(window.kind)
            raise
        self._sizes[current.segment] = 2 * current.file.size  # with its twin

    def roll_up_one(self) -> None:
        """One at a time, so that a backlog holds no window up."""
        if not self._to_roll_up:
            return
        segment = self._to_roll_up.pop()
        try:
            roll_up(segment, self._folder)
        except (DamagedError, *FOREIGN_ROW_ERRORS):
            path = segment.path(self._folder)
            _log.warning("%s is damaged; queries read it as far as it is whole", path)
        except OSError as error:  # the next start tries again
            _log.debug("no roll-up of %s: %s", segment.path(self._folder), error)
        else:
            self._sizes[segment] = self._size_of(segment)

    def expire(self, retention: Retention) -> None:
        try:
            for segment in expired(self._sizes, self._odometer.reading_ms, retention):
                self._remove(segment)
        finally:
            self.stored_bytes = sum(self._sizes.values())

    def close(self) -> None:
        for kind in list(self._open):
            self._finish(kind)
        self.stored_bytes = sum(self._sizes.values())

    def _segment_for(self, window: ProfileWindow, retention: Retention) -> OpenSegment:
        dictionary = None
        if current := self._open.get(window.kind):
            if current.takes(window, retention):
                return current
            dictionary = current.dictionary_for(window, retention)
            self._finish(window.kind)
        mark_as_store(self._folder)  # somebody may have emptied it, to make room
        start_s = window.profile.time_ns // SECOND_NS
        segment = Segment(self._odometer.reading_ms, window.kind, start_s)
        current = OpenSegment(segment, self._folder, dictionary or Dictionary(window.profile))
        self._open[window.kind] = current
        return current

    def _finish(self, kind: str) -> None:
        current = self._open.pop(kind)
        current.file.close()
        if current.segment in self._sizes:
            self._sizes[current.segment] = self._size_of(current.segment)
            self._to_roll_up.append(current.segment)

    def _remove(self, segment: Segment) -> None:
        if (current := self._open.get(segment.kind)) and current.segment == segment:
            self._finish(segment.kind)
        # In this order, a kill leaves no roll-up that nobody knows of.
        atomic.remove(segment.rollup_path(self._folder))
        atomic.remove(segment.path(self._folder))
        del self._sizes[segment]
        with suppress(ValueError):
            self._to_roll_up.remove(segment)

    def _size_of(self, segment: Segment) -> int:
        size = 0
        for path in (segment.path(self._folder), segment.rollup_path(self._folder)):
            with suppress(OSError):
                size += os.path.getsize(path)
        return size
