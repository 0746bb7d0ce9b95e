"""Connects a live capture to a pipeline."""

import time
from contextlib import ExitStack, closing
from typing import Self

from ebpfprof import fs
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.live import LiveCapture
from ebpfprof.capture.memory import LiveMemory
from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import Target
from ebpfprof.capture.targets.command import LaunchedCommand
from ebpfprof.events import Mapped, ProcessEvent
from ebpfprof.fs.stalls import Timeouts
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import Mode
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.runtimes.jit.live_files import LiveJitFiles
from ebpfprof.runtimes.registry import configures_bpf


class LiveSession:
    """The base of a recording and of a continuous session.

    Making one loads BPF and checks all that can be refused, but samples nothing yet.
    """

    def __init__(
        self,
        target: Target,
        options: CaptureOptions,
        unwind: UnwindOptions,
        mode: Mode,
        *,
        is_continuous: bool = False,
    ) -> None:
        self._target = target
        self._search = search = unwind.debug_search()
        with ExitStack() as cleanup:
            if is_continuous:
                cleanup.enter_context(Timeouts.while_sampling())
            self.files = files = cleanup.enter_context(closing(HostFiles()))
            self._bpf_cleanup = cleanup.enter_context(ExitStack())
            self.jit_files = jit_files = LiveJitFiles(files.mount_namespaces, search.warn)
            self._bpf_cleanup.callback(jit_files.close)
            self.capture = capture = LiveCapture(
                target,
                options,
                files,
                search,
                self._bpf_cleanup,
                jit_files,
                mode.make_trigger,
                configures_bpf,
                is_continuous=is_continuous,
            )
            memory = LiveMemory(search.warn)
            # The pipeline defers its downloads, which a planner of probes must not.
            own_search = unwind.debug_search() if options.has_probes else search
            inputs = PipelineInputs(files, own_search, memory, jit_files, capture.control)
            self.pipeline = self._make_pipeline(inputs, mode, unwind)
            cleanup.callback(self.pipeline.close)
            self._cleanup = cleanup.pop_all()
        self.options = options._replace(loader=capture.loader)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _make_pipeline(self, inputs: PipelineInputs, mode: Mode, unwind: UnwindOptions) -> Pipeline:
        raise NotImplementedError

    def _prepare_runtimes(self) -> None:
        """Tells BPF about the target's runtimes, so that their first samples have all frames."""
        events = self.capture.initial_events()
        if isinstance(self._target, LaunchedCommand):
            events = _expected_runtime_files(self._target)
        with self.capture.attaching():
            self.pipeline.runtimes.prepare(events)

    def _counts(self) -> CaptureCounts:
        counts = self.capture.counts()
        return counts._replace(lost_events=counts.lost_events + self.pipeline.lost_events)


def _expected_runtime_files(command: LaunchedCommand) -> list[ProcessEvent]:
    """Those that a command will probably map, as if it had."""
    from ebpfprof.capture.targets import expected_files as expected  # noqa: PLC0415 - for a command

    events: list[ProcessEvent] = []
    if any(map(configures_bpf, expected.direct_needs(command.arguments))):
        for file, path in expected.expected_files(command.arguments, command.environment):
            status = fs.stat(file.fd)
            fs.close(file.fd)
            where = 0, status.st_size, 0, status.st_ino, path, status.st_dev
            events.append(Mapped(time.monotonic_ns(), command.pid, *where))
    return events
