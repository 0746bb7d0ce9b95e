"""Processes that move into a cgroup, and are gone before their samples are read."""

import os
import signal

import pytest

from support.containers import in_cgroup, new_cgroup
from support.profiler import let_spin, process_state, wait_until
from support.profiles import MAIN

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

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


@pytest.fixture
def v1_cgroup(tmp_path, profiler):
    with new_cgroup(1, tmp_path) as folder:
        yield folder
        profiler.close()


def test_under_v1_a_label_changes_with_the_move(profiler, build, v1_cgroup):
    (inner := v1_cgroup / "inner").mkdir()
    mover = profiler.spawn_ready(*in_cgroup(v1_cgroup, build("chain.c"), 60_000))
    process = profiler.start_recording("--pid", mover.pid)
    let_spin(mover.pid, 100)
    (inner / "cgroup.procs").write_text(str(mover.pid))
    let_spin(mover.pid, 100)
    process.terminate()
    stacks = profiler.finish(process).stacks
    assert sum(s.samples for s in stacks if s.labels.get("cgroup", "").endswith("inner")) > 70


def test_under_v1_a_brief_process_that_has_moved_lacks_its_parents_label(
    profiler, build, v1_cgroup
):
    (inner := v1_cgroup / "inner").mkdir()
    stayer, mover = (
        build("brief.c", f"-DNAME={n}", "-DMILLISECONDS=50") for n in ("stays", "goes")
    )
    script = (
        f"echo ready; read go; {stayer}; (echo 0 >{inner}/cgroup.procs; exec {mover}); echo; cat"
    )
    shell = profiler.spawn_ready(*in_cgroup(v1_cgroup, "sh", "-c", script))
    process = profiler.start_recording("--pid", shell.pid)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    os.write(shell.stdin.fileno(), b"\n")
    shell.stdout.readline()
    process.terminate()
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    parents = f"/{v1_cgroup.name}"
    assert {stack.labels["cgroup"] for stack in recorded.through("stays")} == {parents}
    assert parents not in {stack.labels.get("cgroup") for stack in recorded.through("goes")}
