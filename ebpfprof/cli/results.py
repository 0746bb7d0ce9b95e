"""Ends a recording or a replay: says the summary and writes the files."""

from collections.abc import Callable, Iterable
from functools import partial

from ebpfprof.capture.facts import Facts
from ebpfprof.cli import stats
from ebpfprof.cli.arguments import Outputs
from ebpfprof.cli.summary import how_to_open, losses, pauses, summary
from ebpfprof.cli.terminal import is_quiet, say, warn
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Account
from ebpfprof.output import check_writable, write_whole
from ebpfprof.pipeline import Result
from ebpfprof.profile.formats import encoder_for
from ebpfprof.report.encoding import encoded
from ebpfprof.report.endings import Endings


def check(outputs: Outputs) -> None:
    for path in outputs.profiles:
        encoder_for(path)
        check_writable(path)
    if outputs.stats is not None:
        check_writable(outputs.stats)


def deliver(
    facts: Facts,
    result: Result | None,
    outputs: Outputs,
    summarise: Callable[[Endings], Iterable[str]] | None = None,
) -> int:
    """Returns the exit status."""
    _never_free(result)
    endings = Endings(result.profile, result.method_use) if result else None
    account = result.account if result else Account()
    if endings and facts.options.mode == "heap":
        from ebpfprof.cli.heap_summary import heap_summary  # noqa: PLC0415

        summarise = partial(heap_summary, facts)
    lines = summarise(endings) if summarise and endings else summary(facts, endings)
    say(*lines, *pauses(facts), *account.lines, *facts.account.lines)
    if is_quiet():
        warn(*(f"Warning: {loss}" for loss in losses(facts.counts)))
    failures = 0
    for path in outputs.profiles:
        if result and write(path, encoded(result.profile, path)):
            say(how_to_open(path))
        else:
            failures += 1
    if outputs.stats is not None:
        failures += not write(outputs.stats, [stats.encode(facts, endings, account)])
    return ProfilerError.exit_status if failures else 0


def write(path: str, chunks: Iterable[bytes]) -> bool:
    """One full disk must not cost the other outputs."""
    try:
        write_whole(path, chunks)
    except ProfilerError as error:
        say(f"ebpfprof: {error}")
        return False
    return True


def _never_free(result: Result | None) -> None:
    """We are about to exit, and freeing a large profile would add a twentieth to our CPU time.

    Nothing frees a cycle but the collector, which `main` keeps from a last round.
    """
    cycle: list[object] = [result]
    cycle.append(cycle)
