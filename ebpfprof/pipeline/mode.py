"""What the pipeline asks of a mode."""

from typing import NamedTuple, Protocol

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics, ProbeEvent, ProcessEvent, Sample
from ebpfprof.modes.registry import MODES, load
from ebpfprof.pipeline.counts import StackCounts, StackTrace
from ebpfprof.pipeline.packed_counts import Count
from ebpfprof.profile import model


class Units(NamedTuple):
    sample_types: tuple[model.ValueType, ...]
    default_type: int
    period_type: model.ValueType
    period: int


class Mode(Protocol):
    """What a sample weighs. It sees every event, and credits stacks in its book."""

    stack_counts: StackCounts
    units: Units

    def on_sample(self, sample: Sample, stack: StackTrace) -> None: ...

    def on_probe_event(self, note: ProbeEvent) -> None: ...

    def on_process_event(self, event: ProcessEvent) -> None: ...

    def finish(self, start: int, end: int) -> Diagnostics:
        """Credits what is still open. The recording's bounds are on the events' clock."""

    def entry(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        """What the profile has for one count of the book."""


class WindowedMode(Mode, Protocol):
    """One whose book can be emptied while it goes on."""

    def cut(self, at: int) -> None:
        """Credits what is open, up to a moment that has just passed."""

    def open_stacks(self) -> list[StackTrace]:
        """Those that it may yet credit. Their sites have to keep their numbers."""


def mode_for(options: CaptureOptions) -> Mode:
    mode: Mode = load(MODES[options.mode].mode)(options)
    return mode


def windowed_mode_for(options: CaptureOptions) -> WindowedMode:
    if not (reference := MODES[options.mode].windowed_mode):
        choices = " or ".join(name for name, spec in MODES.items() if spec.windowed_mode)
        raise ProfilerError(f"the mode {options.mode} cannot be cut into windows: use {choices}")
    mode: WindowedMode = load(reference)(options)
    return mode
