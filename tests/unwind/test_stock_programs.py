"""Distribution binaries: stripped, optimised, and without frame pointers."""

import os
import signal

import pytest
from workloads import WORKLOADS

pytestmark = pytest.mark.live


@pytest.mark.parametrize(
    ("name", "seconds", "function"),
    [
        ("xz", 2, "lzma_code"),
        pytest.param("redis", 2, "aeMain", marks=pytest.mark.full),
        ("python3", 2, "Py_RunMain"),
        pytest.param("openssl", 8, "EVP_Digest", marks=pytest.mark.full),
        pytest.param("g++", 5, "toplev::main", marks=pytest.mark.full),
    ],
)
def test_stacks_are_complete(profiler, tmp_path, name, seconds, function):
    with WORKLOADS[name](tmp_path) as pid:
        # The workload must not finish while the profiler starts, nor starve it afterwards.
        os.killpg(pid, signal.SIGSTOP)
        process = profiler.start_recording("--pid", pid, "-d", seconds, prefix=("nice", "-n-10"))
        os.killpg(pid, signal.SIGCONT)
        recorded = profiler.finish(process)
    assert recorded.samples(function) > 200
    assert recorded.stats["complete_share"] >= 0.995, recorded.stats["ended_in"]
    assert recorded.stats["lost"] == 0
    roots = {
        stack.user[0]
        for stack in recorded.through(function)
        if stack.labels["unwind"] == "complete"
    }
    assert len(roots) == 1, "the program's entry point"
