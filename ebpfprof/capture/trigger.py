"""The interface of a trigger: what makes BPF send samples and probe events.

The perf events of CPU profiles are built in. A mode that needs more subclasses `Trigger`, and loads
and attaches its own BPF programs in the constructor.
"""

import time
from contextlib import ExitStack
from typing import NamedTuple

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.rings.ordering import OrderedEvents
from ebpfprof.capture.rings.perf_events import CpuEvents
from ebpfprof.capture.targets import Target
from ebpfprof.events import Diagnostics


class TriggerContext(NamedTuple):
    """The parts of a live capture that a trigger builds on."""

    target: Target
    options: CaptureOptions
    programs: BpfPrograms
    cpus: CpuEvents
    ordered_events: OrderedEvents
    files: HostFiles
    search: DebugSearch
    cleanup: ExitStack


class Trigger:
    """`LiveCapture` calls these methods. By default they do nothing."""

    def add(self, pid: int) -> None:
        """A running process has become a target, before the start or after it."""

    def prepare(self) -> None:
        """The target has been selected. This is the last chance to refuse it."""

    def start(self) -> None:
        """A launched command runs only after this."""

    def pause(self, now: int) -> None:
        """Stops reporting. It may be called just before `start`."""

    def resume(self) -> int:
        """Starts reporting again, and returns the time from which that holds."""
        return time.monotonic_ns()

    def refresh(self) -> None:
        """Called a few times a second."""

    def set_rate(self, options: CaptureOptions) -> None:
        """The frequency has changed."""

    def end_window(self, end: int) -> None:
        """Makes the next batch report what was in progress at `end`, which has just passed."""

    def stop(self) -> None:
        """Nothing may enter the ring after this."""

    def diagnostics(self) -> Diagnostics:
        """Called after `stop`."""
        return Diagnostics()
