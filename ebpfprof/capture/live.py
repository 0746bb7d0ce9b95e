"""A capture from the running kernel."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from itertools import chain
from typing import Protocol

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture import preflight
from ebpfprof.capture.bpf.maps import NEW_PROCESS, PROGRAM, LiveControl
from ebpfprof.capture.bpf.pid_filter import FAMILY, NEEDED, SAMPLE, SCOPE_CGROUP
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.files import KEEP_LONGER_S, HostFiles
from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.rings.ordering import OrderedEvents
from ebpfprof.capture.rings.perf_events import CpuEvents
from ebpfprof.capture.rings.sideband import SidebandDecoder, SidebandQueue
from ebpfprof.capture.targets import Target, TargetSelector
from ebpfprof.capture.tracking.cgroups import CgroupResolver
from ebpfprof.capture.tracking.mappings import MappingRecovery
from ebpfprof.capture.tracking.tracker import ProcessTracker
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.capture.watcher import WatcherThread
from ebpfprof.events import Event, ProcessEvent
from ebpfprof.fs import Root
from ebpfprof.fs.stalls import Timeouts
from ebpfprof.linux import procfs
from ebpfprof.process.table import put_bounded

_PROGRAM_FILE_BYTES = 24  # of a `struct program`: all but its cgroup
_MAX_STARTED_RUNTIMES = 256


class JitHooks(Protocol):
    """The calls that let the readers of JIT files follow the target's processes."""

    def on_new_process(self, pid: int, root: Root) -> None:
        """Called on the watcher thread, right after an exec."""

    def expire(self) -> None:
        """Called a few times a second."""


