"""The quick part of the oracle: three builds for each CPU, and a few calls into libc."""

from functools import lru_cache

import pytest

from oracle.builds import Build
from oracle.evaluate import BuildEvaluator
from oracle.score import Grade, Score, explanation, table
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

# Only `python -m oracle` runs these. Each differs little from another trial.
OMITTED = {".eh_frame", "EHABI", ".debug_frame"}
# Without --full these run on one CPU each. Every CPU still runs a variant of them.
ONE_CPU_BY_DEFAULT = {"no tables": "arm", ".debug_frame, compressed, alone": "x86_64"}


def rows():
    every = dict.fromkeys((build.cpu.name, trial) for build in BUILDS for trial in trials_of(build))
    for cpu, trial in every:
        if trial.name not in OMITTED:
            marks = [] if ONE_CPU_BY_DEFAULT.get(trial.name, cpu) == cpu else [pytest.mark.full]
            yield pytest.param(cpu, trial, id=f"{cpu}-{trial.name}", marks=marks)


@pytest.fixture(scope="module")
def evaluators_of(tmp_path_factory):
    @lru_cache(1)  # traces are large, and the rows of one CPU are adjacent
    def evaluators(cpu):
        builds = [build for build in BUILDS if build.cpu.name == cpu]
        return [  # all have the same libc, so only the first calls into it
            BuildEvaluator(build, tmp_path_factory.mktemp(str(build)), [] if index else ["sort"])
            for index, build in enumerate(builds)
        ]

    return evaluators


@pytest.mark.parametrize(("cpu", "trial"), list(rows()))
def test_trial(evaluators_of, cpu, trial):
    score = Score()
    for evaluator in evaluators_of(cpu):
        if trial in trials_of(evaluator.build):
            score.add(evaluator.score(trial))
    report = f"{table({(cpu, trial): score})}\n{explanation(score, 5)}"
    if trial.goal:
        assert score.meets(trial.goal), f"{trial.goal}\n{report}"
    else:  # one method alone, with no fallback
        assert score.percent(Grade.COMPLETE) > 25, report
