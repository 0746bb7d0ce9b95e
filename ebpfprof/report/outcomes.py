"""Counts how a profile's stacks were unwound, and finds where unwinding failed."""

# Compiled with mypyc.

from collections import Counter

from ebpfprof.pipeline.method_stats import UnwindMethodStats
from ebpfprof.profile.model import Profile, Sample, label_runs
from ebpfprof.report.summary import FunctionKey, function_key
from ebpfprof.unwind.methods import MethodFailures
from ebpfprof.unwind.outcome import GAPS, Outcome

_WITHOUT_FAILING_FRAME = (Outcome.UNSUPPORTED_CPU, Outcome.NOT_CAPTURED)


class UnwindOutcomes:
    """`frames` and `disagreements` count frames. The other figures count samples."""

    def __init__(self, profile: Profile, method_stats: UnwindMethodStats) -> None:
        self.profile = profile
        self.frames = method_stats.frames
        self.disagreements: Counter[FunctionKey] = Counter()
        for location, frames in method_stats.disagreements.items():
            self.disagreements[function_key(location)] += frames
        self.method_failures: dict[FunctionKey, MethodFailures] = {}  # why each method failed there
        self.outcomes: Counter[Outcome] = Counter()
        # The last frames that were unwound.
        self.failing_places: dict[Outcome, Counter[FunctionKey]] = {}
        for samples in label_runs(profile.samples):
            outcome = Outcome(str(dict(samples[0].labels)["unwind"]))
            self.outcomes[outcome] += sum(sample.taken for sample in samples)
            if outcome.is_failure and outcome not in _WITHOUT_FAILING_FRAME + GAPS:
                for sample in samples:
                    self._count_failure(sample, outcome, method_stats)

    def user_stacks(self) -> int:
        return self.outcomes.total() - self.outcomes[Outcome.KERNEL_ONLY]

    def complete_share(self) -> float | None:
        return self.outcomes[Outcome.COMPLETE] / self.user_stacks() if self.user_stacks() else None

    def _count_failure(
        self, sample: Sample, outcome: Outcome, method_stats: UnwindMethodStats
    ) -> None:
        """The root frame is `[incomplete: REASON]`, so unwinding failed at the frame below it."""
        if len(sample.stack) > 1:
            last = sample.stack[-2]
            self.failing_places.setdefault(outcome, Counter())[function_key(last)] += sample.taken
            self.method_failures[function_key(last)] = method_stats.method_failures.get(last, {})
