"""The per-sample path: follow the address spaces, walk, weigh."""

# Compiled with mypyc.

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from ebpfprof.errors import describe_internal
from ebpfprof.events import Event, Exited, ProbeEvent, ProcessEvent, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import i64
from ebpfprof.pipeline.counts import StackTrace
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.site_names import SiteNames
from ebpfprof.pipeline.steer import steer
from ebpfprof.process.images import Image, Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.process.table import ProcessTable
from ebpfprof.process.unused_files import IsMapped, UnusedFiles
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.manager import RuntimeManager
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.unwinder import Unwinder, UnwindResult

# These go by the events' own clock, so that a replay does just what the recording did.
_SWEEP_INTERVAL_NS: Final = 1_000_000_000
_WEIGHING_INTERVAL_NS: Final = 10_000_000_000
_MAX_EXITED: Final = 4096
_LATEST_NS: Final = 1 << 62  # a damaged capture may hold any time


class Tally:
    def __init__(
        self,
        images: Images,
        unwinder: Unwinder,
        host: RuntimeContext,
        mode: Mode,
        names: SiteNames,
    ) -> None:
        self.mode = mode
        self.names = names
        self.failures = 0  # events that are lost to internal errors
        self._images = images
        self._unwinder = unwinder
        self._control = host.control
        self.processes = ProcessTable(images)
        self.runtime_manager = RuntimeManager(self.processes, images, host)
        self._exited: set[int] = set()  # threads, since the last sweep
        self._sweep_due: i64 = 0
        self._weighing_due: i64 = 0
        self._unused = UnusedFiles(images, self.processes)

    def add_all(self, events: Iterable[Event]) -> None:
        """Whatever one event sets off costs only that event."""
        for event in events:
            try:
                if isinstance(event, Sample):
                    self._add(event)
                elif isinstance(event, ProbeEvent):
                    self.mode.on_probe_event(event)
                else:
                    self._follow(event)
            except Exception as error:
                self.failures += 1
                self._images.warn(describe_internal(error))

    def close_unused_files(self, is_mapped: IsMapped) -> None:
        """For a live capture, after each batch."""
        self.retire(self._unused.find(is_mapped))
        for image in self._images.take_moved():
            self.names.close_debug_files(image)

    def _follow(self, event: ProcessEvent) -> None:
        self.processes.apply(event)
        self.mode.on_process_event(event)
        with suppress(StalledError):  # the file is looked into again at its first sample
            self.runtime_manager.follow(event)
        if isinstance(event, Exited):
            self._exited.add(event.tid)
            if len(self._exited) >= _MAX_EXITED:
                self._enter_the_ended()

    def _walk(self, sample: Sample, space: AddressSpace) -> UnwindResult:
        """A sample that cannot be walked keeps its weight."""
        sites = b""
        try:
            walk = self._unwinder.walk(sample, space, self.runtime_manager.of(space.pid))
            if space.unexamined:
                sites = walk.sites  # they are true, but a runtime's frames may be missing
                if self.runtime_manager.meet(space):
                    walk = self._unwinder.walk(sample, space, self.runtime_manager.of(space.pid))
        except StalledError:
            return UnwindResult(sites, Outcome.FILE_STALLED, 0, 0)
        except Exception as error:
            self._images.warn(describe_internal(error))
            return UnwindResult(sites, Outcome.INTERNAL_ERROR, 0, 0)
        if walk.sites and self._control is not None:
            steer(self._control, sample, walk)
        return walk

    def _add(self, sample: Sample) -> None:
        images = self._images
        images.now = sample.time
        space = self.processes.space_of(sample.thread.pid)
        walk = self._walk(sample, space)
        owner = (sample.thread, space.executable, space.cgroup)
        stack = StackTrace(owner, sample.kernel_stack, walk.sites, walk.outcome, walk.last_sp)
        stack.has_root = walk.has_root()
        self.mode.on_sample(sample, stack)

        if images.is_overfull():
            self._retire_the_least_used()
        if sample.time >= self._sweep_due:
            self.sweep(sample.time)

    def sweep(self, now: i64) -> None:
        self._sweep_due = min(now, _LATEST_NS) + _SWEEP_INTERVAL_NS
        self._enter_the_ended()
        if now >= self._weighing_due:
            self._weighing_due = min(now, _LATEST_NS) + _WEIGHING_INTERVAL_NS
            self._images.update_sizes()

    def _retire_the_least_used(self) -> None:
        self.retire(self._images.least_recently_used()[: len(self._images) // 8 + 1])

    def retire(self, images: list[Image]) -> None:
        if images:
            for image in images:
                self.names.name(image)
            self._images.retire(images)

    def _enter_the_ended(self) -> None:
        self.mode.stack_counts.pack_the_ended(self._exited, self.processes)
        self._exited.clear()
