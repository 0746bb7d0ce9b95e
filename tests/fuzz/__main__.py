"""Gives each target damaged input. Fails on any exception but the product's own refusal, and on
an input that takes too much CPU time or memory. An input follows from its seed alone.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import offline  # noqa: F401

from fuzz.campaign import campaign
from fuzz.targets import TARGETS, captures


def parse_arguments():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help=f"by default all: {' '.join(TARGETS)}")
    add("--seed", type=int, default=0, metavar="N", help="of the first input")
    add("--inputs", type=int, metavar="N", help="for each target; by default the few that CI runs")
    add("--seconds", type=float, metavar="N", help="of CPU time for each target")
    add("--capture", type=Path, metavar="RAW", help="for `raw` to damage, in place of its own")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is called {min(unknown)}")
    return options


def main():
    options, has_failed = parse_arguments(), False
    print(f"{'target':14}{'inputs':>8}{'deep':>8}{'faults':>8}{'MiB':>6}  slowest")
    with TemporaryDirectory() as scratch:
        for name in options.targets or TARGETS:
            prepare, usual_inputs, sign = TARGETS[name]
            if name == "raw" and options.capture:
                prepare = partial(captures.recorded, options.capture)
            inputs = options.inputs or (sys.maxsize // 2 if options.seconds else usual_inputs)
            seeds = range(options.seed, options.seed + inputs)
            found = campaign(prepare(Path(scratch)), sign, seeds, options.seconds)
            print(
                f"{name:14}{found.inputs:8}{found.deep:8}{len(found.faults):8}"
                f"{found.peak_bytes >> 20:6}  {found.slowest[0]:.2f} s, seed {found.slowest[1]}",
                flush=True,
            )
            for seed, report in found.faults.values():
                print(f"python -m fuzz {name} --seed {seed} --inputs 1\n{report}", file=sys.stderr)
                has_failed = True
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
