"""Grades a found stack against the true one, and adds the grades up."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum


class Grade(StrEnum):
    COMPLETE = "complete"  # and exact
    INCOMPLETE = "incomplete"  # admittedly so, and true as far as it goes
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
    """All that went alike at one address of one build, with the first as an example."""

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
            self.percent(Grade.WRONG) <= goal.most_wrong
            and self.percent(Grade.COMPLETE) >= goal.least_complete
        )
