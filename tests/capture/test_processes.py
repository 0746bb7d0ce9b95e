"""Which processes a recording covers, and that each sample gets the mappings of its time."""

import shutil

import pytest

from ebpfprof.events import Exited, Mapped
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader

from support.profiler import process_state, wait_until
from support.profiles import MAIN, THREAD
from support.tools import symbols_of

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")


def pids_in(recorded):
    return {stack.labels["pid"] for stack in recorded.stacks}


def test_attaches_to_its_targets_and_no_others(profiler, build):
    first, second, _bystander = (profiler.spawn_ready(build("chain.c"), 60_000) for _ in range(3))
    recorded = profiler.record("--pid", f"{first.pid},{second.pid}", "-d", "500ms")
    recorded.assert_chain(*CHAIN)
    assert pids_in(recorded) == {first.pid, second.pid}
    assert recorded.stats["stopped_by"] == "duration"
    assert first.poll() is None


def test_an_exec_that_changes_privileges_is_not_an_exit(profiler, build):
    """perf reports it as one. The process would then lose its runtime's frames and its probes."""
    profiler.record("--raw", "raw", "--", "setpriv", "--ruid=1", build("chain.c"))
    with open(profiler.folder / "raw", "rb") as file:
        kinds = [type(event) for event in RawReader(file, "raw", SavedFiles([])).events()]
    assert Mapped in kinds
    assert Mapped not in kinds[[*kinds, Exited].index(Exited) :]


def test_forked_children_inherit_mappings(profiler, build):
    recorded = profiler.record("--", build("family.c"), "fork")
    for function in ("in_parent", "in_child", "in_grandchild"):
        recorded.assert_chain(*MAIN, "forks", function)
    assert len(pids_in(recorded)) == 3


def test_threads_and_children_started_after_attaching(profiler, build):
    target = profiler.spawn_ready(build("family.c"), "born-later")
    recorded = profiler.record_after_go(target)
    recorded.assert_chain(*MAIN, "forks", "in_grandchild")
    for stack in recorded.assert_chain(*THREAD, "worker", "in_thread"):
        assert stack.labels["tid"] != stack.labels["pid"] == target.pid
        assert (stack.labels["comm"], stack.labels["thread"]) == ("family", "worker")
    assert recorded.stats["stopped_by"] == "target-exited"


def test_children_started_before_attaching(profiler, build):
    recorded = profiler.record_after_go(profiler.spawn_ready(build("family.c"), "child-before"))
    recorded.assert_chain(*MAIN, "forks", "in_child")
    recorded.assert_chain(*MAIN, "forks", "in_grandchild")


def test_no_children_keeps_threads(profiler, build):
    target = profiler.spawn_ready(build("family.c"), "born-later")
    recorded = profiler.record_after_go(target, "--no-children")
    recorded.assert_chain(*THREAD, "worker", "in_thread")
    assert pids_in(recorded) == {target.pid}


def test_no_children_of_a_command(profiler, build):
    recorded = profiler.record("--no-children", "--", build("family.c"), "fork")
    recorded.assert_chain(*MAIN, "forks", "in_parent")
    assert len(pids_in(recorded)) == 1


def test_main_thread_exits_while_recording(profiler, build):
    recorded = profiler.record("--", build("family.c"), "main-exits")
    recorded.assert_chain(*THREAD, "worker", "in_thread")


def test_main_thread_exited_before_attaching(profiler, build):
    target = profiler.spawn_ready(build("family.c"), "main-exits", "and-the-worker-waits")
    wait_until(lambda: process_state(target.pid) == "Z")
    profiler.record_after_go(target).assert_chain(*THREAD, "worker", "in_thread")


def test_samples_inside_clone(profiler, build):
    recorded = profiler.record("-F", "4999", "--", build("family.c"), "thread-churn")
    in_clone = {stack.user for stack in recorded.stacks if stack.user[-1:] == ("clone3",)}
    parent = (*MAIN, "run_thread", "pthread_create", "create_thread", "__clone_internal", "clone3")
    assert parent in in_clone
    assert in_clone <= {parent, ("clone3",)}
    assert recorded.stats["complete_share"] > 0.995


