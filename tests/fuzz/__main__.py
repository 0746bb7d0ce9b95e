"""Gives each target mutated input. Fails on any exception other than the product's own errors,
and on an input that takes too much CPU time or memory. An input depends only on its seed.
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
    add(
        "--inputs", type=int, metavar="N", help="for each target; default: as many as the tests run"
    )
    add("--seconds", type=float, metavar="N", help="of CPU time for each target")
    add("--capture", type=Path, metavar="RAW", help="for `raw` to mutate, in place of its own")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"unknown target {min(unknown)}")
    return options


def main():
    options, has_failed = parse_arguments(), False
    print(f"{'target':14}{'inputs':>8}{'deep':>8}{'faults':>8}{'MiB':>6}  slowest")
    with TemporaryDirectory() as scratch:
        for name in options.targets or TARGETS:
            prepare, default_inputs, evidence = TARGETS[name]
            if name == "raw" and options.capture:
                prepare = partial(captures.recorded, options.capture)
            inputs = options.inputs or (sys.maxsize // 2 if options.seconds else default_inputs)
            seeds = range(options.seed, options.seed + inputs)
            findings = campaign(prepare(Path(scratch)), evidence, seeds, options.seconds)
            seconds, slowest = findings.slowest
            print(
                f"{name:14}{findings.inputs:8}{findings.deep:8}{len(findings.faults):8}"
                f"{findings.peak_bytes >> 20:6}  {seconds:.2f} s, seed {slowest}",
                flush=True,
            )
            for seed, report in findings.faults.values():
                print(f"python -m fuzz {name} --seed {seed} --inputs 1\n{report}", file=sys.stderr)
                has_failed = True
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
