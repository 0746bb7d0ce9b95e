"""Prints the summary and writes the output files, at the end of a recording or a replay."""

from collections.abc import Callable, Iterable

from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.output_files import how_to_open, save, save_profile
from ebpfprof.cli.summary import pauses, summary
from ebpfprof.cli.terminal import is_quiet, log, warn
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.pipeline.options import PipelineResult
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.session import statistics


def deliver(
    metadata: CaptureMetadata,
    result: PipelineResult | None,
    outputs: Outputs,
    summarise: Callable[[UnwindOutcomes], Iterable[str]] | None = None,
) -> int:
    """`summarise` replaces the usual summary. Returns the exit status."""
    _never_free(result)
    unwinding = UnwindOutcomes(result.profile, result.method_stats) if result else None
    diagnostics = result.diagnostics if result else Diagnostics()
    try:
        lines = summarise(unwinding) if summarise and unwinding else summary(metadata, unwinding)
        log(*lines, *pauses(metadata), *diagnostics.lines, *metadata.diagnostics.lines)
        if is_quiet():
            warn(*(f"Warning: {loss}" for loss in statistics.loss_warnings(metadata.counts)))
    finally:  # a bug in the summary must not lose the recording
        written = save_profile(result.profile, outputs.profiles) if result else []
    log(*map(how_to_open, written))
    has_failed = written != outputs.profiles
    if outputs.stats is not None:
        has_failed |= not save(
            outputs.stats, lambda: [statistics.stats_json(metadata, unwinding, diagnostics)]
        )
    return ProfilerError.exit_status if has_failed else 0


def _never_free(result: PipelineResult | None) -> None:
    """Leaks the result: freeing a large profile at exit would add 5% to our CPU time.

    Only the garbage collector frees a cycle, and `main` prevents its final run.
    """
    cycle: list[object] = [result]
    cycle.append(cycle)
