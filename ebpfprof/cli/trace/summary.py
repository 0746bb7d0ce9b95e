"""What is said when a trace ends."""

from collections.abc import Iterator

from ebpfprof.capture.facts import Facts
from ebpfprof.cli.summary import completeness, losses
from ebpfprof.modes.trace.results import Times
from ebpfprof.probing.points import Traced
from ebpfprof.report import calls
from ebpfprof.report.endings import Endings


def trace_summary(
    facts: Facts, endings: Endings, traced: list[Traced], times: dict[Traced, Times]
) -> Iterator[str]:
    count, probed = endings.outcomes.total(), sum(not function.refusal for function in traced)
    yield (
        f"{f'{count:,}' if count else 'No'} {'call' if count == 1 else 'calls'} in "
        f"{facts.duration_ns / 1e9:.1f} s, to {len(times):,} of {probed:,} traced functions."
    )
    if count:
        yield from ("", *calls.table(times), "", *completeness(endings))
    yield from calls.remarks(traced, times)
    yield from losses(facts.counts)
