"""What is said beside the tables."""

from collections.abc import Iterator

from ebpfprof.cli.summary import losses
from ebpfprof.cli.top.cells import Line, Span, Style
from ebpfprof.cli.top.keys import BINDINGS
from ebpfprof.cli.top.state import State
from ebpfprof.cli.top.tables import load_text
from ebpfprof.unwind.outcome import ADVICE, Outcome


def span_text(state: State) -> str:
    seconds = state.sums.duration_ns / 1e9
    minutes, rest = divmod(round(seconds), 60)
    if minutes:
        length = f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    else:
        length = f"{round(seconds, 1 if seconds < 10 else 0):g} s"
    return f"all {length}" if state.scope.is_cumulative else f"last {length}"


def health(state: State) -> Line:
    """Those of samples, losses and stacks are figures of the whole target."""
    sums, tally, counts = state.sums, state.tally, state.sums.counts
    load = load_text(state, tally.weight / (sums.duration_ns or 1))
    failures, stacks = sum(_failures(state).values()), _user_stacks(state)
    parts = [Span(f"{load} threads wait" if state.is_of_waits else f"CPU {load}", Style.STRONG)]
    parts.append(Span(f"{sums.outcomes.total():,} samples"))
    parts.append(Span(f"{counts.lost:,} lost", Style.ALERT) if counts.lost else Span("none lost"))
    style = Style.WARNING if failures else Style.PLAIN
    parts.append(Span(f"{_percent(failures, stacks)} incomplete", style))
    others = {
        "events lost": counts.lost_events,
        "mappings lost": counts.lost_records,
        "throttled": counts.throttled,
    }
    parts += [Span(f"{count:,} {what}", Style.ALERT) for what, count in others.items() if count]
    states = (+tally.states).most_common()
    parts += [Span(f"{name} {time / tally.weight:.0%}", Style.FAINT) for name, time in states]
    return [span for part in parts for span in (Span(", "), part)][1:]


def details(state: State) -> Iterator[str]:
    stacks, failures = _user_stacks(state), _failures(state)
    yield f"{sum(failures.values()):,} of {stacks:,} user stacks are incomplete."
    for outcome, count in failures.items():
        yield f"  {_percent(count, stacks):>6}  {outcome}: {ADVICE[outcome]}"
    yield ""
    yield from list(losses(state.sums.counts, state.is_of_waits)) or ["Nothing was lost."]
    if weight := state.history.trimmed_weight:
        share = _percent(weight, state.history.sums(is_cumulative=True).overall.weight)
        yield ""
        yield (
            f"To bound memory, the rarest stacks, with {share} of all time, have lost their outer "
            "frames. That shows in callers and in saved profiles, and not in the main table."
        )
    if state.notes:
        yield from ("", *state.notes)


def help_text(state: State) -> Iterator[str]:
    width = max(len(binding.label) for binding in BINDINGS)
    yield from (f"{binding.label:>{width}}  {binding.meaning}" for binding in BINDINGS)
    yield ""
    if state.is_of_waits:
        yield "SELF is the time that a function waits in the C library or the kernel."
    else:
        yield "SELF is the time in a function itself."
    yield "TOTAL adds that of all it calls. The bar shows both."


def why_empty(state: State) -> str:
    if not state.sums.duration_ns:
        return "Waiting for the first samples."
    if state.view.words and state.tally.weight:
        return "Nothing matches the filter."
    if state.view.function:
        return "It has no callers or callees in this time."
    return "No waits in this time." if state.is_of_waits else "No samples: idle, or blocked."


def _failures(state: State) -> dict[Outcome, int]:
    counted = (+state.sums.outcomes).most_common()
    return {Outcome(name): count for name, count in counted if Outcome(name).is_failure}


def _user_stacks(state: State) -> int:
    return state.sums.outcomes.total() - state.sums.outcomes[Outcome.KERNEL_ONLY]


def _percent(part: int, whole: int) -> str:
    if not part:
        return "none"
    return "<0.1%" if part * 1000 < whole else f"{part / whole:.1%}"
