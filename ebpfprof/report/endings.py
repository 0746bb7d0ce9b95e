"""How a profile's stacks ended, and where."""

from collections import Counter

from ebpfprof.profile.model import Labels, Profile
from ebpfprof.report.top import Place, place_of
from ebpfprof.unwind.outcome import Outcome


class Endings:
    """All figures count samples."""

    def __init__(self, profile: Profile) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.culprits: dict[Outcome, Counter[Place]] = {}  # the last frames of failed walks
        known: dict[Labels, tuple[Outcome, bool]] = {}
        for sample in profile.samples:
            if sample.labels not in known:
                labelled = Outcome(str(dict(sample.labels)["unwind"]))
                known[sample.labels] = (labelled, labelled.is_failure)
            outcome, is_failure = known[sample.labels]
            self.outcomes[outcome] += sample.values[0]
            # The root of a failed walk is the frame that says so.
            if is_failure and outcome is not Outcome.UNSUPPORTED_CPU:
                places = self.culprits.setdefault(outcome, Counter())
                places[place_of(sample.stack[-2])] += sample.values[0]

    def user_stacks(self) -> int:
        return self.outcomes.total() - self.outcomes[Outcome.KERNEL_ONLY]

    def complete_share(self) -> float | None:
        return self.outcomes[Outcome.COMPLETE] / self.user_stacks() if self.user_stacks() else None
