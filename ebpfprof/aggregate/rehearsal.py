"""Stands in for the tally when only a raw capture is wanted.

A runtime's frames take the process's memory, which a replay will not have. So the stacks of
such processes are walked all the same, where it takes that, and the capture keeps what is read.
"""

from collections.abc import Iterable

from ebpfprof.errors import describe_internal
from ebpfprof.events import Event, Note, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image, Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.process.unused_files import IsMapped, UnusedFiles
from ebpfprof.runtimes.host import Host
from ebpfprof.runtimes.residents import Residents
from ebpfprof.unwind.walk import Unwinder

_MAX_SITES = 100_000


class Rehearsal:
    def __init__(self, images: Images, host: Host) -> None:
        self.host = host
        self._images = images
        self._unwinder = Unwinder()
        self._processes = ProcessTable(images)
        self.residents = Residents(self._processes, images, host)
        self._unused = UnusedFiles(images, self._processes)

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if isinstance(event, Sample):
                    self._walk(event)
                elif not isinstance(event, Note):
                    self._processes.apply(event)
                    self.residents.follow(event)
            except StalledError:
                pass  # the replay finds less of the runtime's memory, and says so
            except Exception as error:
                self.host.note(describe_internal(error))
            self._stay_within_bounds()

    def close_unused_files(self, is_mapped: IsMapped) -> None:
        self._retire(self._unused.find(is_mapped))

    def close(self) -> None:
        self.residents.close()
        self._images.close()

    def _walk(self, sample: Sample) -> None:
        self._images.now = sample.time
        residents, space = self.residents, self._processes.space_of(sample.thread.pid)
        residents.look_into(space, space.program)
        if not all(runtime.rehearse(sample) for runtime in residents.of(space.pid)):
            self._unwinder.walk(sample, space, residents.of(space.pid))
            if residents.meet(space):
                self._unwinder.walk(sample, space, residents.of(space.pid))

    def _stay_within_bounds(self) -> None:
        if self._images.is_overfull():
            self._retire(self._images.least_lately_used()[: len(self._images) // 2 + 1])
        if len(self._unwinder.table.sites) > _MAX_SITES:
            self._unwinder.keep_only(set())

    def _retire(self, images: list[Image]) -> None:
        if images:
            for image in images:
                self._unwinder.forget(image)
            self._images.retire(images)
