"""How the benchmarks measure a command, and that each of them can still be imported."""

import importlib
import sys

import pytest
from costs import measure
from rows import table

from support.tools import REPOSITORY

SPIN = "import time\nwhile time.process_time() < 0.2: pass"


@pytest.mark.reference
@pytest.mark.parametrize("name", sorted(path.stem for path in REPOSITORY.glob("benchmarks/*.py")))
def test_benchmark_imports(name):
    """They are not type-checked, so nothing else notices a name that has moved."""
    importlib.import_module(name)


def test_orphans_count():
    assert measure("sh", "-c", '"$0" -IS -c "$1" &', sys.executable, SPIN).cpu_s >= 0.2


def test_peak_memory_is_the_commands_own():
    ballast = b"x" * 100_000_000
    assert measure("true").peak_mb < 50
    assert 60 < measure(sys.executable, "-IS", "-c", "b'x' * 60_000_000").peak_mb < 100
    del ballast


def test_a_time_limit_is_not_a_failure():
    assert measure("sh", "-c", "sleep 1000 & sleep 1000", limit_s=0.05).timed_out
    with pytest.raises(RuntimeError, match="failed:\nwhy"):
        measure("sh", "-c", "echo why >&2; exit 3")


@pytest.mark.parametrize(
    ("theirs", "is_bound", "figure", "verdict"),
    [
        (10, False, "0.100", table.MET),
        (5, False, "0.200", table.MISSED),
        (10, True, "under 0.100", table.MET),
        (5, True, "under 0.200", table.UNDECIDED),
    ],
)
def test_a_bound_can_meet_a_target_but_not_miss_it(theirs, is_bound, figure, verdict):
    found = table.share("", "", 1, theirs, 10, "", is_bound)
    assert (found.figure, found.verdict) == (figure, verdict)
