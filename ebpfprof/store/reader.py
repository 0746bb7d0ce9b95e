"""Answers queries from a store. It takes no lock, so an agent may write at the same time."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import zip_longest

from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.profile.merge import merge_if_several
from ebpfprof.profile.model import Profile
from ebpfprof.profile.readers.common import MalformedError
from ebpfprof.profile.readers.pprof_reader import Tables
from ebpfprof.report.labels import LabelWeights, Matcher, label_weights
from ebpfprof.store import blocks, layout
from ebpfprof.store.blocks import Block, DamagedBlockError, WindowTimes
from ebpfprof.store.layout import HOUR_NS, SECOND_NS, Segment
from ebpfprof.store.rows import BY_BOTH, BY_LABELS, BY_STACK, RowSums
from ebpfprof.store.window import KINDS, Coverage, WindowSelection

_log = logging.getLogger(__name__)


class SegmentSums:
    """Sums consecutive segments that share a dictionary, and decodes only the sums.

    `grouping` says whether the result has stacks, labels or both.
    """

    def __init__(self, matchers: tuple[Matcher, ...], grouping: int) -> None:
        self.times: WindowTimes | None = None
        self._matchers = matchers
        self._has_stacks = grouping != BY_LABELS
        self._definitions = b""
        self._tables = Tables()
        self._sums = RowSums(grouping)

    def continues_with(self, definitions: bytes) -> bool:
        return definitions.startswith(self._definitions)

    def add(self, definitions: bytes, chosen: Iterable[Block]) -> None:
        self._tables.add(definitions[len(self._definitions) :])
        self._definitions = definitions
        is_wanted = cache(self._is_wanted) if self._matchers else None
        for block in chosen:
            self._sums.add(block.rows, is_wanted)
            self.times = block.times.joined(self.times)

    def profile(self) -> Profile:
        assert self.times
        return self._tables.profile(self._sums.take(), self._has_stacks)._replace(
            period=self.times.period,
            time_ns=self.times.first_start_ns,
            duration_ns=self.times.covered_ns,
            losses=self.times.losses,
        )

    def _is_wanted(self, encoded_labels: bytes) -> bool:
        labels = self._tables.labels(encoded_labels)
        return all(matcher.matches(labels) for matcher in self._matchers)


class StoreSource:
    def __init__(self, folder: str, warn: Callable[[str], None] = _log.warning) -> None:
        self._folder = folder
        self._warn = warn
        self._damaged: set[str] = set()
        self._last_read: dict[WindowSelection, Coverage] = {}
        with self._translated_errors():
            os.listdir(folder)
            if not layout.is_store(folder):
                raise ProfilerError(f"{folder} is not a store: give --store an agent's folder")

    def merged(self, selection: WindowSelection, with_labels: bool = False) -> Profile:
        """The profile's duration is the time that the selected windows cover."""
        grouping = BY_BOTH if with_labels else BY_STACK
        with self._translated_errors():
            profiles = map(SegmentSums.profile, self._sum_segments(selection, grouping))
            merged = merge_if_several(profiles, by_address=False)
        return merged or KINDS[selection.kind].empty_profile()._replace(time_ns=selection.since_ns)

    def coverage(self, selection: WindowSelection) -> Coverage:
        """Describes the selection's last result, even if the agent has added windows since."""
        if selection not in self._last_read:
            self.label_weights(selection)
        return self._last_read[selection]

    def label_weights(self, selection: WindowSelection) -> LabelWeights:
        with self._translated_errors():
            sums = self._sum_segments(selection, BY_LABELS)
            return label_weights(*[each.profile() for each in sums])

    def stored_range(self, kind: str) -> tuple[int, int] | None:
        """Returns the first window's start, in whole seconds, and the last window's end."""
        with self._translated_errors():
            if not (segments := self._segments(kind)):
                return None
            starts = [segment.start_s * SECOND_NS for segment in segments]
            last_hour = max(starts) // HOUR_NS * HOUR_NS
            ends = [
                block.times.end_ns
                for segment in segments
                if segment.may_overlap(last_hour, last_hour + HOUR_NS)
                for block in self._read_file(segment.path(self._folder))[0]
            ]
        return min(starts), max(starts + ends)

    def close(self) -> None:
        """No file stays open between queries."""

    def _segments(self, kind: str) -> list[Segment]:
        return [segment for segment in layout.segments_in(self._folder) if segment.kind == kind]

    def _sum_segments(self, selection: WindowSelection, grouping: int) -> Iterator[SegmentSums]:
        sums = SegmentSums(selection.matchers, grouping)
        times: WindowTimes | None = None
        for segment in _candidate_segments(self._segments(selection.kind), selection):
            its_blocks = self._fewest_blocks(segment, selection)
            if chosen := [block for block in its_blocks if _overlaps(block.times, selection)]:
                definitions = b"".join(block.definitions for block in its_blocks)
                if not sums.continues_with(definitions):
                    yield sums
                    sums = SegmentSums(selection.matchers, grouping)
                sums.add(definitions, chosen)
                for block in chosen:
                    times = block.times.joined(times)
        self._last_read[selection] = (
            Coverage(times.first_start_ns, times.end_ns, times.covered_ns, times.losses)
            if times
            else Coverage()
        )
        if sums.times:
            yield sums

    def _fewest_blocks(self, segment: Segment, selection: WindowSelection) -> list[Block]:
        """Prefers the roll-up, unless the range starts or ends inside one of its blocks."""
        summed, is_whole = self._read_file(
            segment.rollup_path(self._folder), "its segment is read instead"
        )
        if is_whole and not any(_is_split(block.times, selection) for block in summed):
            return summed
        return self._read_file(segment.path(self._folder))[0]

    def _read_file(
        self, path: str, outcome: str = "its windows from the damage on are left out"
    ) -> tuple[list[Block], bool]:
        """Returns the readable blocks, and whether they are the whole file."""
        while True:
            found: list[Block] = []
            try:
                with open(path, "rb") as file:
                    data = file.read()
                with suppress(DamagedBlockError):
                    found.extend(blocks.read_blocks(io.BytesIO(data)))
                    return found, True
                # The file that we opened may have become the shadow copy, and been appended to.
                with open(path, "rb") as file:
                    if file.read() == data:
                        break
            except FileNotFoundError:  # expired, or not yet rolled up
                return [], False
        if path not in self._damaged:
            self._damaged.add(path)
            self._warn(f"{path} is damaged; {outcome}")
        return found, False

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = (
                "run this as the agent's user, or with sudo"
                if isinstance(error, PermissionError)
                else "give --store an agent's folder"
            )
            raise ProfilerError(
                f"cannot read the store {self._folder}: {reason_of(error)}; {remedy}"
            ) from None
        except MalformedError:  # in spite of its checksums
            raise ProfilerError(
                f"the store {self._folder} has a file that no agent wrote: query another range"
            ) from None


def _candidate_segments(segments: list[Segment], selection: WindowSelection) -> Iterator[Segment]:
    """A segment's last window may end in a later hour, but before the next segment starts."""
    since_ns, until_ns = selection.since_ns, selection.until_ns
    for segment, later in zip_longest(segments, segments[1:]):
        is_followed = later and segment.start_s < later.start_s < since_ns // SECOND_NS
        if segment.may_overlap(since_ns if is_followed else 0, until_ns):
            yield segment


def _overlaps(times: WindowTimes, selection: WindowSelection) -> bool:
    has_ended = times.end_ns <= selection.since_ns and times.last_start_ns < selection.since_ns
    return times.first_start_ns < selection.until_ns and not has_ended


def _is_split(times: WindowTimes, selection: WindowSelection) -> bool:
    """Whether only some of its windows may overlap the range."""
    is_inside = (
        selection.since_ns <= times.first_start_ns <= times.last_start_ns < selection.until_ns
    )
    return _overlaps(times, selection) and not is_inside
