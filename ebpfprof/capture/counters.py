"""What BPF and Python share for each CPU: `struct counts` of bpf/records.h."""

import mmap
from struct import Struct

FIELDS = (
    "taken",
    "lost",
    "hotplug_steps",
    "lost_notes",
    "unowned_samples",
    "unowned_weight",
    "epoch",
    "tick_weight",
    "hotplug_since",
    *(f"unused{n}" for n in range(7)),
)
COUNTS = Struct(f"={len(FIELDS)}Q")


class Counters:
    def __init__(self, memory: mmap.mmap, cpu_count: int) -> None:
        self._words = memoryview(memory).cast("Q")
        self._end = cpu_count * len(FIELDS)

    def by_cpu(self, field: str) -> list[int]:
        return self._words[FIELDS.index(field) : self._end : len(FIELDS)].tolist()

    def total(self, field: str) -> int:
        return sum(self.by_cpu(field))

    def set_all(self, field: str, value: int) -> None:
        for index in range(FIELDS.index(field), self._end, len(FIELDS)):
            self._words[index] = value

    def close(self) -> None:
        self._words.release()
