"""A JIT compiler that is known only by its perf map or its jitdump."""

import os
import shutil

import pytest

from support.jits import assert_chain, chains, files_of, in_container, replayed, spawn_jit
from support.runtimes import matrix

pytestmark = pytest.mark.live

NOBODY = 65534
NAMES = {"main", "first one", "second", "written in halves"}
each_format = pytest.mark.parametrize("form", ["map", "dump"])


@pytest.fixture(scope="session")
def compiler(build):
    return build("jit/compiler.c")


def is_own(name):
    return name in NAMES or name.startswith("in_")


def assert_all_named(recorded, form):
    # A map has no times, so its share at a reused address varies. test_jit_files.py tests the rule.
    share = 0 if form == "map" else 1
    assert_chain(recorded, ("main", "first one", "in_first"), is_own, 50, share)
    assert_chain(recorded, ("main", "second", "in_second"), is_own, 50, 1)
    assert_chain(recorded, ("main", "second", "in_child"), is_own, 30, 1)
    halved = chains(recorded, "in_halved", is_own)
    assert halved["complete", "main", "written in halves", "in_halved"] >= 50
    assert not [name for stack in recorded.stacks for name in stack.user if name == "written in"]


@each_format
def test_reused_addresses_half_written_records_and_a_fork(profiler, compiler, form):
    recorded = profiler.record_after_go(spawn_jit(profiler, compiler, form), "--raw", "raw")
    assert_all_named(recorded, form)
    assert replayed(profiler.folder).chains() == recorded.chains()


def test_code_that_is_listed_after_its_last_sample(profiler, compiler):
    target = spawn_jit(profiler, compiler, "dump", "late")
    process = profiler.start_recording("--pid", target.pid, "--raw", "raw")
    target.stdin.write(b"!")
    target.stdin.flush()
    assert target.stdout.readline() == b"ready\n"
    process.terminate()
    recorded = profiler.finish(process)
    assert all("second" in stack.user for stack in recorded.ending_in("in_second"))
    for stack in recorded.ending_in("in_second"):
        assert "main" in stack.user
        assert stack.labels["unwind"] in ("complete", "not-in-jit-map")
    assert recorded.samples("second") > 30
    assert replayed(profiler.folder).chains() == recorded.chains()


@pytest.mark.parametrize("form", matrix("map", "dump", default=["dump"]))
def test_in_a_container_from_a_capture_alone(profiler, compiler, form, tmp_path):
    shutil.copy(compiler, tmp_path)
    command = in_container(tmp_path, "./compiler", form)
    process = profiler.spawn(profiler.program, "-F", 999, "--raw", "raw", "--", *command)
    process.communicate(b"!")
    for dump in tmp_path.glob("jit-1.dump"):
        dump.unlink()
    assert_all_named(replayed(tmp_path), form)


def test_a_file_of_the_same_user_is_read(profiler, compiler):
    capabilities = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    target = spawn_jit(profiler, "setpriv", "--reuid", NOBODY, *capabilities, compiler, "map")
    assert files_of(target.pid)[0].stat().st_uid == NOBODY
    assert_all_named(profiler.record_after_go(target), "map")


@each_format
def test_a_file_of_another_user_is_not_read(profiler, compiler, form, tmp_path):
    target = spawn_jit(profiler, compiler, form, "unread")
    file = files_of(target.pid)[0] if form == "map" else tmp_path / f"jit-{target.pid}.dump"
    os.chown(file, NOBODY, NOBODY)
    recorded = profiler.record_after_go(target)
    assert recorded.stderr.count(f"{file.name} is not read: it belongs to neither") == 1
    assert recorded.samples("in_first") > 50
    assert not recorded.through("first one")
    assert {stack.labels["unwind"] for stack in recorded.through("in_first")} == {"no-jit-map"}
