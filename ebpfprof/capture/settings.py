"""The constants with which the BPF programs are loaded: `struct settings` of bpf/records.h."""

from typing import NamedTuple

from ebpfprof.capture.layout import KernelLayout


class Settings(NamedTuple):
    stack_limit: int
    ring_bytes: int
    pace_ns: int
    layout: KernelLayout

    def values(self) -> list[int]:
        return [self.stack_limit, self.ring_bytes, self.pace_ns, *self.layout]
