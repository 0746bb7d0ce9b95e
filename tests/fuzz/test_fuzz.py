"""The first few inputs of every target, and that the driver notices what it is there for."""

import subprocess
import sys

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
    found = campaign.campaign(lambda dice: fault(), "", range(7, 8))
    [(seed, report)] = found.faults.values()
    print(seed, report.splitlines()[-1])
"""


def python(*arguments):
    """In a process of its own, whose address space can be capped."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=REPOSITORY / "tests", capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines()


def test_every_target():
    rows = {row[0]: row[1:3] for row in map(str.split, python("-m", "fuzz")[1:])}
    for name, (_, usual_inputs, _) in TARGETS.items():
        inputs, deep = map(int, rows[name])
        assert inputs == usual_inputs
        assert deep, f"no input of {name} gets anywhere"


def test_each_kind_of_fault_is_told_with_its_seed():
    assert python("-c", FAULTY) == [
        "7 ZeroDivisionError: division by zero",
        "7 MemoryError",
        "7 fuzz.campaign.TooSlow: one input takes over 0.2 s",
        "7 Died of SIGVTALRM",
    ]
