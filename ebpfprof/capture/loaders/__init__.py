"""Two ways from bpf/profiler.c to programs in the kernel."""

import os
from importlib import import_module

from ebpfprof.capture import bpf
from ebpfprof.capture.options import LOADERS
from ebpfprof.capture.settings import Settings
from ebpfprof.errors import ProfilerError

# The build puts the C source and an object for each CPU here.
BPF_DIR = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bpf_files")

PROGRAM_TYPES = {
    "on_sample": bpf.PERF_EVENT_PROGRAM,
    "on_fork": bpf.RAW_TRACEPOINT_PROGRAM,
    "on_exec": bpf.RAW_TRACEPOINT_PROGRAM,
    "on_hotplug": bpf.RAW_TRACEPOINT_PROGRAM,
    "calibrate": bpf.RAW_TRACEPOINT_PROGRAM,
    "peek": bpf.RAW_TRACEPOINT_PROGRAM,
}


class LoaderError(Exception):
    """This loader cannot do it, though the other may."""


def load(choice: str, maps: dict[str, int], settings: Settings) -> tuple[str, dict[str, int]]:
    """Returns the loader used and the programs' descriptors, for the caller to close."""
    failures = []
    for name in LOADERS if choice == "auto" else (choice,):
        try:
            return name, import_module(f"{__name__}.{name}").load(maps, settings)
        except LoaderError as error:
            failures.append(f"{name}: {error}")
    raise ProfilerError(f"cannot load the BPF programs. {'. '.join(failures)}")
