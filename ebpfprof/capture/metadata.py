"""Describes a whole capture, live or saved. The field names are keys of the raw format."""

from enum import StrEnum
from typing import NamedTuple

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Diagnostics
from ebpfprof.profile.losses import Losses


class StopReason(StrEnum):
    DURATION = "duration"
    TARGET_EXITED = "target-exited"
    REQUESTED = "requested"
    CUT = "cut"  # a raw capture ends without its final record


class CaptureCounts(NamedTuple):
    taken: int = 0
    lost: int = 0  # samples; `taken` includes them
    lost_records: int = 0  # sideband records, of any process
    throttled: int = 0  # times that the kernel stopped a perf event until its next tick
    stack_bytes: int = 0  # in the samples read so far
    lost_events: int = 0  # probe events that did not fit into the ring

    def losses(self) -> Losses:
        return Losses(self.lost, self.lost_events, self.lost_records, self.throttled)


class CaptureMetadata(NamedTuple):
    options: CaptureOptions  # with the loader that was used
    started_at_ns: int
    duration_ns: int = 0  # without the pauses
    counts: CaptureCounts = CaptureCounts()
    stopped_by: StopReason = StopReason.CUT
    clock_start: int = 0  # `started_at_ns` on the clock of the events
    diagnostics: Diagnostics = Diagnostics()  # of the trigger
    pauses: int = 0
    paused_ns: int = 0

    def losses(self) -> Losses:
        gaps = self.diagnostics.figures.get("gap_count")  # a raw capture may hold anything
        return self.counts.losses()._replace(probe_gaps=max(gaps, 0) if type(gaps) is int else 0)
