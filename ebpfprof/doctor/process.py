"""`doctor --pid`: records a process briefly, and reports its runtimes and its stacks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.doctor.checks import Finding, Verdict
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.session.recording import RecordingSession
from ebpfprof.unwind.outcome import ADVICE, Outcome

_SECONDS = 1.0
_NATIVE = "No language runtime was found. Stacks show native functions."


def examine(pid: int) -> Iterator[Finding]:
    """The mode is wall, so that an idle process has stacks too."""
    descriptions: dict[str, None] = {}
    options = CaptureOptions(mode="wall", follow_children=False)
    with (
        closing(RunningProcesses([pid])) as target,
        RecordingSession(target, options, UnwindOptions(with_lines=False)) as session,
    ):

        def describe(_: object) -> None:
            if runtimes := session.pipeline.runtimes.of(pid):  # none are left after its exit
                descriptions.clear()
                descriptions.update(dict.fromkeys(filter(None, (r.describe() for r in runtimes))))

        session.start()
        result = session.run(_SECONDS, progress=describe).result
        warnings = session.pipeline.context.warnings()
    assert result is not None
    for description in descriptions or [_NATIVE]:
        yield Finding("runtime", Verdict.OK, description)
    yield _stacks({Outcome(name): count for name, count in result.outcomes.items()}, warnings)


def _stacks(outcomes: dict[Outcome, int], warnings: list[str]) -> Finding:
    failures = Counter({outcome: n for outcome, n in outcomes.items() if outcome.is_failure})
    total = outcomes.get(Outcome.COMPLETE, 0) + failures.total()
    if not total:
        return Finding("stacks", Verdict.UNTRIED, "it has no thread that runs user code")
    found = f"{total - failures.total()} of {total} stacks are complete"
    if failures.total() * 10 <= total:
        return Finding("stacks", Verdict.OK, found)
    [(reason, count)] = failures.most_common(1)
    cure = " ".join(warnings) or ADVICE[reason]
    return Finding("stacks", Verdict.LIMITED, found, f"{count} end with {reason}", cure)
