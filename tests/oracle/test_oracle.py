"""The quick part of the oracle: three builds for each CPU, and a short visit to libc."""

from collections import defaultdict
from functools import cache

import pytest

from oracle.builds import Build
from oracle.judge import Judge
from oracle.report import explanation, table
from oracle.score import Grade, Score
from oracle.trials import trials_of

BUILDS = [
    Build("x86_64", "gcc", "O2", keeps_frame_pointers=False),
    Build("x86_64", "clang", "Os", keeps_frame_pointers=False),
    Build("x86_64", "gcc", "O2", keeps_frame_pointers=True),
    Build("i386", "gcc", "Os", keeps_frame_pointers=False),
    Build("i386", "clang", "O2", keeps_frame_pointers=False),
    Build("i386", "gcc", "O0", keeps_frame_pointers=True),
    Build("arm64-pac", "gcc", "O2", keeps_frame_pointers=False),
    Build("arm64", "clang", "O2", keeps_frame_pointers=False),
    Build("arm64-pac", "clang", "Os", keeps_frame_pointers=True),
    Build("thumb", "gcc", "O2", keeps_frame_pointers=False),
    Build("arm", "clang", "Os", keeps_frame_pointers=False),
    Build("arm", "gcc", "O2", keeps_frame_pointers=True),
    Build("riscv64", "gcc", "O2", keeps_frame_pointers=False),
    Build("riscv64", "clang", "O0", keeps_frame_pointers=False),
    Build("riscv64", "clang", "O2", keeps_frame_pointers=True),
]

# Each differs little from a row that stays.
LEFT_TO_THE_FULL_RUN = {".eh_frame", "EHABI", ".debug_frame"}


def quick_trials(build):
    return [trial for trial in trials_of(build) if trial.name not in LEFT_TO_THE_FULL_RUN]


def rows(has_goal):
    every = dict.fromkeys(
        (build.cpu.name, trial) for build in BUILDS for trial in quick_trials(build)
    )
    return [
        pytest.param(cpu, trial, id=f"{cpu}-{trial.name}")
        for cpu, trial in every
        if bool(trial.goal) == has_goal
    ]


@pytest.fixture(scope="module")
def score_of(tmp_path_factory):
    @cache
    def scores(cpu):
        totals = defaultdict(Score)
        for index, build in enumerate(build for build in BUILDS if build.cpu.name == cpu):
            chapters = [] if index else ["sort"]  # all three have the same libc
            judge = Judge(build, tmp_path_factory.mktemp(str(build)), chapters)
            for trial in quick_trials(build):
                totals[trial].add(judge.score(trial))
        print(table({(cpu, trial): score for trial, score in totals.items()}))  # for pytest -s
        return totals

    return lambda cpu, trial: scores(cpu)[trial]


@pytest.mark.parametrize(("cpu", "trial"), rows(has_goal=True))
def test_goal_is_met(score_of, cpu, trial):
    score = score_of(cpu, trial)
    if not score.meets(trial.goal):
        diagnostics = f"{table({(cpu, trial): score})}\n{explanation(score, 5)}"
        pytest.fail(f"{trial.goal}\n{diagnostics}", pytrace=False)


@pytest.mark.parametrize(("cpu", "trial"), rows(has_goal=False))
def test_a_method_does_its_share_with_no_other_to_stand_in(score_of, cpu, trial):
    score = score_of(cpu, trial)
    assert score.percent(Grade.COMPLETE) > 25, explanation(score, 5)