def test_exec_replaces_code_at_the_same_addresses(profiler, build):
    first, second = build("family.c", "-no-pie"), build("chain.c", "-no-pie")
    recorded = profiler.record("--", first, "exec", second)
    assert {s.labels["comm"] for s in recorded.assert_chain(*MAIN, "in_parent")} == {"family"}
    assert {s.labels["comm"] for s in recorded.assert_chain(*CHAIN)} == {"chain"}


def test_library_replaced_at_the_same_address(profiler, build):
    plugins = [build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}") for name in ("one", "two")]
    recorded = profiler.record("--", build("family.c"), "plugins", *plugins)
    assert recorded.stdout[:8] == recorded.stdout[8:], "the loader reused the address"
    recorded.assert_chain(*MAIN, "runs_plugin", "run", "one")
    recorded.assert_chain(*MAIN, "runs_plugin", "run", "two")


def test_deleted_program(profiler, build, tmp_path):
    program = tmp_path / "a name\nwith \udcff odd bytes"
    shutil.copy(build("chain.c"), program)
    target = profiler.spawn_ready(program, 60_000)
    program.unlink()
    shutil.copy(build("frames.c"), program)
    recorded = profiler.record_spinning(target.pid)
    recorded.assert_chain(*CHAIN)
    assert f"{tmp_path}/a name\nwith \\xff odd bytes" in recorded.strings
    assert "a name\\nwith \\xff odd bytes" in recorded.stderr


def test_command_is_recorded_from_its_first_instruction(profiler, build):
    options = ("--event", "page-faults", "-F", "100000")
    recorded = profiler.record(*options, "--", build("chain.c"), "1")
    assert recorded.chains()[("_start",)] >= 1, "the loader's first instruction faults"
    assert {stack.labels["comm"] for stack in recorded.stacks} == {"chain"}


def test_inside_a_pid_namespace(profiler, build):
    profiler.spawn_ready(build("chain.c"), 60_000)  # a bystander, outside it
    prefix = ("unshare", "--pid", "--fork", "--mount-proc")
    recorded = profiler.record("--", build("family.c"), "fork", prefix=prefix)
    recorded.assert_chain(*MAIN, "forks", "in_grandchild")
    assert len(pids_in(recorded)) == 3
    assert max(pids_in(recorded)) < 20


def test_a_coroutines_stack_top_is_learned(profiler, build):
    recorded = profiler.record("--", build("family.c"), "coroutine")
    recorded.assert_chain("__start_context", "in_coroutine")
    assert recorded.stats["stack_bytes"] / recorded.samples() < 50_000, "not the limit each time"


def test_a_rebuilt_program_does_not_name_the_previous_builds_samples(profiler, build):
    first, second = build("family.c"), build("frames.c")
    for replace in ("rm -f", "true"):  # a new file that may get the same inode, or the same file
        script = f"cp {first} program; ./program fork; {replace} program; cp {second} program"
        recorded = profiler.record("--", "sh", "-c", script)
        names = {name for stack in recorded.stacks for name in stack.user}
        assert recorded.samples() > 100
        assert not names & (set(symbols_of(second)) - set(symbols_of(first)))


def test_processes_share_one_vdso(profiler, build):
    script = f"for n in 1 2 3; do {build('frames.c')} vdso; done"
    recorded = profiler.record("--", "sh", "-c", script)
    assert [recorded.strings[m.filename] for m in recorded.message.mapping].count("[vdso]") == 1


def test_samples_inside_exec_are_kernel_only(profiler):
    recorded = profiler.record(
        "-F", "9999", "--", "sh", "-c", "for n in $(seq 1000); do /bin/true; done"
    )
    loading = [stack for stack in recorded.stacks if "load_elf_binary" in stack.kernel]
    assert len(loading) > 50
    assert {stack.labels["unwind"] for stack in loading} <= {"kernel-only", "complete"}
    assert recorded.stats["complete_share"] > 0.995
