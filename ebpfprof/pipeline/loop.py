"""Turns events into a profile.

    events ──► process ──► unwind ──► mode ──► symbolize ──► profile
               └───────── feed ──────────┘     └────── flush ──────┘

A recording or a replay flushes once. The agent and top flush at the end of each window.
"""

# Compiled with mypyc.

from collections.abc import Iterable
from contextlib import suppress

from ebpfprof.errors import describe_internal
from ebpfprof.events import Event, Exited, ProbeEvent, ProcessEvent, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.pipeline.builder import ProfileBuilder
from ebpfprof.pipeline.counts import StackTrace
from ebpfprof.pipeline.eviction import Evictor
from ebpfprof.pipeline.kernel_locations import KernelSymbolizer
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.options import PipelineInputs, PipelineResult, UnwindOptions
from ebpfprof.pipeline.site_locations import SiteSymbolizer
from ebpfprof.pipeline.stack_tops import update_stack_top
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.process.table import ProcessTable
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.manager import RuntimeManager
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.unwinder import Unwinder, UnwindResult


class Pipeline:
    def __init__(
        self,
        inputs: PipelineInputs,
        mode: Mode,
        options: UnwindOptions,
        symbolizer_type: type[SiteSymbolizer] = SiteSymbolizer,
    ) -> None:
        self.lost_events = 0  # to internal errors
        self.mode = mode
        self._control = inputs.control
        self.images = images = Images(inputs.files, inputs.search, read_runtime_table)
        self.processes = ProcessTable(images)
        self.context = RuntimeContext(
            inputs.memory, inputs.control, options.with_lines, inputs.jit_files
        )
        self.runtimes = RuntimeManager(self.processes, images, self.context)
        self.unwinder = Unwinder(options.methods)
        self.symbolizer = symbolizer_type(images, self.unwinder, options.with_lines)
        self._kernel_symbolizer = KernelSymbolizer(inputs.files, inputs.kallsyms_lines)
        self.evictor = Evictor(images, self.processes, self.symbolizer, mode.stack_counts)

    def feed(self, events: Iterable[Event]) -> None:
        """Takes events in time order. An exception costs only the event that raised it."""
        for event in events:
            try:
                if isinstance(event, Sample):
                    self._on_sample(event)
                elif isinstance(event, ProbeEvent):
                    self.mode.on_probe_event(event)
                else:
                    self._on_process_event(event)
            except Exception as error:
                self.lost_events += 1
                self.images.warn(describe_internal(error))

    def flush(self, start_ns: int, end_ns: int) -> PipelineResult:
        """Returns what was counted since the last flush. The times are on the events' clock."""
        mode, symbolizer = self.mode, self.symbolizer
        diagnostics = mode.flush(start_ns, end_ns)
        counts = mode.stack_counts.take()
        # The kernel comes first, since its code can change while user code is symbolized.
        kernel = self._kernel_symbolizer.symbolize(counts)
        mappings = symbolizer.symbolize(counts, mode.open_stacks())
        builder = ProfileBuilder(counts, mode, symbolizer, kernel)
        self.evictor.after_flush(end_ns)
        return PipelineResult(
            builder.profile(mappings),
            symbolizer.method_stats,
            diagnostics._replace(lines=[*diagnostics.lines, *self.context.warnings()]),
            builder.outcomes,
        )

    def close(self) -> None:
        self.runtimes.close()
        self.symbolizer.close()
        self.images.close()

    def _on_sample(self, sample: Sample) -> None:
        self.images.now = sample.time
        space = self.processes.space_of(sample.thread.pid)
        walk = self._unwind(sample, space)
        identity = (sample.thread, space.executable, space.cgroup)
        stack = StackTrace(identity, sample.kernel_stack, walk.sites, walk.outcome, walk.last_sp)
        stack.has_root = walk.has_root()
        self.mode.on_sample(sample, stack)
        self.evictor.after_sample(sample.time)

    def _unwind(self, sample: Sample, space: AddressSpace) -> UnwindResult:
        """Never raises, so that a sample that cannot be unwound keeps its weight."""
        sites = b""
        try:
            walk = self.unwinder.walk(sample, space, self.runtimes.of(space.pid))
            if space.images_to_detect:  # the walk went through files that may hold a runtime
                sites = walk.sites
                if self.runtimes.detect(space):
                    walk = self.unwinder.walk(sample, space, self.runtimes.of(space.pid))
        except StalledError:
            return UnwindResult(sites, Outcome.FILE_STALLED, 0, 0)
        except Exception as error:
            self.images.warn(describe_internal(error))
            return UnwindResult(sites, Outcome.INTERNAL_ERROR, 0, 0)
        if walk.sites and self._control is not None:
            update_stack_top(self._control, sample, walk)
        return walk

    def _on_process_event(self, event: ProcessEvent) -> None:
        self.processes.apply(event)
        self.mode.on_process_event(event)
        with suppress(StalledError):  # the file is examined again at its first sample
            self.runtimes.on_process_event(event)
        if isinstance(event, Exited):
            self.evictor.after_exit(event.tid)
