"""Distribution binaries: stripped, optimised, and without frame pointers."""

import pytest
from workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "seconds", "function"),
    [
        ("xz", 2, "lzma_code"),
        ("redis", 2, "aeMain"),
        ("python3", 2, "_PyEval_EvalFrameDefault"),
        ("openssl", 8, "EVP_Digest"),
        ("g++", 5, "toplev::main"),
    ],
)
def test_stacks_are_complete(profiler, tmp_path, name, seconds, function):
    with WORKLOADS[name](tmp_path) as pid:
        recorded = profiler.record("--pid", pid, "-d", seconds)
    assert recorded.samples(function) > 200
    assert recorded.stats["complete_share"] >= 0.995, recorded.stats["ended_in"]
    assert recorded.stats["lost"] == 0
    roots = {
        stack.user[0]
        for stack in recorded.through(function)
        if stack.labels["unwind"] == "complete"
    }
    assert len(roots) == 1, "the program's entry point"
