"""What triggers samples and notes in the modes that the sampler alone does not serve."""

import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.rings.ordering import OrderedEvents
from ebpfprof.capture.rings.perf_events import CpuEvents
from ebpfprof.capture.targets import Target
from ebpfprof.events import Diagnostics
from ebpfprof.modes.registry import MODES, load

if TYPE_CHECKING:
    from ebpfprof.uprobes.planning.calls import CallPlanner


class TriggerContext(NamedTuple):
    """The parts of a live capture that an instrument builds on."""

    target: Target
    options: CaptureOptions
    programs: BpfPrograms
    cpus: CpuEvents
    ordered_events: OrderedEvents
    files: HostFiles
    search: DebugSearch
    cleanup: ExitStack
    planner: "CallPlanner | None"  # of the functions to trace


class Trigger:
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

    def diagnostics(self) -> Diagnostics:
        """Once it has stopped."""
        return Diagnostics()


def trigger_for(context: TriggerContext) -> Trigger:
    reference = MODES[context.options.mode].trigger
    trigger: Trigger = load(reference)(context) if reference else Trigger()
    return trigger
