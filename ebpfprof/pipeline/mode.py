"""The base class of modes, which decide what triggers a sample and what it weighs."""

# Compiled with mypyc.

from typing import TYPE_CHECKING, NamedTuple

from mypy_extensions import mypyc_attr

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics, ProbeEvent, ProcessEvent, Sample
from ebpfprof.modes.registry import MODES, load
from ebpfprof.pipeline.counts import Count, StackCounts, StackTrace
from ebpfprof.profile import model

if TYPE_CHECKING:
    from ebpfprof.capture.trigger import Trigger, TriggerContext


class SampleTypes(NamedTuple):
    sample_types: tuple[model.ValueType, ...]
    default_type: int
    period_type: model.ValueType
    period: int


@mypyc_attr(allow_interpreted_subclasses=True)
class Mode:
    """Sees every event, and adds weight to stacks in `stack_counts`."""

    def __init__(self, units: SampleTypes) -> None:
        self.units = units
        self.stack_counts = StackCounts()

    def make_trigger(self, context: "TriggerContext") -> "Trigger":
        """Sets up what makes BPF send samples, besides the sampler. A replay never calls this."""
        from ebpfprof.capture.trigger import Trigger  # noqa: PLC0415 - replays need none

        return Trigger()

    def on_sample(self, sample: Sample, stack: StackTrace) -> None:
        pass

    def on_probe_event(self, event: ProbeEvent) -> None:
        pass

    def on_process_event(self, event: ProcessEvent) -> None:
        pass

    def flush(self, start: int, end: int) -> Diagnostics:
        """Counts what is still open at `end`. The times are on the events' clock."""
        return Diagnostics()

    def open_stacks(self) -> list[StackTrace]:
        """The stacks that it may still count after a flush. Their sites keep their numbers."""
        return []

    def profile_sample(
        self, stack: model.PackedStack, state: str, count: Count, labels: model.Labels
    ) -> model.Sample:
        """Turns one count into an entry of the profile, with a value for each sample type."""
        return model.Sample(stack, (count.samples + count.items, count.weight), labels)


def mode_for(options: CaptureOptions) -> Mode:
    mode: Mode = load(MODES[options.mode].mode)(options)
    return mode


def windowed_mode_for(options: CaptureOptions) -> Mode:
    """The variant of a mode that can be flushed again and again."""
    if not (reference := MODES[options.mode].windowed_mode):
        choices = " or ".join(name for name, spec in MODES.items() if spec.windowed_mode)
        raise ProfilerError(f"the mode {options.mode} cannot be cut into windows: use {choices}")
    mode: Mode = load(reference)(options)
    return mode
