"""A live recording without an end, which is cut into windows."""

import gc
from contextlib import ExitStack, closing
from typing import NamedTuple, Self

from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.live import LiveCapture
from ebpfprof.capture.memory import LiveMemory
from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target, have_exited
from ebpfprof.fs.stalls import Timeouts
from ebpfprof.pipeline.kernel_locations import KernelSource
from ebpfprof.pipeline.mode import windowed_mode_for
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.pipeline.windows import Windows
from ebpfprof.process.images import Images
from ebpfprof.profile.model import Profile
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.syscalls import trim_malloc
from ebpfprof.unwind.unwinder import Unwinder

_END_OF_TIME = 1 << 62


class Cut(NamedTuple):
    profile: Profile  # nothing in it changes afterwards
    counts: CaptureCounts  # of this window alone
    outcomes: dict[str, int]  # stacks, by how their walks ended


class ContinuousSession:
    """Once it is made, all that could be refused has been granted. Times are monotonic."""

    def __init__(self, target: Target, options: CaptureOptions, unwind: UnwindOptions) -> None:
        self._mode = windowed_mode_for(options)
        self._search = search = unwind.debug_search()
        with ExitStack() as cleanup:
            cleanup.enter_context(Timeouts.while_sampling())
            self._files = files = cleanup.enter_context(closing(HostFiles()))
            self._capture = LiveCapture(target, options, files, search, cleanup, is_continuous=True)
            images = cleanup.enter_context(closing(Images(files, search)))
            self._host = RuntimeContext(
                LiveMemory(search.warn),
                self._capture.control,
                unwind.with_lines,
                self._capture.jit_files,
            )
            self._windows = Windows(images, Unwinder(unwind.methods), self._host, self._mode)
            cleanup.callback(self._windows.close)
            self._cleanup = cleanup.pop_all()
        self._kernel_index = files.kernel_index
        self._kernel = KernelSource(files.kernel_index.lines_for, files.kernel_build_id)
        self.options = options._replace(loader=self._capture.loader)
        self.fd = self._capture.ring_fd  # edge-triggered: readable when the ring is filling
        self._pidfds = target.pidfds
        self._window_start = 0
        self._counted = CaptureCounts()  # in earlier windows
        self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self, at_ns: int) -> None:
        """Begins the first window, and releases a launched command."""
        self._window_start = at_ns
        self._windows.tally.runtime_manager.prepare(self._capture.first_events())
        self._capture.start(at_ns)

    def read(self) -> bool:
        """Reads what has come. False if the target has ended."""
        is_running = not have_exited(self._pidfds) and self._capture.refresh()
        self._read()
        self._windows.tally.close_unused_files(self._files.is_mapped)
        return is_running

    def cut(self, at_ns: int) -> Cut:
        """Ends the window at a moment that has just passed, and begins the next there."""
        self._capture.trigger.end_window(at_ns)
        self._read()
        counts = self._take_counts()  # before the naming, which may take a while
        self._mode.cut(_END_OF_TIME if self._is_stopped else at_ns)
        builder = self._windows.cut(self._kernel, at_ns)
        self._kernel_index.end_window()
        for note in self._host.notes:
            self._search.warn(note)
        self._capture.review(self._windows.processes_to_review())
        duration_ns, self._window_start = at_ns - self._window_start, at_ns
        units = self._mode.units
        if self.options.perf_event.is_clock:
            units = units._replace(period=self.options.interval_ns)
        profile = Profile(*units, 0, duration_ns, builder.mappings(), builder.samples)
        profile = profile._replace(losses=counts.losses())
        if self.options.has_sampler:  # BPF's count has run on past the cut
            counts = counts._replace(taken=sum(builder.outcomes.values()) + counts.lost)
        return Cut(profile, counts, builder.outcomes)

    def stop(self) -> None:
        """The next cut is the last, and takes all the samples that are left."""
        self._is_stopped = True
        self._capture.stop_sampling()

    def set_frequency(self, hertz: int) -> None:
        """Each sample carries its own weight, so a window may hold several rates."""
        if hertz != self.options.frequency:
            self.options = self.options._replace(frequency=hertz)
            self._capture.set_rate(self.options)

    def drop_caches(self) -> None:
        """Right after a cut. What is needed again is found again."""
        self._windows.shed()
        self._kernel_index.clear()
        gc.collect()
        trim_malloc()

    def _read(self) -> None:
        self._windows.tally.add_all(self._capture.read())

    def _take_counts(self) -> CaptureCounts:
        before, now = self._counted, self._capture.counts()
        self._counted = now._replace(lost_events=now.lost_events + self._windows.tally.failures)
        return CaptureCounts(*(new - old for new, old in zip(self._counted, before, strict=True)))
