"""The pipeline of a recording that writes only a raw capture."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.events import Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import read_i64_le
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import Mode, SampleTypes
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.pipeline.site_locations import SiteSymbolizer
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace
from ebpfprof.runtimes.registry import GENERATED_CODE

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
            runtimes = self.runtimes.of(space.pid)
            has_all = all(runtime.prefetch(sample) for runtime in runtimes)
            if not has_all or (runtimes and _is_in_generated_code(sample, space)):
                self._unwind(sample, space, runtimes)
        self.evictor.after_sample(sample.time)
        if len(self.unwinder.table.sites) > _MAX_SITES:
            self.unwinder.keep_only(set())


def _is_in_generated_code(sample: Sample, space: AddressSpace) -> bool:
    arch = BY_ELF_MACHINE.get(sample.machine)
    mapping = space.find(read_i64_le(sample.registers, 8 * arch.pc)) if arch else None
    return mapping is not None and GENERATED_CODE.search(mapping.origin.path) is not None


class _NoSymbolizer(SiteSymbolizer):
    def release(self, image: Image) -> None:
        self._unwinder.forget(image)
