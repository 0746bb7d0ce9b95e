"""What to capture, and the limits of each choice."""

from typing import NamedTuple

from ebpfprof.capture.triggers import NANOSECONDS, TRIGGERS, Trigger

MAX_FREQUENCY = 100_000  # the kernel's timers go no faster
MIN_STACK_LIMIT = 4 << 10
MAX_STACK_LIMIT = 2 << 20  # copying runs with interrupts off
MAX_SAMPLE_BYTES = 1 << 30
MODES = ("cpu", "offcpu", "wall", "heap")  # and "trace", which has a command of its own
LOADERS = ("libbpf", "bcc")  # in the order that "auto" tries them
JIT_MAPS = ("auto", "on", "off")


class CaptureOptions(NamedTuple):
    trigger: Trigger = TRIGGERS["cpu-clock"]
    frequency: int = 99
    stack_limit: int = 512 << 10
    follow_children: bool = True
    loader: str = "auto"
    mode: str = "cpu"
    sample_bytes: int = 512 << 10  # the heap's mean; 1 takes every allocation
    jit_maps: str = "auto"  # whether a launched Node or .NET is made to name its code
    ask_dotnet: bool = False  # and a running .NET

    @property
    def has_sampler(self) -> bool:
        return self.mode in ("cpu", "wall")

    @property
    def has_probes(self) -> bool:
        return self.mode in ("heap", "trace")

    @property
    def interval_ns(self) -> int:
        return NANOSECONDS // self.frequency
