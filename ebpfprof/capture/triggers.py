"""The events that can trigger a sample."""

from typing import NamedTuple

NANOSECONDS = 1_000_000_000


class Trigger(NamedTuple):
    name: str
    config: int  # perf's number for it
    is_hardware: bool = False

    @property
    def is_clock(self) -> bool:
        return self.name == "cpu-clock"

    @property
    def is_paced(self) -> bool:
        """Whether BPF sees every event and picks the samples itself."""
        return not (self.is_hardware or self.is_clock)


TRIGGERS = {
    trigger.name: trigger
    for trigger in (
        Trigger("cpu-clock", 0),
        Trigger("page-faults", 2),
        Trigger("context-switches", 3),
        Trigger("minor-faults", 5),
        Trigger("major-faults", 6),
        Trigger("cycles", 0, is_hardware=True),
        Trigger("instructions", 1, is_hardware=True),
        Trigger("cache-references", 2, is_hardware=True),
        Trigger("cache-misses", 3, is_hardware=True),
        Trigger("branches", 4, is_hardware=True),
        Trigger("branch-misses", 5, is_hardware=True),
    )
}
