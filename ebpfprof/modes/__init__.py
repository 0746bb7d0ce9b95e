"""What a sample weighs: a module for each mode."""

from importlib import import_module

from ebpfprof.aggregate.book import Mode, WindowedMode
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.errors import ProfilerError


def mode_for(options: CaptureOptions) -> Mode:
    mode: Mode = import_module(f"{__name__}.{options.mode}").make(options)
    return mode


def windowed_mode_for(options: CaptureOptions) -> WindowedMode:
    module = import_module(f"{__name__}.{options.mode}")
    if not hasattr(module, "make_windowed"):
        raise ProfilerError(f"the mode {options.mode} cannot be cut into windows: use another")
    mode: WindowedMode = module.make_windowed(options)
    return mode
