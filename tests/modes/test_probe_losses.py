"""A saved trace or heap profile records what is missing from it."""

import subprocess

import pytest

from support.profiler import EBPFPROF

pytestmark = pytest.mark.live

FORKS = ("sh", "-c", "ls; ls; true")


def report(*paths):
    command = [EBPFPROF, "report", *paths]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def test_calls_of_inlined_copies(tracer, build):
    path = tracer.record("--func", "t_odd", "--", build("copies.c", "-g")).path
    assert "201 calls were counted but not timed" in (text := report(path))
    assert "Some or all calls have no time for t_odd." in text
    assert "402 calls were counted but not timed" in report(path, path)


def test_a_trace_with_no_time_at_all(tracer, build):
    program = build("tails.c", "-foptimize-sibling-calls")
    path = tracer.record("--func", "t_brief", "--", program, "missed").path
    assert "Some or all calls have no time for t_brief." in report(path)


def test_a_profile_with_gaps_and_no_samples(tracer):
    recorded = tracer.record("--func", "libc:strfry", "--", *FORKS)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        report(recorded.path)
    assert "Probes were missing" in failure.value.output


def test_a_complete_trace_has_no_warning(tracer, build):
    text = report(tracer.record("--func", "t_host", "--", build("copies.c", "-g")).path)
    assert "too low" not in text
    assert "no time" not in text


@pytest.mark.full
def test_gaps(any_loader, tracer):
    heap = ("--mode", "heap", "--sample-bytes", "1")
    for runner, options in ((tracer, ("--func", "libc:malloc")), (any_loader, heap)):
        recorded = runner.record(*options, "--", *FORKS)
        assert (gaps := recorded.stats["gap_count"])
        assert f"Probes were missing {gaps} times" in report(recorded.path)
