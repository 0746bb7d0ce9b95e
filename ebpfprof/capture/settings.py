"""The constants with which the BPF programs are loaded: `struct settings` of bpf/records.h."""

from typing import NamedTuple

from ebpfprof.capture.kernel.layout import KernelLayout

OWN_SETTINGS = 8


class Settings(NamedTuple):
    stack_limit: int
    ring_bytes: int = 0
    pace_ns: int = 0
    scope: int = 0
    has_cgroups: bool = False
    is_clock: bool = False
    own: tuple[int, ...] = ()  # for each source to name
    layout: KernelLayout = KernelLayout()

    def values(self) -> list[int]:
        unused = [0] * (OWN_SETTINGS - len(self.own))
        return [*map(int, (*self[:-2], *self.own)), *unused, *self.layout]
