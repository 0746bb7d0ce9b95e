"""A live session without an end, which is cut into windows. The agent and top use it."""

import gc
from typing import NamedTuple

from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target, have_exited
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import Mode, windowed_mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.pipeline.site_locations import WINDOWS_PER_GENERATION, WindowSymbolizer
from ebpfprof.profile.model import Profile
from ebpfprof.session.live import LiveSession
from ebpfprof.syscalls import trim_malloc

_END_OF_TIME = 1 << 62


class WindowResult(NamedTuple):
    profile: Profile  # nothing in it changes afterwards
    counts: CaptureCounts  # of this window alone
    outcomes: dict[str, int]  # the number of stacks, by how their unwinding ended


class ContinuousSession(LiveSession):
    """The caller polls `fd`, and calls `read` and `cut`. Times are on the monotonic clock."""

    def __init__(self, target: Target, options: CaptureOptions, unwind: UnwindOptions) -> None:
        super().__init__(target, options, unwind, windowed_mode_for(options), is_continuous=True)
        self.fd = self.capture.ring_fd  # edge-triggered: readable when the ring is filling
        self._window_start = self._windows = 0
        self._earlier_counts = CaptureCounts()
        self._is_stopped = False

    def start(self, at_ns: int) -> None:
        """Begins the first window, and releases a launched command."""
        self._window_start = at_ns
        self._prepare_runtimes()
        self.capture.start(at_ns)

    def read(self) -> bool:
        """Feeds the pipeline what has arrived. Returns False if the target has ended."""
        is_running = not have_exited(self._target.pidfds) and self.capture.refresh()
        self.pipeline.feed(self.capture.read())
        self.pipeline.evictor.close_unused_files(self.files.is_mapped)
        return is_running

    def cut(self, at_ns: int) -> WindowResult:
        """Ends the window at a moment that has just passed, and begins the next there."""
        start, self._window_start = self._window_start, at_ns
        self.capture.trigger.end_window(at_ns)
        self.pipeline.feed(self.capture.read())
        counts = self._take_counts()  # before the flush, which may take a while
        result = self.pipeline.flush(start, _END_OF_TIME if self._is_stopped else at_ns)
        self.files.kernel_index.end_window()
        for line in result.diagnostics.lines:
            self._search.warn(line)
        self._windows += 1
        if self._windows % WINDOWS_PER_GENERATION == 0:
            self.capture.reconcile(self.pipeline.processes.sizes())

        profile = result.profile._replace(duration_ns=at_ns - start, losses=counts.losses())
        if self.options.perf_event.is_clock:
            profile = profile._replace(period=self.options.interval_ns)
        if self.options.has_sampler:  # BPF's count includes samples of the next window
            counts = counts._replace(taken=sum(result.outcomes.values()) + counts.lost)
        return WindowResult(profile, counts, result.outcomes)

    def stop(self) -> None:
        """The next cut is the last, and takes all the samples that are left."""
        self._is_stopped = True
        self.capture.stop_sampling()

    def set_frequency(self, hertz: int) -> None:
        """Each sample carries its own weight, so a window may hold several rates."""
        if hertz != self.options.frequency:
            self.options = self.options._replace(frequency=hertz)
            self.capture.set_rate(self.options)

    def drop_caches(self) -> None:
        """Frees all that can be read again. Call it right after a cut."""
        self.pipeline.evictor.drop_caches()
        self.files.kernel_index.clear()
        gc.collect()
        trim_malloc()

    def _make_pipeline(self, inputs: PipelineInputs, mode: Mode, unwind: UnwindOptions) -> Pipeline:
        inputs = inputs._replace(kallsyms_lines=self.files.kernel_index.lines_for)
        return Pipeline(inputs, mode, unwind, WindowSymbolizer)

    def _take_counts(self) -> CaptureCounts:
        before, now = self._earlier_counts, self._counts()
        self._earlier_counts = now
        return CaptureCounts(*(new - old for new, old in zip(now, before, strict=True)))
