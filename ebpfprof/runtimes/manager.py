"""The runtimes of every process, found by their files and followed through fork and exec."""

# Compiled with mypyc.

from contextlib import suppress
from importlib import import_module
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.events import Forked, Mapped, ProcessEvent
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image, Images
from ebpfprof.process.space import AddressSpace, Mapping
from ebpfprof.process.table import ProcessTable
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.registry import DETECTORS
from ebpfprof.unwind.runtime import Runtime

_NONE: Final[list[Runtime]] = []

_Key = tuple[int, str]  # the place of a runtime's sign, and its file if that tells it from others


class _ProcessRuntimes:
    def __init__(self, space: AddressSpace) -> None:
        self.space = space
        self.by_key: dict[_Key, Runtime] = {}
        self.runtimes: list[Runtime] = []

    def add(self, key: _Key, runtime: Runtime) -> None:
        self.by_key[key] = runtime
        self.runtimes = [self.by_key[each] for each in sorted(self.by_key)]


class RuntimeManager:
    def __init__(self, processes: ProcessTable, images: Images, host: RuntimeContext) -> None:
        self._images = images
        self._processes = processes
        self._host = host
        host.mappings_of = self._mappings_of
        self._households: dict[int, _ProcessRuntimes] = {}
        self._recognised: dict[Image, dict[int, Attach]] = {}

    def of(self, pid: int) -> list[Runtime]:
        household = self._households.get(pid)
        return household.runtimes if household else _NONE

    def can_wait(self) -> bool:
        return all(each.can_wait() for home in self._households.values() for each in home.runtimes)

    def follow(self, event: ProcessEvent) -> None:
        """Right after the process table."""
        space, household = self._processes.space_of(event.pid), self._households.get(event.pid)
        if household and not (household.space is space and self._processes.has(event.pid)):
            self._end(event.pid)
        if isinstance(event, Mapped):
            for runtime in self.of(event.pid):
                runtime.follow(event)
            if any(sign.fits_path(event.path) for sign in DETECTORS):
                self.detect_in(space, space.find(event.start))
        elif isinstance(event, Forked) and event.parent != event.pid:
            self._inherit(space, self._households.get(event.parent))

    def prepare(self, events: list[ProcessEvent]) -> None:
        """Before sampling starts. The events will come again in their turn."""
        for rank, sign in enumerate(DETECTORS):
            for event in events if sign.steers_bpf else ():
                if isinstance(event, Mapped) and sign.fits_path(event.path):
                    with suppress(StalledError):
                        image = self._images.behind(event, event.pid)
                        if attach := self._recognise(image).get(rank):
                            attach(self._host, event.pid, Mapping(event, event.start, event.end))

    def detect_in(self, space: AddressSpace, mapping: Mapping | None) -> None:
        if mapping is not None:
            space.image_of(mapping)
            self.meet(space)

    def meet(self, space: AddressSpace) -> bool:
        """Looks at the files that are new to a process. True if one held a new runtime."""
        before = len(self.of(space.pid))
        while space.unexamined:
            mapping, image = space.unexamined.pop()
            try:
                found = self._recognise(image)
            except StalledError:
                space.unexamined.append((mapping, image))
                raise
            for rank, attach in found.items():
                household = self._households.get(space.pid)
                key = (rank, image.path if DETECTORS[rank].is_per_file else "")
                if household is None or key not in household.by_key:
                    self._add(space, key, attach(self._host, space.pid, mapping))
        return len(self.of(space.pid)) > before

    def close(self) -> None:
        for pid in list(self._households):
            self._end(pid)

    def _recognise(self, image: Image) -> dict[int, Attach]:
        if image in self._recognised:
            return self._recognised[image]
        found: dict[int, Attach] = {}
        for rank, sign in enumerate(DETECTORS):
            try:
                if sign.fits(image):
                    module = import_module(f"ebpfprof.runtimes.{sign.module}")
                    if attach := module.recognise(image, self._host.warn):
                        found[rank] = attach
            except BadFileError as error:
                self._host.warn(f"{image.path} shows native frames only: {error}.")
        if found:
            self._recognised = {k: v for k, v in self._recognised.items() if not k.is_retired}
            self._recognised[image] = found
        image.is_plain = not found
        return found

    def _inherit(self, child: AddressSpace, parent: _ProcessRuntimes | None) -> None:
        if parent is not None:
            for key, runtime in parent.by_key.items():
                self._add(child, key, runtime.forked(child.pid))

    def _add(self, space: AddressSpace, key: _Key, runtime: Runtime | None) -> None:
        if runtime is None:
            return
        if not self._processes.has(space.pid):  # so no event would ever end it
            runtime.close()
            return
        if space.pid not in self._households:
            self._households[space.pid] = _ProcessRuntimes(space)
        self._households[space.pid].add(key, runtime)
        self._host.is_learning = self._host.is_unsettled = True

    def _mappings_of(self, pid: int) -> list[Mapped]:
        return self._processes.space_of(pid).origins()

    def _end(self, pid: int) -> None:
        for runtime in self._households.pop(pid).runtimes:
            runtime.close()
