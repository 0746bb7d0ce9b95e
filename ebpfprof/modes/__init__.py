"""What a sample weighs: a module for each mode."""

from importlib import import_module

from ebpfprof.aggregate.book import Mode
from ebpfprof.capture.options import CaptureOptions


def mode_for(options: CaptureOptions) -> Mode:
    mode: Mode = import_module(f"{__name__}.{options.mode}").make(options)
    return mode