class LiveCapture:
    """Records a target. Call `start`, then `refresh` and `read` in a loop, and then `stop`.

    The constructor loads and attaches everything, so it raises whatever the kernel refuses.
    Closing `cleanup` releases it all. Times are on the monotonic clock. `is_runtime` takes the path
    of a program, and says whether its first start must be read without delay.
    """

    def __init__(
        self,
        target: Target,
        options: CaptureOptions,
        files: HostFiles,
        search: DebugSearch,
        cleanup: ExitStack,
        jit_files: JitHooks,
        make_trigger: Callable[[TriggerContext], Trigger],
        is_runtime: Callable[[str], bool],
        *,
        is_continuous: bool = False,
    ) -> None:
        for warning in preflight.check_host(options):
            search.warn(warning)
        self._target, self._options = target, options
        self._files, self._jit_files = files, jit_files
        self._is_runtime = is_runtime
        self._started_runtimes: dict[bytes, None] = {}
        self.runtime_fd = os.eventfd(0)  # edge-triggered: a new runtime is about to map its files
        cleanup.callback(os.close, self.runtime_fd)

        # The kernel's side: BPF programs, and perf events on each CPU.
        with preflight.explaining_refusals():
            watcher = cleanup.enter_context(closing(WatcherThread("watcher")))
            programs = BpfPrograms(options, target.scope, cleanup, is_continuous)
            cpus = cleanup.enter_context(closing(CpuEvents(options, programs, watcher)))
        self._watcher, self._programs, self._cpus = watcher, programs, cpus

        # Our side: from their rings to one stream of events.
        decoder = SidebandDecoder(programs.pid_filter, files.kernel)
        self._sideband = SidebandQueue(cpus.take_records, decoder, target.scope == SCOPE_CGROUP)
        self._mappings = MappingRecovery(self._sideband, programs.pid_filter, target.scope)
        self._cgroups = CgroupResolver(programs, watcher, is_continuous)
        self._tracker = ProcessTracker(self._sideband, self._mappings, self._cgroups)
        events = OrderedEvents(programs.ring, self._sideband, self._tracker, files.kernel.changes)
        self._events = events
        files.mount_namespaces.follow_targets(self._tracker.pids)
        watcher.watch(programs.new_processes.fd, self._inspect_new_processes)
        watcher.start()
        cleanup.callback(watcher.stop)  # before the rings that it reads are closed

        self.loader = programs.loader
        self.ring_fd = programs.ring.fd  # becomes readable when the ring is filling up
        self.control = LiveControl(programs.maps)
        self.pauses = Pauses()

        # What to record: the mode's trigger, and the target's processes.
        context = TriggerContext(target, options, programs, cpus, events, files, search, cleanup)
        with preflight.explaining_refusals():
            self.trigger = make_trigger(context)
        for program in programs.loaded:
            files.kernel.keep_loaded(os.dup(program))
        self._selector = TargetSelector(
            options,
            programs.pid_filter,
            self._add_process,
            programs.set_target_cgroup,
        )
        with self.attaching():
            target.select(self._selector)
        self.trigger.prepare()
        self.has_only_samples = type(self.trigger) is Trigger
        decoder.skips_unsampled = self.has_only_samples

    def attaching(self) -> AbstractContextManager[None]:
        """Shortens file timeouts if there are probes, which already slow the target down."""
        return Timeouts.while_attaching() if self._options.has_probes else nullcontext()

    def initial_events(self) -> list[ProcessEvent]:
        """Before `start`: the events that describe the processes that are already running."""
        return self._sideband.incoming

    def start(self, now: int, is_paused: bool = False) -> None:
        self._events.start = now
        if is_paused:
            self.pause(now)
        self._cpus.set_sampling(not is_paused)
        self.trigger.start()
        self._target.start()

    def refresh(self) -> bool:
        """Does the periodic work. Returns False if it finds that the target has ended."""
        self._watcher.check()
        self._cpus.follow_hotplug()
        self._tracker.check_for_missed_exits()
        self._files.mount_namespaces.expire()
        self._jit_files.expire()
        self.trigger.refresh()
        return self._target.refresh(self._selector)

    def read(self) -> Iterator[Event]:
        """Yields the next batch of events. The previous batch must have been read to its end."""
        self._events.add_lost_samples(self._programs.lost_samples.take())
        return chain(self._events.read(), self._after_batch())

    def stop(self, now: int) -> None:
        """Ends the capture. What is in the rings can still be read."""
        self._events.end = now
        self.stop_sampling()
        self.trigger.stop()

    def stop_sampling(self) -> None:
        """Turns the perf events off, and leaves the trigger on."""
        self._cpus.set_sampling(False)

    def pause(self, now: int) -> None:
        """Stops samples and probe events. Processes and their mappings are still followed."""
        self.stop_sampling()
        self.pauses.begin(now)
        self.trigger.pause(now)

    def resume(self) -> None:
        self.pauses.end(self.trigger.resume())
        self._cpus.set_sampling(True)

    def set_rate(self, options: CaptureOptions) -> None:
        self._cpus.set_rate(options)
        self.trigger.set_rate(options)

    def poll_sideband(self) -> bool:
        """Reads only the sideband, between batches. Returns what `take_activity` would."""
        if self._cpus.has_records():
            self._sideband.read()
        return self._sideband.has_activity

    def take_activity(self) -> bool:
        """Whether a target process has started, exited or mapped code since the last call."""
        has_activity, self._sideband.has_activity = self._sideband.has_activity, False
        return has_activity

    def reconcile(self, sizes: dict[int, int]) -> None:
        """Corrects the process table from /proc, given its `sizes()`."""
        self._tracker.reconcile(sizes)

    def counts(self) -> CaptureCounts:
        decoder = self._sideband.decoder
        return self._programs.counts()._replace(
            lost_records=max(decoder.lost, self._cpus.lost_records),
            throttled=decoder.throttled,
            stack_bytes=self._events.decoder.stack_bytes,
        )

    def _after_batch(self) -> Iterator[Event]:
        # A generator of its own, so that no event passes through uncompiled code.
        self._sideband.history.trim()
        self._cpus.vary_periods()
        yield from ()

    def _add_process(self, pid: int) -> None:
        flags = FAMILY if self._options.follow_children else SAMPLE
        self._programs.pid_filter.set(pid, flags | NEEDED)
        self._files.mount_namespaces.root_of(pid)  # keeps its root, in case it exits soon
        now = time.monotonic_ns() if self._events.start else 0
        self._sideband.incoming += procfs.snapshot(pid, now)
        self.trigger.add(pid)

    def _inspect_new_processes(self) -> None:
        """Runs on the watcher thread: a short-lived process is gone when its samples are read."""
        namespaces = self._files.mount_namespaces
        for record in self._programs.new_processes.records():
            pid, has_moved_in, is_frequent, program = NEW_PROCESS.unpack(record)
            if has_moved_in:
                self._mappings.on_new_process(pid)
            root = namespaces.root_of(pid)
            if namespaces.on_new_process(pid, root, is_frequent):
                self._programs.ignore_execs(program, KEEP_LONGER_S)
            if root:
                self._jit_files.on_new_process(pid, root)
            self._cgroups.on_new_process(pid, *PROGRAM.unpack(program))
            self._report_new_runtime(pid, program[:_PROGRAM_FILE_BYTES])

    def _report_new_runtime(self, pid: int, program: bytes) -> None:
        with suppress(OSError):
            is_new = program not in self._started_runtimes
            if is_new and self._is_runtime(os.readlink(f"/proc/{pid}/exe")):
                put_bounded(self._started_runtimes, program, None, _MAX_STARTED_RUNTIMES)
                os.eventfd_write(self.runtime_fd, 1)


class Pauses:
    """Counts the pauses of a recording, and adds up their time."""

    def __init__(self) -> None:
        self.count = 0
        self._began_at: int | None = None
        self._finished_ns = 0

    @property
    def is_open(self) -> bool:
        return self._began_at is not None

    def begin(self, now: int) -> None:
        self._began_at = now
        self.count += 1

    def end(self, now: int) -> None:
        self._began_at, self._finished_ns = None, self.total_ns(now)

    def total_ns(self, now: int) -> int:
        return self._finished_ns + (0 if self._began_at is None else now - self._began_at)
