"""Adds windows to a store's segments, rolls them up, and expires them. Only one thread uses it."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ebpfprof.profile.readers.common import MalformedError
from ebpfprof.store import blocks, files, layout
from ebpfprof.store.blocks import Block, DamagedBlockError, WindowTimes
from ebpfprof.store.dictionary import StoreDictionary
from ebpfprof.store.files import GrowingFile
from ebpfprof.store.layout import HOUR_NS, SECOND_NS, Segment
from ebpfprof.store.retention import Retention, RetentionClock, expired
from ebpfprof.store.rows import BY_BOTH, RowSums
from ebpfprof.store.window import KINDS, ProfileWindow

_MAX_DICTIONARY_BYTES = 12 << 20
MAX_ROLLUP_ROWS = 34_000  # in one block, which bounds the memory that a roll-up takes

_log = logging.getLogger(__name__)


class OpenSegment:
    """The segment that windows of one kind are appended to.

    It starts with everything that its dictionary has defined, and so depends on no other file.
    """

    def __init__(self, segment: Segment, folder: str, dictionary: StoreDictionary) -> None:
        self.segment = segment
        self.file = GrowingFile(segment.path(folder))
        self._dictionary = dictionary
        self._defined_bytes = 0
        self._times: WindowTimes | None = None

    def append(self, window: ProfileWindow) -> None:
        profile = window.profile
        start_ns, duration_ns = profile.time_ns, profile.duration_ns
        times = WindowTimes(
            start_ns, start_ns, start_ns + duration_ns, duration_ns, profile.period, profile.losses
        )
        rows = self._dictionary.rows_of(window)
        definitions = bytes(self._dictionary.definitions[self._defined_bytes :])
        self.file.append(blocks.pack_block(Block(times, definitions, rows), self._times))
        self._defined_bytes += len(definitions)
        self._times = times.joined(self._times)

    def accepts(self, window: ProfileWindow, retention: Retention) -> bool:
        if self._times is None:
            return False
        start_ns, first_ns = window.profile.time_ns, self._times.first_start_ns
        return (
            self._times.last_start_ns <= start_ns < first_ns + retention.segment_ns()
            and start_ns // HOUR_NS == first_ns // HOUR_NS
            and self.dictionary_for(window, retention) is not None
            and self.file.is_intact()
        )

    def dictionary_for(self, window: ProfileWindow, retention: Retention) -> StoreDictionary | None:
        """Returns its dictionary if that can be reused, which makes queries faster."""
        is_reusable = (
            self._dictionary.has_types_of(window.profile)
            and self._dictionary.memory_bytes() < _MAX_DICTIONARY_BYTES
            and self.file.size < retention.segment_bytes()
        )
        return self._dictionary if is_reusable else None


class Archive:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        for kind in KINDS:
            files.remove_drafts(os.path.join(folder, kind))
            files.remove_drafts(os.path.join(folder, layout.ROLLUPS, kind))
        segments = layout.segments_in(folder)
        self._sizes = {segment: self._size_of(segment) for segment in segments}
        self._to_roll_up = [s for s in segments if not os.path.exists(s.rollup_path(folder))]
        self._clock = RetentionClock(segments[-1] if segments else None)
        self._open: dict[str, OpenSegment] = {}
        self.stored_bytes = sum(self._sizes.values())

    def add(self, window: ProfileWindow, retention: Retention) -> None:
        self._clock.advance(window.profile.time_ns, window.profile.duration_ns, retention)
        current = self._segment_for(window, retention)
        try:
            current.append(window)
        except OSError:
            raise
        except Exception:  # its dictionary may be half changed
            self._finish(window.kind)
            raise
        self._sizes[current.segment] = 2 * current.file.size  # with its shadow copy

    def roll_up_one(self) -> None:
        """Rolls up only one segment, so that a backlog delays no window."""
        if not self._to_roll_up:
            return
        segment = self._to_roll_up.pop()
        try:
            roll_up(segment, self._folder)
        except (DamagedBlockError, MalformedError):
            path = segment.path(self._folder)
            _log.warning("%s is damaged; queries read it up to the damage", path)
        except OSError as error:  # the next start tries again
            _log.debug("no roll-up of %s: %s", segment.path(self._folder), error)
        else:
            self._sizes[segment] = self._size_of(segment)

    def expire(self, retention: Retention) -> None:
        try:
            for segment in expired(self._sizes, self._clock.reading_ms, retention):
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
            if current.accepts(window, retention):
                return current
            dictionary = current.dictionary_for(window, retention)
            self._finish(window.kind)
        mark_as_store(self._folder)  # a user may have emptied the folder to free space
        start_s = window.profile.time_ns // SECOND_NS
        segment = Segment(self._clock.reading_ms, window.kind, start_s)
        current = OpenSegment(segment, self._folder, dictionary or StoreDictionary(window.profile))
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
        # In this order, a kill leaves no orphaned roll-up.
        files.remove(segment.rollup_path(self._folder))
        files.remove(segment.path(self._folder))
        del self._sizes[segment]
        with suppress(ValueError):
            self._to_roll_up.remove(segment)

    def _size_of(self, segment: Segment) -> int:
        size = 0
        for path in (segment.path(self._folder), segment.rollup_path(self._folder)):
            with suppress(OSError):
                size += os.path.getsize(path)
        return size


def roll_up(segment: Segment, folder: str) -> None:
    """Writes a finished segment's windows as sums. Roll-ups only make queries faster."""
    with open(segment.path(folder), "rb") as file:
        files.write(segment.rollup_path(folder), _packed(_summed(blocks.read_blocks(file))))


def _summed(windows: Iterable[Block]) -> Iterator[Block]:
    sums, definitions, times = RowSums(BY_BOTH), bytearray(), None
    for window in windows:
        sums.add(window.rows)
        definitions += window.definitions
        times = window.times.joined(times)
        if len(sums) >= MAX_ROLLUP_ROWS:
            yield Block(times, bytes(definitions), sums.take())
            definitions, times = bytearray(), None
    if times:
        yield Block(times, bytes(definitions), sums.take())


def _packed(summed: Iterable[Block]) -> Iterator[bytes]:
    earlier: WindowTimes | None = None
    for block in summed:
        yield blocks.pack_block(block, earlier)
        earlier = block.times.joined(earlier)
        del block  # frees it before the next one is summed


def mark_as_store(folder: str) -> None:
    path = os.path.join(folder, layout.VERSION_FILE)
    if not os.path.exists(path):
        files.write(path, [layout.VERSION_TEXT])
