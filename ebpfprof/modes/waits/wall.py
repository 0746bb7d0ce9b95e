"""Each stack weighs the time that threads have spent in it, on the CPU or off it."""

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.modes.waits.mode import WaitsMode
from ebpfprof.modes.waits.records import RUNNING
from ebpfprof.pipeline.mode import Mode


def make(options: CaptureOptions) -> Mode:
    return WaitsMode("wall", RUNNING, options)
