"""Processes that move into the target's cgroup, and are gone before their samples are read."""

import signal

import pytest

from support.containers import new_cgroup
from support.profiler import process_state, wait_until
from support.profiles import MAIN

pytestmark = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)

PERIODIC = (1_000_000, 200)


@pytest.fixture
def cgroup(tmp_path, profiler):
    with new_cgroup(2, tmp_path) as folder:
        yield folder
        profiler.close()


def move_in_and_end(mover, cgroup, profiler, process):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    (cgroup / "cgroup.procs").write_text(str(mover.pid))
    mover.communicate(b"!")
    process.terminate()
    process.send_signal(signal.SIGCONT)
    return profiler.finish(process)


def test_one_whose_exec_was_read_before_the_move_is_whole(profiler, build, cgroup):
    program = build("periodic.c")
    process = profiler.start_recording("--cgroup", cgroup, "--raw", profiler.folder / "a.raw")
    mover = profiler.spawn_ready(program, *PERIODIC)
    for _ in range(2):  # the capture grows before each reading
        size = (profiler.folder / "a.raw").stat().st_size
        wait_until(lambda: (profiler.folder / "a.raw").stat().st_size > size)  # noqa: B023
    recorded = move_in_and_end(mover, cgroup, profiler, process)
    assert recorded.stats["reasons"] == {}
    stacks = recorded.through("quarter0")
    assert {(stack.user[:4], stack.labels["executable"]) for stack in stacks} == {
        (MAIN, str(program))
    }


def test_one_that_left_no_trace_has_a_reason(profiler, build, cgroup):
    mover = profiler.spawn_ready(build("periodic.c"), *PERIODIC)
    process = profiler.start_recording("--cgroup", cgroup)
    recorded = move_in_and_end(mover, cgroup, profiler, process)
    assert set(recorded.stats["reasons"]) == {"mappings-lost"}
