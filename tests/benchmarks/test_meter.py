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
    ("values", "figure", "verdict"),
    [([9, 1, 2], "2.0", table.MET), ([3, 1, 4], "3.0", table.MISSED)],
)
def test_the_median_is_held_against_the_target(values, figure, verdict):
    found = table.at_most("", "", values, 2, "{:.1f}")
    assert (found.figure, found.verdict) == (figure, verdict)
    assert found.basis == f"1.0 to {max(values)}.0"


def test_a_failure_keeps_the_figures_before_it(capsys):
    def row():
        yield table.at_most("row", "", [1], 2, "{}")
        raise RuntimeError("why")

    assert [each.verdict for each in table.or_failure("row", "", row())] == [
        table.MET,
        table.FAILED,
    ]
    assert capsys.readouterr().err == "why\n"
