"""Cgroups as targets and as labels, also for processes that move or exit before they are read."""

import os
import signal

import pytest

from support.containers import app, in_cgroup, labels_of, new_cgroup, quoted, remove_cgroup
from support.profiler import let_spin, process_state, wait_until
from support.profiles import MAIN

pytestmark = pytest.mark.live

one_loader = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)
in_both_versions = pytest.mark.parametrize("cgroup", [1, 2], ids=["v1", "v2"], indirect=True)
in_v1 = pytest.mark.parametrize("cgroup", [1], ids=["v1"], indirect=True)

PERIODIC = (1_000_000, 200)
CHAIN = (*MAIN, "outer", "middle", "leaf")
CONTAINER_ID = "0123456789abcdef" * 4
POD_UID = "2c48913c-b29f-11e7-9350-020968147796"
POD = f"kubepods-pod{POD_UID.replace('-', '_')}.slice/cri-containerd-{CONTAINER_ID}.scope"


@pytest.fixture
def cgroup(request, tmp_path, profiler):
    """An empty cgroup, of v2 unless the test is parametrized."""
    with new_cgroup(getattr(request, "param", 2), tmp_path) as folder:
        yield folder
        profiler.close()  # ends the processes in the cgroup


@in_both_versions
def test_cgroup_with_its_descendants(profiler, build, cgroup):
    (cgroup / POD).mkdir(parents=True)
    profiler.spawn("nice", "-n5", app(build, "bystander", 60_000))
    profiler.spawn_ready(*in_cgroup(cgroup / POD, build("chain.c"), 60_000))
    mover = profiler.spawn_ready(build("family.c"), "born-later")
    process = profiler.start_recording("--cgroup", cgroup)
    (cgroup / "cgroup.procs").write_text(str(mover.pid))
    (cgroup / "new.service").mkdir()
    profiler.spawn(*in_cgroup(cgroup / "new.service", app(build, "newborn", 1500))).wait()
    mover.communicate(b"!")
    process.terminate()
    recorded = profiler.finish(process)

    names = ("cgroup", "systemd_unit", "container_id", "pod_uid")
    top, scope = f"/{cgroup.name}", os.path.basename(POD)
    in_pod, newborn = recorded.assert_chain(*CHAIN), recorded.assert_chain(*MAIN, "newborn")
    assert labels_of(in_pod, *names) == {(f"{top}/{POD}", scope, CONTAINER_ID, POD_UID)}
    assert labels_of(newborn, *names) == {(f"{top}/new.service", "new.service", None, None)}
    assert labels_of(recorded.assert_chain(*MAIN, "forks", "in_child"), "cgroup") == {(top,)}
    assert not recorded.through("bystander")


@one_loader
@in_both_versions
def test_a_process_that_leaves_the_cgroup(profiler, build, cgroup):
    (cgroup / "target").mkdir()
    script = f"read go; echo $$ >{cgroup}/cgroup.procs; sleep 2; exec {app(build, 'left')}"
    target = profiler.spawn(*in_cgroup(cgroup / "target", "sh", "-c", script))
    stayer = profiler.spawn_ready(*in_cgroup(cgroup / "target", build("chain.c"), 60_000))
    process = profiler.start_recording("--cgroup", f"/{cgroup.name}/target")
    target.communicate(b"\n")
    stayer.kill()
    stayer.wait()
    remove_cgroup(cgroup / "target")
    recorded = profiler.finish(process)
    recorded.assert_chain(*CHAIN)
    assert not recorded.through("left")
    assert recorded.stats["stopped_by"] == "target-exited"


@one_loader
@in_both_versions
def test_a_service_that_restarts(profiler, build, cgroup):
    service = cgroup / "a.service"
    service.mkdir()
    process = profiler.start_recording("--cgroup", service)
    remove_cgroup(service)
    service.mkdir()
    profiler.spawn(*in_cgroup(service, app(build, "again", 1500))).wait()
    process.terminate()
    profiler.finish(process).assert_chain(*MAIN, "again")


@one_loader
@in_both_versions
def test_labels_of_a_container_that_is_gone(profiler, build, cgroup):
    folder = cgroup / "docker" / CONTAINER_ID
    script = f"mkdir -p {folder}; {quoted(in_cgroup(folder, app(build, 'inside')))}; rmdir {folder}"
    recorded = profiler.record("--", "sh", "-c", f"sleep 0.5; {script}")
    assert labels_of(recorded.assert_chain(*MAIN, "inside"), "container_id") == {(CONTAINER_ID,)}


def move_in_and_end(mover, cgroup, profiler, process):
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    (cgroup / "cgroup.procs").write_text(str(mover.pid))
    mover.communicate(b"!")
    process.terminate()
    process.send_signal(signal.SIGCONT)
    return profiler.finish(process)


@one_loader
def test_a_process_that_moves_in_and_exits_is_recovered_from_history(profiler, build, cgroup):
    program = build("periodic.c")
    process = profiler.start_recording("--cgroup", cgroup, "--raw", profiler.folder / "a.raw")
    mover = profiler.spawn_ready(program, *PERIODIC)
    for _ in range(2):  # the raw file grows before each read of the rings
        size = (profiler.folder / "a.raw").stat().st_size
        wait_until(lambda: (profiler.folder / "a.raw").stat().st_size > size)  # noqa: B023
    recorded = move_in_and_end(mover, cgroup, profiler, process)
    assert recorded.stats["reasons"] == {}
    stacks = recorded.through("quarter0")
    assert {(stack.user[:4], stack.labels["executable"]) for stack in stacks} == {
        (MAIN, str(program))
    }


@one_loader
def test_a_process_that_predates_the_history_has_a_reason(profiler, build, cgroup):
    mover = profiler.spawn_ready(build("periodic.c"), *PERIODIC)
    process = profiler.start_recording("--cgroup", cgroup)
    recorded = move_in_and_end(mover, cgroup, profiler, process)
    assert set(recorded.stats["reasons"]) == {"mappings-lost"}


@one_loader
@in_v1
def test_under_v1_a_label_changes_with_the_move(profiler, build, cgroup):
    (inner := cgroup / "inner").mkdir()
    mover = profiler.spawn_ready(*in_cgroup(cgroup, build("chain.c"), 60_000))
    process = profiler.start_recording("--pid", mover.pid)
    let_spin(mover.pid, 100)
    (inner / "cgroup.procs").write_text(str(mover.pid))
    let_spin(mover.pid, 100)
    process.terminate()
    stacks = profiler.finish(process).stacks
    assert sum(s.samples for s in stacks if s.labels.get("cgroup", "").endswith("inner")) > 70


@one_loader
@in_v1
def test_under_v1_a_brief_process_that_has_moved_lacks_its_parents_label(profiler, build, cgroup):
    (inner := cgroup / "inner").mkdir()
    stayer, mover = (
        build("brief.c", f"-DNAME={n}", "-DMILLISECONDS=50") for n in ("stays", "goes")
    )
    script = (
        f"echo ready; read go; {stayer}; (echo 0 >{inner}/cgroup.procs; exec {mover}); echo; cat"
    )
    shell = profiler.spawn_ready(*in_cgroup(cgroup, "sh", "-c", script))
    process = profiler.start_recording("--pid", shell.pid)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    os.write(shell.stdin.fileno(), b"\n")
    shell.stdout.readline()
    process.terminate()
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    parents = f"/{cgroup.name}"
    assert {stack.labels["cgroup"] for stack in recorded.through("stays")} == {parents}
    assert parents not in {stack.labels.get("cgroup") for stack in recorded.through("goes")}
