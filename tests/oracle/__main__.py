"""Checks the unwinder at every instruction of real programs. Fails if a goal is missed.

Each row enables every method that could apply. Where libc lacks the row's table (.debug_frame
everywhere, any table on arm and riscv64), the row counts only the instructions whose frames from
main inward are the program's own; "libc's few tables" counts the rest. Rows marked "alone" count
those same instructions with a single method enabled, and compare frames up to main's caller.
"""

import argparse
import re
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from oracle.builds import COMPILERS, LEVELS, TARGETS, matrix
from oracle.evaluate import BuildEvaluator
from oracle.score import Score, explanation, table
from oracle.trials import trials_of


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m oracle", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--cpu", nargs="+", choices=TARGETS, default=list(TARGETS), help="arm means -marm")
    add("--compiler", nargs="+", choices=COMPILERS, default=COMPILERS)
    add("--level", nargs="+", choices=LEVELS, default=LEVELS)
    add("--method", type=re.compile, default="", metavar="REGEX", help="picks rows by name")
    add("--explain", nargs="?", type=int, const=10, metavar="N", help="each row's worst functions")
    add("--keep", type=Path, metavar="FOLDER", help="leaves the binaries there")
    add("--jobs", type=int, default=1)
    return parser.parse_args()


def chosen_trials(build, pattern):
    return [trial for trial in trials_of(build) if pattern.search(trial.name)]


def evaluate_build(pattern, folder, build):
    evaluator = BuildEvaluator(build, folder / str(build), build.libc_parts)
    scores = {trial: evaluator.score(trial) for trial in chosen_trials(build, pattern)}
    return len(evaluator.steps), scores


def main():
    options = parse_arguments()
    builds = matrix(options.cpu, options.compiler, options.level)
    builds = [build for build in builds if chosen_trials(build, options.method)]
    if not builds:
        sys.exit("no row has such a name")

    scores, stepped = defaultdict(Score), 0
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(options.jobs) as pool:
        evaluator = partial(
            evaluate_build, options.method, (options.keep or Path(scratch)).resolve()
        )
        for build, (steps, results) in zip(builds, pool.map(evaluator, builds), strict=True):
            stepped += steps
            print(f"{build}: {steps:,} instructions", file=sys.stderr)
            for trial, score in results.items():
                scores[build.cpu.name, trial].add(score)

    for (cpu, trial), score in scores.items():
        if options.explain and score.failures and (trial.goal or options.method.pattern):
            print(f"== {cpu}: {trial.name}\n{explanation(score, options.explain)}\n")
    print(f"{table(scores)}\n\n{stepped:,} instructions in {len(builds)} builds.")
    return any(trial.goal and not score.meets(trial.goal) for (_, trial), score in scores.items())


if __name__ == "__main__":
    sys.exit(main())
