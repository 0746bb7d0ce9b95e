"""The list of modes. It names their code as `module:callable`, so a run imports only its own."""

from importlib import import_module
from typing import Any, NamedTuple


class ModeSpec(NamedTuple):
    summary: str  # for --help; empty if the mode has a command of its own
    mode: str  # makes a `pipeline.mode.Mode` from the `CaptureOptions`
    trigger: str = ""  # makes a `capture.trigger.Trigger` from a `TriggerContext`
    windowed_mode: str = ""  # makes a `WindowedMode`, for the agent and top
    has_sampler: bool = False  # a perf event samples each CPU
    has_probes: bool = False  # the trigger attaches uprobes


MODES = {
    "cpu": ModeSpec(
        "time on the CPU",
        "cpu:Cpu",
        windowed_mode="cpu:CpuInWindows",
        has_sampler=True,
    ),
    "offcpu": ModeSpec(
        "time off the CPU",
        "waits.mode:make",
        "waits.trigger:make",
        windowed_mode="waits.windows:WaitsInWindows",
    ),
    "wall": ModeSpec("both", "waits.wall:make", "waits.trigger:make", has_sampler=True),
    "heap": ModeSpec("allocated memory", "heap.mode:make", "heap.trigger:make", has_probes=True),
    "trace": ModeSpec("", "", "trace.trigger:make", has_probes=True),
}
RECORD_MODES = {name: spec for name, spec in MODES.items() if spec.summary}


def load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(f"ebpfprof.modes.{module}"), name)
