"""Each stack weighs the time that threads have spent in it, on the CPU or off it."""

from ebpfprof.aggregate.book import Mode
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.waits import RUNNING
from ebpfprof.modes.offcpu import Waits


def make(options: CaptureOptions) -> Mode:
    return Waits("wall", RUNNING, options)
