"""A live session with one result: a profile, a raw capture or both."""

import math
import select
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target
from ebpfprof.events import Event
from ebpfprof.fs.stalls import Timeouts
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import Mode, mode_for
from ebpfprof.pipeline.options import PipelineInputs, PipelineResult, UnwindOptions
from ebpfprof.session.feeder import BatchFeeder, StopRequests
from ebpfprof.session.live import LiveSession
from ebpfprof.session.poll_interval import AFTER_EXEC_S, PollInterval

if TYPE_CHECKING:
    from ebpfprof.rawfile.writer import RawWriter


class RecordingResult(NamedTuple):
    metadata: CaptureMetadata
    result: PipelineResult | None  # None if nothing was unwound
    raw_failure: OSError | None


class RecordingSession(LiveSession):
    """Call `start`, then `save_to` if it saves a raw capture, then `run`."""

    def __init__(
        self,
        target: Target,
        options: CaptureOptions,
        unwind: UnwindOptions | None,  # None for a raw capture alone
        mode: Mode | None = None,
        *,
        saves_raw: bool = False,
    ) -> None:
        self.has_stopped = False
        self._makes_profile = unwind is not None
        self._saves_raw = saves_raw
        self._raw: RawWriter | None = None
        self._started_at_ns = self._start_ns = 0
        super().__init__(target, options, unwind or UnwindOptions(), mode or mode_for(options))
        self._feeder = BatchFeeder(self.capture.read, self._feed)

    def start(self, is_paused: bool = False) -> None:
        """The last step that can be refused, if a command cannot be run."""
        self._prepare_runtimes()
        self._started_at_ns, self._start_ns = time.time_ns(), time.monotonic_ns()
        self.capture.start(self._start_ns, is_paused)

    def save_to(self, file: BinaryIO) -> None:
        assert self._raw, "the session was made without saves_raw"
        self._raw.open(file)

    @property
    def is_paused(self) -> bool:
        return self.capture.pauses.is_open

    def set_paused(self, is_paused: bool) -> bool:
        """Call it from `requests.take`. Returns whether the state has changed."""
        if self.has_stopped or is_paused == self.is_paused:
            return False
        if is_paused:
            self.capture.pause(time.monotonic_ns())
        else:
            self.capture.resume()
        return True

    def run(
        self,
        duration: float = math.inf,
        requests: StopRequests | None = None,
        progress: Callable[[CaptureMetadata], None] | None = None,
    ) -> RecordingResult:
        """Records until the time is up (pauses included), the target exits, or a request comes."""
        with Timeouts.while_sampling():
            stopped_by = self._read_until_stopped(duration, requests, progress)
        end, self.has_stopped = time.monotonic_ns(), True
        self.capture.stop(end)
        dropped = self._feeder.finish(requests)
        self.pipeline.runtimes.close()  # they read last names, which belong in a raw capture too
        metadata = self._metadata(end)
        metadata = metadata._replace(
            counts=metadata.counts._replace(lost=metadata.counts.lost + dropped),
            stopped_by=stopped_by,
            diagnostics=self.capture.trigger.diagnostics(),
        )
        self._bpf_cleanup.close()
        if self._raw:
            self._raw.finish(metadata)
        self.files.mount_namespaces.close()  # the flush can wait minutes for debuginfod
        result = None
        if self._makes_profile:
            result = self.pipeline.flush(self._start_ns, self._start_ns + metadata.duration_ns)
            result = result.with_metadata(metadata)
        return RecordingResult(metadata, result, self._raw.failure if self._raw else None)

    def _make_pipeline(self, inputs: PipelineInputs, mode: Mode, unwind: UnwindOptions) -> Pipeline:
        if self._saves_raw:
            from ebpfprof.rawfile.writer import RawWriter  # noqa: PLC0415 - most runs need none

            self._raw = RawWriter(inputs.files)
            inputs = self._raw.recording(inputs)
        if self._makes_profile:
            return Pipeline(inputs, mode, unwind)
        from ebpfprof.pipeline.prefetch import RawPrefetcher  # noqa: PLC0415

        return RawPrefetcher(inputs, mode.units)

    def _read_until_stopped(
        self,
        duration: float,
        requests: StopRequests | None,
        progress: Callable[[CaptureMetadata], None] | None,
    ) -> StopReason:
        running = set(self._target.pidfds)
        poller = self._bpf_cleanup.enter_context(select.epoll())
        for fd in (self.capture.ring_fd, self.capture.runtime_fd):
            poller.register(fd, select.EPOLLIN | select.EPOLLET)
        for fd in running:
            poller.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
        if requests:
            poller.register(requests.fd, select.EPOLLIN)
        # Triggers, cgroups and the whole host need `refresh` a few times a second.
        interval = PollInterval(may_idle=bool(running) and self.capture.has_only_samples)
        while (left := duration - (time.monotonic_ns() - self._start_ns) / 1e9) > 0:
            metadata = self._metadata(time.monotonic_ns())
            if self._raw:
                self._raw.checkpoint(metadata)
                if self._raw.failure and not self._makes_profile:
                    return StopReason.CUT
            if progress:
                progress(metadata)
            ready = interval.sleep(
                0 if self._feeder else left, poller.poll, self.capture.poll_sideband
            )
            if requests and requests.fd in ready and requests.take():
                return StopReason.REQUESTED
            if (running and running <= ready) or not self.capture.refresh():
                is_requested = requests and requests.take()
                return StopReason.REQUESTED if is_requested else StopReason.TARGET_EXITED
            running -= ready
            self._feeder.feed_slice(requests)
            if not self._feeder:
                self.pipeline.evictor.close_unused_files(self.files.is_mapped)
            self._adjust(interval)
            if self.capture.runtime_fd in ready:
                interval.sleep_s = AFTER_EXEC_S
        return StopReason.DURATION

    def _adjust(self, interval: PollInterval) -> None:
        hint = self.pipeline.runtimes.take_poll_hint()
        if hint.has_changed:
            interval.restart_warm_up()
        interval.after_read(not self.capture.take_activity() and hint.can_wait, hint.is_reading)

    def _feed(self, events: Iterable[Event]) -> None:
        if self._raw:
            for event in events:  # a replay needs the memory that an event reads before the event
                self.pipeline.feed((event,))
                self._raw.save(event)
        else:
            self.pipeline.feed(events)

    def _metadata(self, now: int) -> CaptureMetadata:
        pauses = self.capture.pauses
        return CaptureMetadata(
            self.options,
            self._started_at_ns,
            now - self._start_ns - pauses.total_ns(now),
            self._counts(),
            clock_start=self._start_ns,
            pauses=pauses.count,
            paused_ns=pauses.total_ns(now),
        )
