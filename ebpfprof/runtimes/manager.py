"""Detects the runtimes of each process, and follows them through fork, exec and exit."""

# Compiled with mypyc.

from collections.abc import Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from ebpfprof.binary.elf import BadFileError
from ebpfprof.events import Forked, Mapped, ProcessEvent
from ebpfprof.fs.stalls import StalledError
from ebpfprof.process.images import Image, Images
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.process.table import ProcessTable, put_bounded
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.registry import DETECTORS, Detector
from ebpfprof.unwind.runtime import Runtime

_NO_RUNTIMES: Final[list[Runtime]] = []
_MAX_PATHS: Final = 1024

_Key = tuple[int, str]  # a detector's index, and the file's path if it is per file


class PollHint(NamedTuple):
    """How soon the runtimes need the next samples, judged by what happened since the last hint."""

    has_changed: bool  # a runtime was detected, or has freed code or classes
    is_reading: bool  # a runtime is still reading data that will be lost when its process exits
    can_wait: bool  # samples give the same result if they are processed a second later


class _ProcessRuntimes:
    def __init__(self, space: AddressSpace) -> None:
        self.space = space
        self.by_key: dict[_Key, Runtime] = {}
        self.origins: dict[_Key, Mapped] = {}  # the mappings in which they were detected
        self.runtimes: list[Runtime] = []  # in the order of the detectors

    def add(self, key: _Key, runtime: Runtime, origin: Mapped) -> None:
        self.by_key[key], self.origins[key] = runtime, origin
        self.runtimes = [self.by_key[each] for each in sorted(self.by_key)]


class RuntimeManager:
    def __init__(
        self,
        processes: ProcessTable,
        images: Images,
        context: RuntimeContext,
        detectors: Sequence[Detector] = DETECTORS,
    ) -> None:
        self._detectors = detectors
        self._processes = processes
        self._images = images
        self._context = context
        self._by_pid: dict[int, _ProcessRuntimes] = {}
        self._detected: dict[Image, dict[int, Attach]] = {}  # by the detector's index
        self._path_matches: dict[str, bool] = {}

    def of(self, pid: int) -> list[Runtime]:
        process = self._by_pid.get(pid)
        return process.runtimes if process else _NO_RUNTIMES

    def prepare(self, events: list[ProcessEvent]) -> None:
        """Configures BPF before sampling starts. The events must still be fed in later."""
        for index, detector in enumerate(self._detectors):
            for event in events if detector.configures_bpf else ():
                if isinstance(event, Mapped) and detector.matches_path(event.path):
                    with suppress(StalledError):
                        image = self._images.image_for(event, event.pid)
                        if attach := self._detect_in_image(image).get(index):
                            space = self._processes.space_of(event.pid)
                            attach(self._context, space, CodeMapping(event, event.start, event.end))

    def on_process_event(self, event: ProcessEvent) -> None:
        """Call it after the process table has applied the event. May raise StalledError."""
        space, process = self._processes.space_of(event.pid), self._by_pid.get(event.pid)
        if process and not (process.space is space and self._processes.has(event.pid)):
            self._close_process(event.pid)
        if isinstance(event, Mapped):
            for runtime in self.of(event.pid):
                runtime.on_mapped(event)
            if self._is_runtime_path(event.path):
                self._follow_reload(space, event)
                self.detect_in(space, space.find(event.start))
        elif isinstance(event, Forked) and event.parent != event.pid:
            self._inherit(space, self._by_pid.get(event.parent))

    def detect(self, space: AddressSpace) -> bool:
        """Examines the images that are new to a process. True if that has added a runtime."""
        count = len(self.of(space.pid))
        while space.images_to_detect:
            mapping, image = space.images_to_detect.pop()
            try:
                found = self._detect_in_image(image)
            except StalledError:
                space.images_to_detect.append((mapping, image))
                raise
            for index, attach in found.items():
                process = self._by_pid.get(space.pid)
                key = (index, image.path if self._detectors[index].is_per_file else "")
                if process is None or key not in process.by_key:
                    self._add(space, key, attach(self._context, space, mapping), mapping.origin)
        return len(self.of(space.pid)) > count

    def detect_in(self, space: AddressSpace, mapping: CodeMapping | None) -> None:
        """Opens and examines a mapping's image, without waiting for a stack trace to reach it."""
        if mapping is not None:
            space.image_of(mapping)
            self.detect(space)

    def take_poll_hint(self) -> PollHint:
        has_changed, is_reading = self._context.take_activity()
        can_wait = all(each.can_wait() for pid in self._by_pid for each in self.of(pid))
        return PollHint(has_changed, is_reading, can_wait)

    def close(self) -> None:
        for pid in list(self._by_pid):
            self._close_process(pid)

    def _follow_reload(self, space: AddressSpace, mapped: Mapped) -> None:
        """After dlclose and dlopen, a runtime starts again at another address."""
        process, mapping = self._by_pid.get(space.pid), space.find(mapped.start)
        if process is None or mapping is None or not mapped.inode:
            return
        for key, old in list(process.origins.items()):
            if _is_same_segment(old, mapped) and old.start != mapped.start:
                attach = self._detect_in_image(space.image_of(mapping)).get(key[0])
                if attach and self._detectors[key[0]].configures_bpf:
                    process.by_key[key].close()
                    self._add(space, key, attach(self._context, space, mapping), mapped)

    def _is_runtime_path(self, path: str) -> bool:
        """Cached, since every new process maps the same few files."""
        matches = self._path_matches.get(path)
        if matches is None:
            matches = any(detector.matches_path(path) for detector in self._detectors)
            put_bounded(self._path_matches, path, matches, _MAX_PATHS)
        return matches

    def _detect_in_image(self, image: Image) -> dict[int, Attach]:
        if image in self._detected:
            return self._detected[image]
        found: dict[int, Attach] = {}
        warn = self._context.warn
        for index, detector in enumerate(self._detectors):
            try:
                if detector.matches(image) and (attach := detector.load().detect(image, warn)):
                    found[index] = attach
            except BadFileError as error:
                warn(f"{image.path} shows native frames only: {error}.")
        if found:
            self._detected = {k: v for k, v in self._detected.items() if not k.is_retired}
            self._detected[image] = found
        image.has_no_runtime = not found
        return found

    def _inherit(self, child: AddressSpace, parent: _ProcessRuntimes | None) -> None:
        if parent is not None:
            for key, runtime in parent.by_key.items():
                if inherited := runtime.forked(child.pid):
                    self._add(child, key, inherited, parent.origins[key])

    def _add(self, space: AddressSpace, key: _Key, runtime: Runtime, origin: Mapped) -> None:
        if not self._processes.has(space.pid):  # no event would ever close it
            runtime.close()
            return
        if space.pid not in self._by_pid:
            self._by_pid[space.pid] = _ProcessRuntimes(space)
        self._by_pid[space.pid].add(key, runtime, origin)
        self._context.report_change()
        self._context.report_read()

    def _close_process(self, pid: int) -> None:
        for runtime in self._by_pid.pop(pid).runtimes:
            runtime.close()


def _is_same_segment(one: Mapped, other: Mapped) -> bool:
    has_same_size = one.end - one.start == other.end - other.start
    return has_same_size and (one.path, one.file_offset) == (other.path, other.file_offset)
