"""Turns events into a profile.

    events ──► process ──► unwind ──► mode ──► symbolize ──► profile
               └───────── feed ──────────┘     └────── flush ──────┘

A recording or a replay flushes once. The agent and top flush at the end of each window.
"""

# Compiled with mypyc.

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from ebpfprof.errors import describe_internal
from ebpfprof.events import Event, ProbeEvent, ProcessEvent, Sample
from ebpfprof.fs.stalls import StalledError
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.pipeline.builder import ProfileBuilder
from ebpfprof.pipeline.copy_hints import update_copy_hints
from ebpfprof.pipeline.counts import RuntimeLabels, StackOwner, StackTrace
from ebpfprof.pipeline.eviction import Evictor
from ebpfprof.pipeline.kernel_locations import KernelSymbolizer
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.options import PipelineInputs, PipelineResult, UnwindOptions
from ebpfprof.pipeline.site_locations import SiteSymbolizer
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.process.table import ProcessTable, put_bounded
from ebpfprof.profile.stack_tree import EMPTY
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.manager import RuntimeManager
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.unwinder import Unwinder, UnwindResult

_MAX_KNOWN_THREADS: Final = 1 << 12
_MAX_LABEL_SETS: Final = 16  # of one thread


class _KnownThread:
    """What all samples of a thread share, until any process changes."""

    def __init__(
        self, owner: StackOwner, space: AddressSpace, runtimes: list[Runtime], changes: i64
    ) -> None:
        self.owner = owner
        self.space = space
        self.runtimes = runtimes
        self.changes = changes
        self._labelled: dict[RuntimeLabels, StackOwner] = {}

    def owner_of(self, sample: Sample) -> StackOwner:
        """With the labels that the runtimes give a sample that they have just seen."""
        owner = self.owner
        for runtime in self.runtimes:
            if labels := runtime.labels_of(sample):
                labels = owner.added + labels if owner.added else labels
                if labels not in self._labelled:
                    labelled = StackOwner(owner.thread, owner.executable, owner.cgroup, labels)
                    put_bounded(self._labelled, labels, labelled, _MAX_LABEL_SETS)
                owner = self._labelled[labels]
        return owner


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
        self.evictor = Evictor(images, self.processes, self.symbolizer)
        self._threads: IntMap[_KnownThread] = IntMap()  # by thread id
        self._changes: i64 = 0  # of processes and their runtimes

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
        open_stacks = mode.open_stacks()
        counts = mode.stack_counts.take(open_stacks)
        self.unwinder.forget_walks()  # they refer to the old counts
        # The kernel comes first, since its code can change while user code is symbolized.
        kernel = self._kernel_symbolizer.symbolize(counts)
        mappings = symbolizer.symbolize(counts, open_stacks)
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
        thread = self._thread_of(sample)
        walk = self._unwind(sample, thread.space, thread.runtimes)
        tree = self.mode.stack_counts.table.tree
        node = walk.frames.node_in(tree) if walk.frames else i64(EMPTY)
        stack = StackTrace(thread.owner_of(sample), walk.outcome, sample.kernel_stack, tree, node)
        stack.last_sp, stack.has_root = walk.last_sp, walk.has_root()
        self.mode.on_sample(sample, stack)
        self.evictor.after_sample(sample.time)

    def _thread_of(self, sample: Sample) -> _KnownThread:
        thread = sample.thread
        known = self._threads.get(thread.tid)
        if known is None or known.owner.thread is not thread or known.changes != self._changes:
            if self._threads.count == _MAX_KNOWN_THREADS:
                self._threads = IntMap()
            space = self.processes.space_of(thread.pid)
            owner = StackOwner(thread, space.executable, space.cgroup)
            known = _KnownThread(owner, space, self.runtimes.of(thread.pid), self._changes)
            self._threads.put(thread.tid, known)
        return known

    def _unwind(self, sample: Sample, space: AddressSpace, runtimes: list[Runtime]) -> UnwindResult:
        """Never raises, so that a sample that cannot be unwound keeps its weight."""
        frames: FrameList | None = None
        try:
            walk = self.unwinder.walk(sample, space, runtimes)
            if space.images_to_detect:  # the walk went through files that may hold a runtime
                frames = walk.frames
                self._changes += 1
                if self.runtimes.detect(space):
                    walk = self.unwinder.walk(sample, space, self.runtimes.of(space.pid))
        except StalledError:
            return UnwindResult(frames, Outcome.FILE_STALLED)
        except Exception as error:
            self.images.warn(describe_internal(error))
            return UnwindResult(frames, Outcome.INTERNAL_ERROR)
        if walk.depth() and self._control is not None:
            update_copy_hints(self._control, sample, walk)
        return walk

    def _on_process_event(self, event: ProcessEvent) -> None:
        self._changes += 1
        self.processes.apply(event)
        self.mode.on_process_event(event)
        with suppress(StalledError):  # the file is examined again at its first sample
            self.runtimes.on_process_event(event)
