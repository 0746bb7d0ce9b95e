"""Ends a recording or a replay: says the summary and writes the files."""

from collections.abc import Callable, Iterable
from functools import partial

from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.summary import how_to_open, losses, pauses, summary
from ebpfprof.cli.terminal import is_quiet, log, warn
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.output import check_writable, write_elsewhere, write_whole
from ebpfprof.pipeline.options import Result
from ebpfprof.profile.formats import encoder_for
from ebpfprof.report.encoding import encoded
from ebpfprof.report.endings import Endings
from ebpfprof.session import statistics


def check(outputs: Outputs) -> None:
    for path in outputs.profiles:
        encoder_for(path)
        check_writable(path)
    if outputs.stats is not None:
        check_writable(outputs.stats)


def deliver(
    metadata: CaptureMetadata,
    result: Result | None,
    outputs: Outputs,
    summarise: Callable[[Endings], Iterable[str]] | None = None,
) -> int:
    """Returns the exit status."""
    _never_free(result)
    endings = Endings(result.profile, result.method_use) if result else None
    diagnostics = result.diagnostics if result else Diagnostics()
    if endings and metadata.options.mode == "heap":
        from ebpfprof.cli.heap_summary import heap_summary  # noqa: PLC0415

        summarise = partial(heap_summary, metadata)
    files = [(path, partial(encoded, result.profile, path)) for path in outputs.profiles if result]
    try:
        lines = summarise(endings) if summarise and endings else summary(metadata, endings)
        log(*lines, *pauses(metadata), *diagnostics.lines, *metadata.diagnostics.lines)
        if is_quiet():
            warn(*(f"Warning: {loss}" for loss in losses(metadata.counts)))
    finally:  # a fault in the summary must not cost the recording
        written = [path for path, encode in files if save(path, encode)]
    log(*map(how_to_open, written))
    has_failed = written != outputs.profiles
    if outputs.stats is not None:
        has_failed |= not save(
            outputs.stats, lambda: [statistics.encode(metadata, endings, diagnostics)]
        )
    return ProfilerError.exit_status if has_failed else 0


def save(path: str, encode: Callable[[], Iterable[bytes]]) -> bool:
    """For what cannot be made again. False if it has gone elsewhere, or nowhere."""
    if write(path, encode()):
        return True
    if fallback := write_elsewhere(path, encode):
        warn(f"Saved it as {fallback} instead.")
    else:
        warn("No temporary folder could take it either: set TMPDIR to one that has room.")
    return False


def write(path: str, chunks: Iterable[bytes]) -> bool:
    """One full disk must not cost the other outputs."""
    try:
        write_whole(path, chunks)
    except ProfilerError as error:
        log(f"ebpfprof: {error}")
        return False
    return True


def _never_free(result: Result | None) -> None:
    """We are about to exit, and freeing a large profile would add a twentieth to our CPU time.

    Nothing frees a cycle but the collector, which `main` keeps from a last round.
    """
    cycle: list[object] = [result]
    cycle.append(cycle)
