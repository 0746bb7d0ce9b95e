"""A live recording: a target goes in, and a profile or a raw capture comes out."""

import math
import select
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self

from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.live import LiveCapture
from ebpfprof.capture.memory import LiveMemory
from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target
from ebpfprof.events import Event
from ebpfprof.fs.stalls import Timeouts
from ebpfprof.pipeline.mode import Mode, mode_for
from ebpfprof.pipeline.options import Pipeline, Result, UnwindOptions
from ebpfprof.pipeline.prefetch import Rehearsal
from ebpfprof.process.images import Images
from ebpfprof.rawfile.jit_files import RecordingJitFiles
from ebpfprof.rawfile.memory import RecordingMemory
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.session.backlog import Backlog, StopRequests
from ebpfprof.session.poll_interval import PollInterval

if TYPE_CHECKING:
    from ebpfprof.rawfile.writer import RawWriter
    from ebpfprof.uprobes.planning.calls import CallPlanner


class Recording(NamedTuple):
    metadata: CaptureMetadata
    result: Result | None  # None if nothing was unwound
    raw_failure: OSError | None


class Session:
    """Once it is made, all that could be refused has been granted; nothing is sampled yet."""

    def __init__(
        self,
        target: Target,
        options: CaptureOptions,
        unwind: UnwindOptions | None,
        mode: Mode | None = None,
        planner: "CallPlanner | None" = None,
    ) -> None:
        self._target = target
        self._files = HostFiles()
        with ExitStack() as cleanup:
            search = (unwind or UnwindOptions()).debug_search()
            self._capture = LiveCapture(target, options, self._files, search, cleanup, planner)
            self._kernel_side = cleanup.pop_all()
        self.options = options._replace(loader=self._capture.loader)
        self._memory = RecordingMemory(LiveMemory(search.warn))
        self._jit_files = RecordingJitFiles(self._capture.jit_files)
        self._stages: Pipeline | Rehearsal
        self._pipeline: Pipeline | None = None
        control = self._capture.control
        if unwind:
            mode = mode or mode_for(options)
            self._stages = self._pipeline = Pipeline(
                self._files, control, unwind, mode, self._memory, self._jit_files
            )
        else:
            host = RuntimeContext(self._memory, control, True, self._jit_files)
            self._stages = Rehearsal(Images(self._files), host)
        self._raw: RawWriter | None = None
        self._backlog = Backlog(self._capture.read, self._feed)
        self._started_at_ns = self._start_ns = 0
        self.has_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._files), self._kernel_side:
            self._stages.close()

    def save_to(self, file: BinaryIO) -> None:
        """Before `run`."""
        from ebpfprof.rawfile.writer import RawWriter  # noqa: PLC0415 - most runs need none

        self._raw = RawWriter(file, self._files)
        self._stages.host.reads_lines = True
        self._memory.witness = self._raw.save_memory
        self._jit_files.witness = self._raw.save_jit_file

    def start(self, is_paused: bool = False) -> None:
        """The last step that can be refused, by a command that will not run."""
        with self._capture.attaching():
            self._stages.runtime_manager.prepare(self._capture.first_events())
        self._started_at_ns, self._start_ns = time.time_ns(), time.monotonic_ns()
        self._capture.start(self._start_ns, is_paused)

    @property
    def is_paused(self) -> bool:
        return self._capture.pauses.is_open

    def set_paused(self, is_paused: bool) -> bool:
        """For `requests.take` to call. Returns whether that has changed anything."""
        if self.has_stopped or is_paused == self.is_paused:
            return False
        if is_paused:
            self._capture.pause(time.monotonic_ns())
        else:
            self._capture.resume()
        return True

    def run(
        self,
        duration: float = math.inf,
        requests: StopRequests | None = None,
        progress: Callable[[CaptureMetadata], None] | None = None,
    ) -> Recording:
        """Until the time is up, pauses included, the target exits, or a request comes."""
        with Timeouts.while_sampling():
            stopped_by = self._read_until_stopped(duration, requests, progress)
        end, self.has_stopped = time.monotonic_ns(), True
        self._capture.stop(end)
        given_up = self._backlog.finish(requests)
        self._stages.runtime_manager.close()  # their last readings belong in the capture
        metadata = self._metadata(end)
        failures = self._pipeline.failures() if self._pipeline else 0
        counts = metadata.counts._replace(
            lost=metadata.counts.lost + given_up, lost_events=metadata.counts.lost_events + failures
        )
        metadata = metadata._replace(counts=counts, stopped_by=stopped_by)
        metadata = metadata._replace(diagnostics=self._capture.trigger.diagnostics())
        self._kernel_side.close()
        if self._raw:
            self._raw.finish(metadata)
        self._files.mount_namespaces.close()  # naming can wait minutes for debuginfod
        result = self._pipeline.finish(metadata) if self._pipeline else None
        return Recording(metadata, result, self._raw.failure if self._raw else None)

    def _read_until_stopped(
        self,
        duration: float,
        requests: StopRequests | None,
        progress: Callable[[CaptureMetadata], None] | None,
    ) -> StopReason:
        running = set(self._target.pidfds)
        poller = self._kernel_side.enter_context(select.epoll())
        poller.register(self._capture.ring_fd, select.EPOLLIN | select.EPOLLET)
        for fd in running:
            poller.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
        if requests:
            poller.register(requests.fd, select.EPOLLIN)
        # Other targets and modes have more to watch than the rings.
        pace = PollInterval(may_doze=bool(running) and self.options.mode == "cpu")
        while (left := duration - self._elapsed_ns() / 1e9) > 0:
            metadata = self._metadata(time.monotonic_ns())
            if self._raw:
                self._raw.checkpoint(metadata)
                if self._raw.failure and not self._pipeline:
                    return StopReason.CUT
            if progress:
                progress(metadata)
            ready = pace.sleep(
                0 if self._backlog else left, poller.poll, self._capture.look_for_news
            )
            if requests and requests.fd in ready and requests.take():
                return StopReason.REQUESTED
            if (running and running <= ready) or not self._capture.refresh():
                return (
                    StopReason.REQUESTED
                    if requests and requests.take()
                    else StopReason.TARGET_EXITED
                )
            running -= ready
            self._backlog.work(requests)
            if not self._backlog:
                self._stages.close_unused_files(self._files.is_mapped)
            self._adjust(pace)
        return StopReason.DURATION

    def _adjust(self, pace: PollInterval) -> None:
        host = self._stages.host
        if host.is_unsettled:
            pace.unsettle()
        is_calm = not self._capture.take_news() and self._stages.runtime_manager.can_wait()
        pace.after_read(is_calm, host.is_learning)
        host.is_learning = host.is_unsettled = False

    def _feed(self, events: list[Event]) -> None:
        if self._raw:
            for event in events:  # a replay needs the memory that one has read before it
                self._stages.feed((event,))
                self._raw.save((event,))
        else:
            self._stages.feed(events)

    def _elapsed_ns(self) -> int:
        return time.monotonic_ns() - self._start_ns

    def _metadata(self, now: int) -> CaptureMetadata:
        pauses = self._capture.pauses
        return CaptureMetadata(
            self.options,
            self._started_at_ns,
            now - self._start_ns - pauses.total_ns(now),
            self._capture.counts(),
            clock_start=self._start_ns,
            pauses=pauses.count,
            paused_ns=pauses.total_ns(now),
        )
