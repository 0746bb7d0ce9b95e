"""Runs every fuzz target, and checks that the fuzzer detects each kind of fault."""

import subprocess
import sys

import pytest

from fuzz.targets import TARGETS

from support.tools import REPOSITORY

FAULTY = """
import os, random
from fuzz import campaign

def spin():
    while True:
        pass

campaign.MAX_CPU_SECONDS = 0.2
for fault in (lambda: 1 / 0, lambda: bytes(1 << 31), spin, lambda: sum(range(1 << 60))):
    found = campaign.campaign(lambda rng: fault(), "", range(7, 8))
    [(seed, report)] = found.faults.values()
    print(seed, report.splitlines()[-1])
"""


def python(*arguments):
    """A new process, since pytest's address space is too large for the fuzzer's limit."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=REPOSITORY / "tests", capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines()


def fuzz(*options):
    """Returns, for each target, how many inputs it ran and how many of them got deep."""
    rows = map(str.split, python("-m", "fuzz", *options)[1:])
    return {name: (int(inputs), int(deep)) for name, inputs, deep, *_ in rows}


@pytest.mark.reference
@pytest.mark.timeout(600)
def test_every_target():
    results = fuzz()
    for name, (_, default_inputs, _) in TARGETS.items():
        inputs, deep = results[name]
        assert inputs == default_inputs
        assert deep, f"no input of {name} gets deep"


@pytest.mark.reference
@pytest.mark.full
@pytest.mark.timeout(1800)
def test_every_target_for_longer():
    assert fuzz("--seed", "1000", "--seconds", "10").keys() == TARGETS.keys()


def test_each_kind_of_fault_is_reported_with_its_seed():
    assert python("-c", FAULTY) == [
        "7 ZeroDivisionError: division by zero",
        "7 MemoryError",
        "7 fuzz.campaign.TooSlow: one input takes over 0.2 s",
        "7 Died of SIGVTALRM",
    ]
