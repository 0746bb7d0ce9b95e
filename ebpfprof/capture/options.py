"""The options of a capture, and their limits. The field names are keys of the raw format."""

from typing import NamedTuple

from ebpfprof.modes.registry import MODES

NANOSECONDS = 1_000_000_000
MAX_FREQUENCY = 100_000  # the kernel's timers go no faster
MIN_STACK_LIMIT = 4 << 10
MAX_STACK_LIMIT = 2 << 20  # copying runs with interrupts off
MIN_RING_SIZE = 64 << 10
MAX_RING_SIZE = 1 << 30
MAX_SAMPLE_BYTES = 1 << 30
LOADERS = ("libbpf", "bcc")  # in the order that "auto" tries them


class PerfEvent(NamedTuple):
    name: str
    config: int  # as in struct perf_event_attr
    is_hardware: bool = False

    @property
    def is_clock(self) -> bool:
        return self.name == "cpu-clock"

    @property
    def is_paced(self) -> bool:
        """Whether BPF sees every event and picks the samples itself."""
        return not (self.is_hardware or self.is_clock)


PERF_EVENTS = {
    event.name: event
    for event in (
        PerfEvent("cpu-clock", 0),
        PerfEvent("page-faults", 2),
        PerfEvent("context-switches", 3),
        PerfEvent("minor-faults", 5),
        PerfEvent("major-faults", 6),
        PerfEvent("cycles", 0, is_hardware=True),
        PerfEvent("instructions", 1, is_hardware=True),
        PerfEvent("cache-references", 2, is_hardware=True),
        PerfEvent("cache-misses", 3, is_hardware=True),
        PerfEvent("branches", 4, is_hardware=True),
        PerfEvent("branch-misses", 5, is_hardware=True),
    )
}


class CaptureOptions(NamedTuple):
    perf_event: PerfEvent = PERF_EVENTS["cpu-clock"]
    frequency: int = 99
    stack_limit: int = 512 << 10
    follow_children: bool = True
    loader: str = "auto"
    mode: str = "cpu"
    sample_bytes: int = 512 << 10  # mean bytes between heap samples; 1 takes every allocation
    ring_size: int = 0  # in bytes, rounded up; 0 picks a size from the other options

    @property
    def has_sampler(self) -> bool:
        return MODES[self.mode].has_sampler

    @property
    def has_probes(self) -> bool:
        return MODES[self.mode].has_probes

    @property
    def interval_ns(self) -> int:
        return NANOSECONDS // self.frequency
