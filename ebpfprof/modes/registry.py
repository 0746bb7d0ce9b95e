"""The table of modes. It names their classes as `module:class`, so a run imports only its own."""

from importlib import import_module
from typing import Any, NamedTuple


class ModeSpec(NamedTuple):
    summary: str  # for --help; empty if the mode has a command of its own
    mode: str  # a subclass of `pipeline.mode.Mode`, which is made from the `CaptureOptions`
    windowed_mode: str = ""  # one that can be flushed repeatedly, for the agent and top
    has_sampler: bool = False  # a perf event samples each CPU
    has_probes: bool = False  # the trigger attaches uprobes
    table: str = "functions"  # what the summary ranks: functions, waits, allocations or calls
    own_options: tuple[str, ...] = ()  # options that other modes reject
    no_samples: str = ""  # why a recording can be empty, and the remedy


MODES = {
    "cpu": ModeSpec(
        "time on the CPU",
        "cpu:CpuMode",
        "cpu:WindowedCpuMode",
        has_sampler=True,
        own_options=("--event",),
    ),
    "offcpu": ModeSpec(
        "time off the CPU",
        "waits.mode:OffCpuMode",
        "waits.mode:WindowedOffCpuMode",
        table="waits",
        no_samples="the target never left the CPU; --mode wall shows running time too",
    ),
    "wall": ModeSpec(
        "time on and off the CPU",
        "waits.mode:WallMode",
        has_sampler=True,
        table="waits",
        no_samples="the target had no threads, or ran too little; raise -F, or record longer",
    ),
    "heap": ModeSpec(
        "allocated memory",
        "heap.mode:HeapMode",
        has_probes=True,
        table="allocations",
        own_options=("--sample-bytes",),
    ),
    "trace": ModeSpec("", "", has_probes=True, table="calls"),
}
RECORD_MODES = {name: spec for name, spec in MODES.items() if spec.summary}


def load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(f"ebpfprof.modes.{module}"), name)
