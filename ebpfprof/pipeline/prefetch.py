"""Stands in for the tally when only a raw capture is wanted.

A runtime's frames take the process's memory, which a replay will not have. So the stacks of
such processes are walked all the same, where it takes that, and the capture keeps what is read.
"""

from collections.abc import Iterable

from ebpfprof.errors import describe_internal
from ebpfprof.events import Event, ProbeEvent, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image, Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.process.unused_files import IsMapped, UnusedFiles
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.manager import RuntimeManager
from ebpfprof.unwind.unwinder import Unwinder

_MAX_SITES = 100_000


class Rehearsal:
    def __init__(self, images: Images, host: RuntimeContext) -> None:
        self.host = host
        self._images = images
        self._unwinder = Unwinder()
        self._processes = ProcessTable(images)
        self.runtime_manager = RuntimeManager(self._processes, images, host)
        self._unused = UnusedFiles(images, self._processes)

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if isinstance(event, Sample):
                    self._walk(event)
                elif not isinstance(event, ProbeEvent):
                    self._processes.apply(event)
                    self.runtime_manager.follow(event)
            except StalledError:
                pass  # the replay finds less of the runtime's memory, and says so
            except Exception as error:
                self.host.warn(describe_internal(error))
            self._stay_within_bounds()

    def close_unused_files(self, is_mapped: IsMapped) -> None:
        self._retire(self._unused.find(is_mapped))

    def close(self) -> None:
        self.runtime_manager.close()
        self._images.close()

    def _walk(self, sample: Sample) -> None:
        self._images.now = sample.time
        runtime_manager, space = self.runtime_manager, self._processes.space_of(sample.thread.pid)
        runtime_manager.detect_in(space, space.program)
        if not all(runtime.prefetch(sample) for runtime in runtime_manager.of(space.pid)):
            self._unwinder.walk(sample, space, runtime_manager.of(space.pid))
            if runtime_manager.meet(space):
                self._unwinder.walk(sample, space, runtime_manager.of(space.pid))

    def _stay_within_bounds(self) -> None:
        if self._images.is_overfull():
            self._retire(self._images.least_recently_used()[: len(self._images) // 2 + 1])
        if len(self._unwinder.table.sites) > _MAX_SITES:
            self._unwinder.keep_only(set())

    def _retire(self, images: list[Image]) -> None:
        if images:
            for image in images:
                self._unwinder.forget(image)
            self._images.retire(images)
