"""What triggers samples and notes in the modes that the sampler alone does not serve."""

import time
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ebpfprof.binary.debug_file import DebugSearch
from ebpfprof.capture.cpus import Cpus
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.programs import Programs
from ebpfprof.capture.targets import Target
from ebpfprof.capture.timeline import Timeline
from ebpfprof.events import Account

if TYPE_CHECKING:
    from ebpfprof.probing.calls import CallPlanner

_MODULES = {"offcpu": "switches", "wall": "switches", "heap": "allocators", "trace": "calls"}


class Rig(NamedTuple):
    """The parts of a live capture that an instrument builds on."""

    target: Target
    options: CaptureOptions
    programs: Programs
    cpus: Cpus
    timeline: Timeline
    files: HostFiles
    search: DebugSearch
    cleanup: ExitStack
    planner: "CallPlanner | None"  # of the functions to trace


class Instrument(Protocol):
    def add(self, pid: int) -> None:
        """A running process has become a target, before the start or after it."""
        return

    def prepare(self) -> None:
        """The target has been selected. This is the last chance to refuse it."""
        return

    def start(self) -> None:
        """A launched command runs only after this."""
        return

    def pause(self, now: int) -> None:
        """Nothing counts from now on. It may come just before `start`."""
        return

    def resume(self) -> int:
        """Returns the time from which all counts again."""
        return time.monotonic_ns()

    def refresh(self) -> None:
        """Called a few times a second."""
        return

    def set_rate(self, options: CaptureOptions) -> None:
        """The frequency has changed."""
        return

    def end_window(self, end: int) -> None:
        """Has the next batch tell what was open at that moment, which has just passed."""
        return

    def stop(self) -> None:
        """Nothing may enter the ring after this."""
        return

    def account(self) -> Account:
        """Once it has stopped."""
        return Account()


class _SamplerAlone(Instrument):
    pass


def instrument_for(rig: Rig) -> Instrument:
    if rig.options.mode not in _MODULES:
        return _SamplerAlone()
    module = import_module(f"{__name__}.{_MODULES[rig.options.mode]}")
    instrument: Instrument = module.make(rig)
    return instrument
