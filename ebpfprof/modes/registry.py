"""The table of modes. It names their classes as `module:class`, so a run imports only its own."""

from importlib import import_module
from typing import Any, NamedTuple


class ModeSpec(NamedTuple):
    summary: str  # for --help; empty if the mode has a command of its own
    mode: str  # a subclass of `pipeline.mode.Mode`, which is made from the `CaptureOptions`
    windowed_mode: str = ""  # one that can be flushed repeatedly, for the agent and top
    has_sampler: bool = False  # a perf event samples each CPU
    has_probes: bool = False  # the trigger attaches uprobes
    trigger: str = ""  # TEMPORARY


MODES = {
    "cpu": ModeSpec("time on the CPU", "cpu:Cpu", "cpu:CpuInWindows", has_sampler=True),
    "offcpu": ModeSpec(
        "time off the CPU", "waits.mode:OffCpuMode", "waits.mode:WindowedOffCpuMode"
    ),
    "wall": ModeSpec("both", "waits.mode:WallMode", has_sampler=True),
    "heap": ModeSpec("allocated memory", "heap.mode:HeapMode", has_probes=True),
    "trace": ModeSpec("", "", has_probes=True),
}
RECORD_MODES = {name: spec for name, spec in MODES.items() if spec.summary}


def load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(f"ebpfprof.modes.{module}"), name)
