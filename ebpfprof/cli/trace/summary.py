"""What is said when a trace ends."""

from collections.abc import Iterator

from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.cli.summary import completeness, losses
from ebpfprof.modes.trace.results import Times
from ebpfprof.report import calls
from ebpfprof.report.endings import Endings
from ebpfprof.uprobes.planning.points import Traced


def trace_summary(
    metadata: CaptureMetadata, endings: Endings, traced: list[Traced], times: dict[Traced, Times]
) -> Iterator[str]:
    count, probed = endings.outcomes.total(), sum(not function.refusal for function in traced)
    yield (
        f"{f'{count:,}' if count else 'No'} {'call' if count == 1 else 'calls'} in "
        f"{metadata.duration_ns / 1e9:.1f} s, to {len(times):,} of {probed:,} traced functions."
    )
    if count:
        yield from ("", *calls.table(times), "", *completeness(endings))
    yield from calls.remarks(traced, times)
    yield from losses(metadata.counts)
