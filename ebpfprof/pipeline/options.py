"""Every stage after the capture. Recording and replay differ only in what feeds it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ebpfprof.binary.debug_files import DebugSearch, default_search
from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.events import CaptureControl, Diagnostics, Event, FileSource, JitFiles, ProcessMemory
from ebpfprof.pipeline.builder import ProfileBuilder
from ebpfprof.pipeline.kernel_locations import KernelSource
from ebpfprof.pipeline.loop import Tally
from ebpfprof.pipeline.methods import MethodUse
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.site_names import SiteNames
from ebpfprof.process.images import Images
from ebpfprof.process.unused_files import IsMapped
from ebpfprof.profile.comments import RUN, SPAN
from ebpfprof.profile.model import Profile
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.symbolize.kernel import lines_for
from ebpfprof.syscalls import trim_malloc
from ebpfprof.unwind.outcome import METHODS
from ebpfprof.unwind.unwinder import Unwinder


class UnwindOptions(NamedTuple):
    methods: frozenset[str] = frozenset(METHODS)
    debug_dirs: Sequence[str] = ()
    with_lines: bool = True  # and with inlined frames
    tell: Callable[[str], None] = lambda line: None  # says a line to the user

    def debug_search(self) -> DebugSearch:
        return default_search(self.debug_dirs, self.tell)


class Result(NamedTuple):
    profile: Profile
    method_use: MethodUse
    diagnostics: Diagnostics  # the mode's


class Pipeline:
    def __init__(
        self,
        files: FileSource,
        control: CaptureControl | None,
        options: UnwindOptions,
        mode: Mode,
        memory: ProcessMemory | None = None,
        jit_files: JitFiles | None = None,
    ) -> None:
        self.host = RuntimeContext(memory, control, options.with_lines, jit_files)
        self._files = files
        self._images = Images(files, options.debug_search())
        unwinder = Unwinder(options.methods)
        names = SiteNames(self._images, unwinder, options.with_lines)
        self._tally = Tally(self._images, unwinder, self.host, mode, names)
        self.runtime_manager = self._tally.runtime_manager

    def feed(self, events: Iterable[Event]) -> None:
        self._tally.add_all(events)

    def close_unused_files(self, is_mapped: IsMapped) -> None:
        self._tally.close_unused_files(is_mapped)

    def failures(self) -> int:
        return self._tally.failures

    def finish(self, metadata: CaptureMetadata) -> Result:
        self.runtime_manager.close()  # they may have names and notes to add
        mode, names = self._tally.mode, self._tally.names
        diagnostics = mode.finish(metadata.clock_start, metadata.clock_start + metadata.duration_ns)
        diagnostics = diagnostics._replace(lines=[*diagnostics.lines, *self.host.notes])
        packed_counts = mode.stack_counts.take_packed_counts()
        kernel = KernelSource(self._kernel_lines_for, self._files.kernel_build_id)
        kernel.look_up_now(packed_counts)
        names.name_all()
        trim_malloc()
        builder = ProfileBuilder(packed_counts, mode, names, list(names.mappings), kernel)
        profile = Profile(
            *mode.units,
            time_ns=metadata.started_at_ns,
            duration_ns=metadata.duration_ns,
            mappings=builder.mappings(),
            samples=builder.samples,
            comments=(RUN if metadata.stopped_by is StopReason.TARGET_EXITED else SPAN,),
            losses=metadata.losses(),
        )
        return Result(profile, names.method_use, diagnostics)

    def close(self) -> None:
        self.runtime_manager.close()
        self._images.close()

    def _kernel_lines_for(self, addresses: list[int]) -> list[bytes]:
        return lines_for(self._files.kernel_symbols(addresses), addresses)
