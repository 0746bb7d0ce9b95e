"""The quick part of the oracle: one build for each compiler and target, at levels that vary."""

from functools import cache
from itertools import product

import pytest

from oracle.builds import COMPILERS, TARGETS, Build
from oracle.judge import Judge
from oracle.report import explanation, table
from oracle.score import Grade, Score
from oracle.trials import trials_of


def quick_builds(target):
    levels = ["O2", "Os", "O0"]
    turn = list(TARGETS).index(target)
    return [
        Build(target, "gcc", levels[turn % 2], keeps_frame_pointers=False),
        Build(target, "clang", levels[(turn + 1) % 3], keeps_frame_pointers=False),
        Build(target, COMPILERS[turn % 2], "O2", keeps_frame_pointers=True),
    ]


def rows(has_goal):
    return [
        pytest.param(target, trial, id=f"{target}-{trial.name}")
        for target, keeps_frame_pointers in product(TARGETS, [False, True])
        for trial in trials_of(Build(target, "gcc", "O2", keeps_frame_pointers))
        if bool(trial.goal) == has_goal
    ]


@pytest.fixture(scope="module")
def score_of(tmp_path_factory):
    @cache
    def scores(target):
        totals = {}
        for build in quick_builds(target):
            judge = Judge(build, tmp_path_factory.mktemp(str(build)))
            for trial in trials_of(build):
                totals.setdefault(trial, Score()).add(judge.score(trial))
        return totals

    return lambda target, trial: scores(target)[trial]


@pytest.mark.parametrize(("target", "trial"), rows(has_goal=True))
def test_goal_is_met(score_of, target, trial):
    score = score_of(target, trial)
    if not score.meets(trial.goal):
        account = f"{table({(target, trial): score})}\n{explanation(score, 5)}"
        pytest.fail(f"{trial.goal}\n{account}", pytrace=False)


@pytest.mark.parametrize(("target", "trial"), rows(has_goal=False))
def test_a_method_does_its_share_with_no_other_to_stand_in(score_of, target, trial):
    score = score_of(target, trial)
    assert score.percent(Grade.COMPLETE) > 25, explanation(score, 5)
