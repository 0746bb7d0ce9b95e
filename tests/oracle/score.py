"""Grades an unwound stack against the true one, and reports the totals."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

_PLACES_PER_FUNCTION = 4


class Grade(StrEnum):
    COMPLETE = "complete"  # and exact
    INCOMPLETE = "incomplete"  # reported as incomplete, and correct as far as it goes
    WRONG = "wrong"


def grade(truth, found, claims_complete):
    if found != truth[: len(found)]:
        return Grade.WRONG
    if not claims_complete:
        return Grade.INCOMPLETE
    return Grade.COMPLETE if len(found) == len(truth) else Grade.WRONG


def last_true_frame(truth, found):
    """The index of the frame whose caller was missed or mistaken."""
    shared = 0
    while shared < min(len(truth), len(found)) and truth[shared] == found[shared]:
        shared += 1
    return max(shared - 1, 0)


@dataclass
class Failure:
    """The equal failures at one address of one build, with the first as an example."""

    build: str
    grade: Grade
    function: str
    place: str
    outcome: str
    truth: list[str]
    found: list[str]
    count: int = 0


@dataclass
class Score:
    grades: Counter = field(default_factory=Counter)
    failures: list[Failure] = field(default_factory=list)

    def add(self, other):
        self.grades += other.grades
        self.failures += other.failures

    def percent(self, wanted):
        return 100 * self.grades[wanted] / self.grades.total()

    def meets(self, goal):
        return (
            self.percent(Grade.WRONG) <= goal.max_wrong
            and self.percent(Grade.COMPLETE) >= goal.min_complete
        )


def table(scores):
    """`scores` maps (CPU name, trial) to a score."""
    lines = ["| CPU | method | instructions | complete % | wrong % | goal |"]
    lines.append("|---|---|--:|--:|--:|---|")
    for (cpu, trial), score in scores.items():
        verdict = "" if trial.goal is None else "met" if score.meets(trial.goal) else "MISSED"
        complete, wrong = _percent(score, Grade.COMPLETE), _percent(score, Grade.WRONG)
        total = f"{score.grades.total():,}"
        lines.append(f"| {cpu} | {trial.name} | {total} | {complete} | {wrong} | {verdict} |")
    return "\n".join(lines)


def _percent(score, grade):
    """0 and 100 are exact, and never the result of rounding."""
    percent = score.percent(grade)
    return f"{percent:.0f}" if percent in (0, 100) else f"{min(max(percent, 0.001), 99.999):.3f}"


def explanation(score, max_functions):
    """Failures by the function whose caller was lost: wrong stacks first, then by frequency."""
    groups = defaultdict(list)
    for failure in sorted(score.failures, key=lambda failure: -failure.count):
        groups[failure.grade, failure.function].append(failure)
    totals = {key: sum(failure.count for failure in group) for key, group in groups.items()}
    order = sorted(groups, key=lambda key: (key[0] is not Grade.WRONG, -totals[key]))

    lines = []
    for key in order[:max_functions]:
        lines.append(f"{totals[key]} {key[0]} in {key[1]}, at {len(groups[key])} places")
        for rank, failure in enumerate(groups[key][:_PLACES_PER_FUNCTION]):
            lines.append(f"  {failure.count} x {failure.build} {failure.place}: {failure.outcome}")
            if rank == 0:
                lines.append(f"      true:  {' < '.join(failure.truth)}")
                lines.append(f"      found: {' < '.join(failure.found)}")
    if rest := order[max_functions:]:
        lines.append(f"and {sum(totals[key] for key in rest)} more in {len(rest)} functions")
    return "\n".join(lines)
