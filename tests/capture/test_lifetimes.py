"""Processes and files that are gone or replaced when their samples are read."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support.confinement import with_file_limit
from support.containers import make_root
from support.profiler import read_descriptors, wait_until
from support.profiles import MAIN
from support.tools import system_library, tool

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

CHAIN = (*MAIN, "outer", "middle", "leaf")


def brief(build, name, *flags):
    return build("brief.c", f"-DNAME={name}", *flags)


def test_programs_that_live_10_ms_and_are_then_deleted(profiler, build):
    names = [f"build{n}" for n in range(12)]
    # As configure scripts do it: one path, and most likely one inode number.
    script = "; ".join(
        f"cp {brief(build, name)} conftest; ./conftest; rm conftest" for name in names
    )
    for _ in range(5):  # a busy machine may not schedule us during such a short run
        recorded = profiler.record("-F", "4999", "--", "sh", "-c", script)
        named = [name for name in names if recorded.samples(name)]
        for name in named:
            stacks = recorded.assert_chain(*MAIN, name, at_least=1)
            assert len({stack.labels["pid"] for stack in stacks}) == 1, "no other run has its name"
        if len(named) >= len(names) - 1:
            return
    pytest.fail(f"only {named} were named")


def test_programs_that_exit_before_their_samples_are_read(profiler, build):
    names = [f"build{n}" for n in range(3)]
    target = profiler.spawn(
        "sh", "-c", "read go; " + "; ".join(str(brief(build, n)) for n in names)
    )
    process = profiler.start_recording("-F", "4999", "--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    target.communicate(b"\n")
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    for name in names:
        stacks = recorded.assert_chain(*MAIN, name, at_least=10)
        assert {stack.labels["executable"] for stack in stacks} == {str(brief(build, name))}


def test_a_reused_pid(profiler, build):
    programs = [brief(build, name, "-no-pie", "-DMILLISECONDS=80") for name in ("first", "second")]
    recorded = profiler.record("--", build("lifetimes.c"), "reuse-pid", *programs)
    first, second = (recorded.assert_chain(*MAIN, name) for name in ("first", "second"))
    assert len({stack.labels["pid"] for stack in first + second}) == 1
    assert {stack.labels["executable"] for stack in second} == {str(programs[1])}


def test_a_program_in_a_memfd(profiler, build):
    recorded = profiler.record("--", build("lifetimes.c"), "memfd", build("chain.c"))
    assert {s.labels["executable"] for s in recorded.assert_chain(*CHAIN)} == {"/memfd:in memory"}


def test_a_deleted_program_whose_brief_child_is_sampled_first(profiler, build, tmp_path):
    target = profiler.spawn_ready(shutil.copy(build("lifetimes.c"), tmp_path), "brief-child")
    (tmp_path / "lifetimes").unlink()
    process = profiler.start_recording("--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    os.write(target.stdin.fileno(), b"!")
    assert target.stdout.readline() == b"ready\n"
    process.send_signal(signal.SIGCONT)
    os.write(target.stdin.fileno(), b"!")
    assert target.stdout.readline() == b"ready\n"
    process.terminate()  # while the parent lives: it is the only way to the file
    recorded = profiler.finish(process)
    recorded.assert_chain(*MAIN, "forks_briefly", "in_child", at_least=3)
    recorded.assert_chain(*MAIN, "forks_briefly", "in_parent")


def test_a_touched_program_keeps_its_names(profiler, build, tmp_path):
    shutil.copy(build("chain.c"), tmp_path)
    profiler.record("--", "sh", "-c", "./chain 800; touch chain").assert_chain(*CHAIN)


def test_overwriting_one_copy_keeps_the_names_of_the_others(profiler, build, tmp_path):
    for name in ("first", "second"):
        make_root(tmp_path / name, build("chain.c"))
    script = "chroot first /app 500; chroot second /app 500; echo > first/app"
    stacks = profiler.record("--", "sh", "-c", script).assert_chain(*CHAIN)
    assert len({stack.labels["pid"] for stack in stacks}) == 2


def test_a_failed_file_system_loses_only_its_own_names(profiler, build, tmp_path):
    for name in ("real", "view"):
        (tmp_path / name).mkdir()
    shutil.copy(brief(build, "served", "-DMILLISECONDS=500"), tmp_path / "real")
    script = f"""
        {tool("bindfs")} -f -o attr_timeout=0 real view &
        until [ -e view/brief ]; do sleep 0.1; done
        view/brief; kill -KILL $!; {build("chain.c")}
    """
    recorded = profiler.record("--", "unshare", "--mount", "sh", "-c", script)
    recorded.assert_chain(*CHAIN)
    assert recorded.samples("brief") > 300


def test_a_library_that_is_rebuilt_between_two_dlopens(profiler, build, tmp_path):
    """The second may well get the first's path, address and inode number."""
    one, two = (build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}") for name in ("one", "two"))
    library = Path(shutil.copy(one, tmp_path / "plugin.so"))
    target = profiler.spawn_ready(build("family.c"), "reload", library)
    process = profiler.start_recording("--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    os.write(target.stdin.fileno(), b"!")
    assert target.stdout.read(14).endswith(b"ready\n")
    library.unlink()
    shutil.copy(two, library)
    os.write(target.stdin.fileno(), b"!")
    target.stdout.read(8)
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    recorded.assert_chain(*MAIN, "runs_again", "runs_plugin", "run", "two")


def test_a_replaced_library(profiler, build, tmp_path):
    one, two = (build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}") for name in ("one", "two"))
    library = Path(shutil.copy(one, tmp_path / "plugin.so"))
    preloading = ("env", f"LD_PRELOAD={library}", build("family.c"), "reload", library)
    target = profiler.spawn_ready(*preloading)
    library.unlink()
    shutil.copy(two, library)
    process = profiler.start_recording("--pid", target.pid)
    os.write(target.stdin.fileno(), b"!")
    assert target.stdout.read(14).endswith(b"ready\n")
    process.terminate()  # while the target lives: it is the only way to the file
    profiler.finish(process).assert_chain(*MAIN, "runs_plugin", "run", "one")


@pytest.mark.parametrize("is_running", [False, True])
def test_started_through_the_loader(profiler, build, is_running):
    command = (system_library("ld-linux-x86-64.so.2"), build("chain.c"))
    if is_running:
        recorded = profiler.record_spinning(profiler.spawn_ready(*command, 60_000).pid)
    else:
        recorded = profiler.record("--", *command)
    assert {s.labels["executable"] for s in recorded.assert_chain(*CHAIN)} == {str(command[1])}
    assert recorded.strings[recorded.message.mapping[0].filename] == str(command[1])


def test_odd_bytes_in_a_threads_name(profiler, build):
    recorded = profiler.record("--", build("lifetimes.c"), "odd-name")
    stacks = recorded.assert_chain(*MAIN, "oddly_named")
    assert {stack.labels["thread"] for stack in stacks} == {"a b\n\\xff\x1b"}
    assert "\x1b" not in recorded.stderr


def test_after_lost_records_mappings_are_read_from_proc(profiler, build):
    flood = f"read go; exec {build('lifetimes.c')} flood {build('chain.c')} 600"
    target = profiler.spawn("taskset", "-c", min(os.sched_getaffinity(0)), "sh", "-c", flood)
    process = profiler.start_recording("--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    target.stdin.write(b"\n")
    target.stdin.flush()
    assert target.stdout.readline() == b"ready\n"
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    assert recorded.stats["lost_records"] > 0
    assert "records of mappings were lost" in recorded.stderr
    recorded.assert_chain(*CHAIN, at_least=200)


def test_more_files_than_may_be_open(profiler, build, tmp_path):
    program = brief(build, "works", "-DMILLISECONDS=4")
    for n in range(100):
        shutil.copy(program, tmp_path / f"copy{n}")
    limited = with_file_limit(210 + 8 * os.cpu_count())
    script = "for round in 1 2; do for copy in ./copy*; do $copy; done; done"
    recorded = profiler.record("--", "sh", "-c", script, prefix=limited)
    assert len({s.labels["executable"] for s in recorded.assert_chain(*MAIN, "works")}) > 90
    assert "file-unreadable" not in recorded.stats["reasons"]


def test_a_deleted_program_is_closed(profiler, build, tmp_path):
    def is_held():
        return any("passing (deleted)" in link for link in read_descriptors(process.pid, "fd"))

    shutil.copy(build("chain.c"), tmp_path / "passing")
    script = f"./passing; rm passing; while :; do {brief(build, 'ticks')}; sleep 0.5; done"
    process = profiler.start_recording("--", "sh", "-c", script)
    wait_until(is_held)
    wait_until(lambda: not is_held())
    process.terminate()
    profiler.finish(process, -signal.SIGTERM).assert_chain(*CHAIN)
