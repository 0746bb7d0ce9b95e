"""The constants with which the BPF programs are loaded: `struct settings` of bpf/records.h."""

from typing import NamedTuple

from ebpfprof.capture.layout import KernelLayout


class Settings(NamedTuple):
    stack_limit: int
    ring_bytes: int = 0
    pace_ns: int = 0
    scope: int = 0
    has_cgroups: bool = False
    layout: KernelLayout = KernelLayout()

    def values(self) -> list[int]:
        return [*map(int, self[:-1]), *self.layout]
