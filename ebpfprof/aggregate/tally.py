"""The per-sample path: follow the address spaces, walk, weigh."""

from collections.abc import Iterable
from typing import Final

from ebpfprof.aggregate.book import Mode, Stack
from ebpfprof.aggregate.site_names import SiteNames
from ebpfprof.aggregate.steer import steer
from ebpfprof.events import Event, Exited, Note, Sample
from ebpfprof.native import i64
from ebpfprof.process.images import Image, Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.runtimes.host import Host
from ebpfprof.runtimes.residents import Residents
from ebpfprof.unwind.walk import Unwinder

# These go by the events' own clock, so that a replay does just what the recording did.
_SWEEP_INTERVAL_NS: Final = 1_000_000_000
_BURDEN_BORNE_NS: Final = 10_000_000_000
_MAX_EXITED: Final = 4096
_LATEST_NS: Final = 1 << 62  # a damaged capture may hold any time


class Tally:
    def __init__(
        self,
        images: Images,
        unwinder: Unwinder,
        host: Host,
        mode: Mode,
        names: SiteNames,
    ) -> None:
        self.mode = mode
        self.names = names
        self._images = images
        self._unwinder = unwinder
        self._steering = host.steering
        self.processes = ProcessTable(images)
        self.residents = Residents(self.processes, images, host)
        self._exited: set[int] = set()  # threads, since the last sweep
        self._sweep_due: i64 = 0
        self._retirement_due: i64 = 0

    def add_all(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Sample):
                self._add(event)
            elif isinstance(event, Note):
                self.mode.note(event)
            else:
                self.processes.apply(event)
                self.residents.follow(event)
                self.mode.follow(event)
                if isinstance(event, Exited):
                    self._exited.add(event.tid)
                    if len(self._exited) >= _MAX_EXITED:
                        self._enter_the_ended()

    def _add(self, sample: Sample) -> None:
        images = self._images
        images.now = sample.time
        space = self.processes.space_of(sample.thread.pid)
        walk = self._unwinder.walk(sample, space, self.residents.of(space.pid))
        if space.unmet and self.residents.meet(space):
            walk = self._unwinder.walk(sample, space, self.residents.of(space.pid))
        if walk.sites and self._steering is not None:
            steer(self._steering, sample, walk)

        owner = (sample.thread, space.executable, space.cgroup)
        stack = Stack(owner, sample.kernel_stack, walk.sites, walk.outcome, walk.last_sp)
        self.mode.take(sample, stack)

        if images.is_overfull():
            self._retire_the_least_used()
        if sample.time >= self._sweep_due:
            self.sweep(sample.time)

    def sweep(self, now: i64) -> None:
        self._sweep_due = min(now, _LATEST_NS) + _SWEEP_INTERVAL_NS
        self._enter_the_ended()
        if now >= self._retirement_due:
            self._retirement_due = min(now, _LATEST_NS) + _BURDEN_BORNE_NS
            self._images.weigh_anew()
            self._retire_burdens(max(now, 0) - _BURDEN_BORNE_NS)

    def _retire_burdens(self, idle_since: i64) -> None:
        in_use = self.processes.images_in_use()
        idle = [image for image in self._images.least_lately_used() if image.used_at < idle_since]
        self.retire([i for i in idle if i not in in_use and self._images.is_a_burden(i)])

    def _retire_the_least_used(self) -> None:
        self.retire(self._images.least_lately_used()[: len(self._images) // 8 + 1])

    def retire(self, images: list[Image]) -> None:
        if images:
            for image in images:
                self.names.name(image)
            self._images.retire(images)

    def _enter_the_ended(self) -> None:
        self.mode.book.pack_the_ended(self._exited, self.processes)
        self._exited.clear()
