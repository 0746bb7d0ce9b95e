"""The pipeline of a recording that writes only a raw capture."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.events import Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import Mode, SampleTypes
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.pipeline.site_locations import SiteSymbolizer
from ebpfprof.process.images import Image

_MAX_SITES: Final = 100_000


class RawPrefetcher(Pipeline):
    """Counts nothing, and unwinds only to read the memory that a replay will need.

    A runtime's frames are named from its process's memory, which is gone by the replay.
    """

    def __init__(self, inputs: PipelineInputs, units: SampleTypes) -> None:
        inputs = inputs._replace(search=DebugSearch())
        super().__init__(inputs, Mode(units), UnwindOptions(), _NoSymbolizer)
        self._control = None  # learn no stack tops: a replay with other files may unwind further

    def _on_sample(self, sample: Sample) -> None:
        self.images.now = sample.time
        space = self.processes.space_of(sample.thread.pid)
        with suppress(StalledError):  # the replay finds less memory, and reports that
            self.runtimes.detect_in(space, space.program)
            if not all(runtime.prefetch(sample) for runtime in self.runtimes.of(space.pid)):
                self._unwind(sample, space, self.runtimes.of(space.pid))
        self.evictor.after_sample(sample.time)
        if len(self.unwinder.table.sites) > _MAX_SITES:
            self.unwinder.keep_only(set())


class _NoSymbolizer(SiteSymbolizer):
    def release(self, image: Image) -> None:
        self._unwinder.forget(image)
