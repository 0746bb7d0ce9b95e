"""Files of a target that are unloaded, overwritten, or on a file system that stalls."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support.agents import RunningAgent
from support.mounts import MountNamespace
from support.profiler import EBPFPROF, let_spin, wait_until
from support.profiles import MAIN, Recorded

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

CHAIN = (*MAIN, "outer", "middle", "leaf")
FREE_WITHIN_S = 5


def full(value):
    return pytest.param(value, marks=pytest.mark.full)


def plugin(build, name, *flags):
    return build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}", *flags)


def load(target, library):
    os.write(target.stdin.fileno(), os.fsencode(library) + b"\n")
    assert target.stdout.readline() == b"ready\n"


def await_unmount(mounts, folder):
    wait_until(lambda: mounts.run("umount", folder), interval_s=0.1, timeout_s=FREE_WITHIN_S)


@pytest.mark.parametrize("mode", ["cpu", "heap", "debuginfod", full("offcpu"), full("wall")])
def test_the_mount_of_an_unloaded_library_is_free_though_no_sample_comes(profiler, build, mode):
    mounts = MountNamespace(profiler)
    folder = mounts.tmpfs("memory", plugin(build, "one", *["-DALLOCATES"] * (mode == "heap")))
    target = profiler.spawn_ready(*mounts.prefix, build("unloads.c"))
    cache = {"DEBUGINFOD_CACHE_PATH": str(profiler.folder / "cache")}
    servers = {"DEBUGINFOD_URLS": f"file://{profiler.folder}"} if mode == "debuginfod" else {}
    options = () if servers else ("--mode", mode)
    process = profiler.start_recording(
        "--pid", target.pid, *options, prefix=mounts.prefix, env=os.environ | cache | servers
    )
    load(target, folder / "plugin")
    await_unmount(mounts, folder)
    process.terminate()
    recorded = profiler.finish(process)
    if mode != "offcpu":
        assert (*MAIN, "run") in {stack.user[: len(MAIN) + 1] for stack in recorded.stacks}


def test_a_trace_frees_the_mount_and_probes_the_library_again(profiler, tracer, build):
    mounts = MountNamespace(tracer)
    folders = [mounts.tmpfs(name, plugin(build, "one")) for name in ("first", "second")]
    assert mounts.run("mount", "--bind", folders[0], folders[1])
    target = tracer.spawn_ready(*mounts.prefix, build("unloads.c"))
    patterns = ("--func", "plugin:one", "--func", "absent", "--args", "str")
    process = tracer.start_recording("--pid", target.pid, *patterns)
    for folder in folders[::-1]:
        load(target, folder / "plugin")
        await_unmount(mounts, folder)
    process.terminate()
    assert tracer.finish(process).counts == {"one": 2}


@pytest.mark.parametrize("command", ["agent", full("raw")])
def test_the_agent_and_a_raw_capture_free_the_mount(profiler, build, command):
    mounts = MountNamespace(profiler)
    folder = mounts.tmpfs("memory", build("chain.c"))
    target = profiler.spawn(*mounts.prefix, "sh", "-c", f"read go; {folder}/chain 1500; exec cat")
    if command == "agent":
        RunningAgent(profiler, "--pid", target.pid, "--interval", "1s")
    else:
        profiler.spawn(EBPFPROF, "--pid", target.pid, "--raw", "capture.raw")
        wait_until(lambda: any(path.stat().st_size for path in profiler.folder.glob("*capture*")))
    load(target, "go")
    os.write(target.stdin.fileno(), b"ended\n")
    assert target.stdout.readline() == b"ended\n"
    await_unmount(mounts, folder)


def test_a_copy_that_runs_from_another_mount_does_not_keep_the_first_busy(profiler, build):
    mounts = MountNamespace(profiler)
    program = build("chain.c", "-static")
    roots = [mounts.tmpfs(name, program) for name in ("first", "second")]
    script = "read go; chroot first /chain 600 >/dev/null; exec chroot second /chain 60000"
    target = profiler.spawn(*mounts.prefix, "sh", "-c", script)
    process = profiler.start_recording("--pid", target.pid)
    load(target, "go")
    await_unmount(mounts, roots[0])
    let_spin(target.pid)
    process.terminate()
    assert len({stack.labels["pid"] for stack in profiler.finish(process).through("leaf")}) == 2


@pytest.mark.parametrize("build_id", ["none", full("sha1")])
def test_a_program_that_is_overwritten_by_one_of_equal_size_and_mtime(profiler, build, build_id):
    flags = ("-DMILLISECONDS=1200", f"-Wl,--build-id={build_id}")
    one, two = (build("brief.c", f"-DNAME={name}", *flags) for name in ("one", "two"))
    assert one.stat().st_size == two.stat().st_size
    shutil.copy2(one, profiler.folder / "app")
    script = f"./app & echo $!; wait; cat {two} > app; touch -r {one} app; ./app"
    recorded = profiler.record("--", "sh", "-c", script)
    first = int(recorded.stdout)
    assert first not in {stack.labels["pid"] for stack in recorded.through("two")}
    assert {stack.labels["pid"] for stack in recorded.through("one")} <= {first}
    recorded.assert_chain(*MAIN, "two", at_least=500)


def test_a_program_without_a_build_id_keeps_its_names_when_it_is_moved(profiler, build):
    shutil.copy(build("chain.c", "-Wl,--build-id=none"), profiler.folder)
    script = "./chain 1200; chmod go-r chain; mv chain old; rm old"
    profiler.record("--", "sh", "-c", script).assert_chain(*CHAIN)


class StallableTarget:
    """Two spinning children of one shell: one runs from a file system that can be stalled."""

    def __init__(self, profiler, build):
        self._switch = profiler.folder / "stalled"
        mounts, source = MountNamespace(profiler), build("chain.c").parent
        folder = mounts.serve(build, source, self._switch)
        local = build("brief.c", "-DNAME=local", "-DMILLISECONDS=60000")
        script = f"{local} & echo $!; {folder}/chain 60000 & wait"
        self.shell = profiler.spawn(*mounts.prefix, "sh", "-c", script)
        self.local_pid = int(self.shell.stdout.readline())
        assert self.shell.stdout.readline() == b"ready\n"
        profiler.callback(self.answer)

    def stall(self):
        self._switch.touch()

    def answer(self):
        self._switch.unlink(missing_ok=True)


def test_a_program_on_fuse_has_its_names(profiler, build):
    stallable = StallableTarget(profiler, build)
    process = profiler.start_recording("--pid", stallable.shell.pid)
    let_spin(stallable.local_pid, 300)
    process.terminate()
    profiler.finish(process).assert_chain(*CHAIN)


@pytest.mark.parametrize("is_stalled_from_the_start", [False, full(True)])
def test_a_stalled_file_loses_only_its_own_frames(profiler, build, is_stalled_from_the_start):
    stallable = StallableTarget(profiler, build)
    if is_stalled_from_the_start:
        stallable.stall()
    process = profiler.start_recording("--pid", stallable.shell.pid)
    let_spin(stallable.local_pid, 1000)
    stallable.stall()
    process.terminate()
    recorded = profiler.finish(process)
    recorded.assert_chain(*MAIN, "local", at_least=500)
    assert not recorded.stats["lost"]
    assert "chain: " in recorded.stderr
    assert "its file system does not answer" in recorded.stderr
    theirs = [stack for stack in recorded.stacks if stack.labels["comm"] == "chain"]
    assert "complete" not in {stack.labels["unwind"] for stack in theirs}
    stalled = [stack for stack in theirs if stack.labels["unwind"] == "file-stalled"]
    assert sum(stack.samples for stack in stalled) > 100
    if not is_stalled_from_the_start:  # all its frames are there, under the reason
        assert len(max(stalled, key=lambda stack: stack.samples).user) == 1 + len(CHAIN)


def stalled_program(runner, build):
    stallable = StallableTarget(runner, build)
    children = Path(f"/proc/{stallable.shell.pid}/task/{stallable.shell.pid}/children").read_text()
    [pid] = set(map(int, children.split())) - {stallable.local_pid}
    stallable.stall()
    return pid


STALL = "/chain to set probes: its file system does not answer; check the mount"


@pytest.mark.full
def test_a_trace_reports_the_stall_that_hides_its_function(profiler, tracer, build):
    pid = stalled_program(tracer, build)
    assert STALL in tracer.refusal("--func", "leaf", "--pid", pid, "-d", "1")
    assert STALL in tracer.refusal("--func", "leaf", "--pid", pid, "--list")


@pytest.mark.parametrize("options", [("--func", "libc:malloc"), ("--mode", "heap")])
def test_probes_in_other_files_work_and_the_stall_is_reported(profiler, tracer, build, options):
    runner = tracer if "--func" in options else profiler
    pid = stalled_program(runner, build)
    assert STALL in runner.record(*options, "--pid", pid, "-d", "0.1").stderr


def test_the_agent_survives_a_stall_and_can_be_restarted(profiler, build):
    stallable = StallableTarget(profiler, build)
    options = ("--pid", stallable.shell.pid, "--interval", "500ms", "-F", "99", "--listen", "0")
    stallable.stall()
    for ending in (signal.SIGKILL, signal.SIGTERM):
        agent = RunningAgent(profiler, *options)
        agent.await_log("does not answer")
        agent.await_windows(2)
        agent.process.send_signal(ending)
        agent.finish(-ending if ending == signal.SIGKILL else 0)

    agent = RunningAgent(profiler, *options)
    agent.await_log("does not answer")
    stallable.answer()
    agent.await_windows(2)
    pulled = Path(profiler.folder / "pulled.pb.gz")
    pulled.write_bytes(agent.get("/debug/pprof/profile?seconds=1")[1])
    assert {stack.user for stack in Recorded(pulled).ending_in("leaf")} == {CHAIN}
    agent.stop()
