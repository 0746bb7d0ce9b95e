"""What a pipeline is given, and what it returns."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ebpfprof.binary.debug_files import DebugSearch, default_search
from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.events import CaptureControl, Diagnostics, FileSource, JitFiles, ProcessMemory
from ebpfprof.pipeline.method_stats import UnwindMethodStats
from ebpfprof.profile.conventions import RUN, SPAN
from ebpfprof.profile.model import Profile
from ebpfprof.unwind.outcome import METHODS


class UnwindOptions(NamedTuple):
    methods: frozenset[str] = frozenset(METHODS)
    debug_dirs: Sequence[str] = ()
    with_lines: bool = True  # and with inlined frames
    log: Callable[[str], None] = lambda line: None  # shows the user a warning

    def debug_search(self) -> DebugSearch:
        return default_search(self.debug_dirs, self.log)


class PipelineInputs(NamedTuple):
    """What the pipeline reads besides events, from the live host or from a raw capture."""

    files: FileSource
    search: DebugSearch
    memory: ProcessMemory | None = None
    jit_files: JitFiles | None = None
    control: CaptureControl | None = None  # a replay has none
    # The lines of /proc/kallsyms for some addresses, where that is cheaper than through `files`.
    kallsyms_lines: Callable[[list[int]], list[bytes]] | None = None


class PipelineResult(NamedTuple):
    profile: Profile
    method_stats: UnwindMethodStats
    diagnostics: Diagnostics  # of the mode and the runtimes
    outcomes: dict[str, int]  # the number of stacks, by how their unwinding ended

    def with_metadata(self, metadata: CaptureMetadata) -> "PipelineResult":
        """Adds the times and losses of a whole capture to the profile."""
        profile = self.profile._replace(
            time_ns=metadata.started_at_ns,
            duration_ns=metadata.duration_ns,
            comments=(RUN if metadata.stopped_by is StopReason.TARGET_EXITED else SPAN,),
            losses=metadata.losses(),
        )
        return self._replace(profile=profile)
