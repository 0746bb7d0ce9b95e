"""Prints the summary and writes the output files, at the end of a recording or a replay."""

from collections.abc import Callable, Iterable
from functools import partial

from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.summary import how_to_open, pauses, summary
from ebpfprof.cli.terminal import is_quiet, log, warn
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.output import check_writable, write_elsewhere, write_whole
from ebpfprof.pipeline.options import PipelineResult
from ebpfprof.profile.formats import encoder_for
from ebpfprof.profile.model import Profile
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.report.unique_names import encode_file
from ebpfprof.session import statistics


def check(outputs: Outputs) -> None:
    """Raises now if an output could not be written later."""
    for path in outputs.profiles:
        encoder_for(path)
    for path in outputs.paths():
        check_writable(path)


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


def save_profile(profile: Profile, paths: list[str]) -> list[str]:
    """Returns the paths that were written."""
    return [path for path in paths if save(path, partial(encode_file, profile, path))]


def save(path: str, encode: Callable[[], Iterable[bytes]]) -> bool:
    """Like `write`, but falls back to a temporary folder. Returns whether `path` was written."""
    if write(path, encode()):
        return True
    if fallback := write_elsewhere(path, encode):
        warn(f"Saved it as {fallback} instead.")
    else:
        warn("Cannot save it in a temporary folder either: set TMPDIR to one that has room.")
    return False


def write(path: str, chunks: Iterable[bytes]) -> bool:
    """Logs a failure instead of raising, so that the other outputs are still written."""
    try:
        write_whole(path, chunks)
    except ProfilerError as error:
        log(f"ebpfprof: {error}")
        return False
    return True


def _never_free(result: PipelineResult | None) -> None:
    """Leaks the result: freeing a large profile at exit would add 5% to our CPU time.

    Only the garbage collector frees a cycle, and `main` prevents its final run.
    """
    cycle: list[object] = [result]
    cycle.append(cycle)
