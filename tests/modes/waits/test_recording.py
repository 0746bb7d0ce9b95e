"""`--mode offcpu` and `--mode wall`, against the times that the programs measure themselves.

A busy machine moves time from `running` to `runnable`, and lengthens every wait. So the tests sum
over all states, and check a single state only as far as the program guarantees it.
"""

import os
import signal
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from ebpfprof.capture.bpf import programs
from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.linux.btf import Btf
from ebpfprof.modes.waits.records import IOWAIT_FLAG
from ebpfprof.session.recording import RecordingSession

from support.containers import in_cgroup, new_cgroup
from support.probing import full, release
from support.profiler import EBPFPROF, process_state, wait_until
from support.profiles import MAIN, THREAD, Recorded
from support.tools import run, skip_without

pytestmark = pytest.mark.live

MS = 1_000_000
NAP = ("sleep_ns", "nanosleep", "clock_nanosleep")


@pytest.fixture
def waits(build):
    return build("waits.c")


@pytest.fixture
def cgroup(any_loader, tmp_path):
    with new_cgroup(2, tmp_path) as folder:
        yield folder
        any_loader.close()  # it ends the processes in it


def measured(output):
    return {name: int(ns) for name, ns in map(str.split, output.decode().splitlines())}


def by_label(stacks, label):
    times = Counter()
    for stack in stacks:
        times[stack.labels[label]] += stack.weight
    return times


def of_thread(recorded, tid):
    return [stack for stack in recorded.stacks if stack.labels["tid"] == tid]


def asleep_in(recorded, function):
    return [stack for stack in recorded.through(function) if stack.labels["state"] == "sleeping"]


def spawn_blocked(profiler, waits, *prefix):
    target = profiler.spawn_ready(*prefix, waits, "blocked")
    tids = os.listdir(f"/proc/{target.pid}/task")
    # The state is set before the switch, but wchan is 0 until after it.
    wait_until(lambda: "0" not in {Path(f"/proc/{tid}/wchan").read_text() for tid in tids})
    wait_until(lambda: {process_state(tid) for tid in tids} == {"S"})
    return target


def test_sleeps(profiler, waits):
    recorded = profiler.record("--mode", "offcpu", "--", waits, "naps", 10, 10 * MS)
    assert recorded.sample_types() == ["off_cpu/nanoseconds"]
    assert set(by_label(recorded.stacks, "state")) - {"io"} == {"sleeping", "runnable"}
    for function, asked in {"short_nap": 100 * MS, "long_nap": 300 * MS}.items():
        assert recorded.weight(function) == pytest.approx(measured(recorded.stdout)[function], 0.05)
        # Another tool on sched_switch changes the dropped frames, which splits an entry in two.
        stacks = [s for s in asleep_in(recorded, function) if "do_nanosleep" in s.kernel]
        [(user, kernel)] = {(stack.user, stack.kernel) for stack in stacks}
        assert user == (*MAIN, "naps", function, *NAP)
        assert kernel[-1] == "__schedule"
        assert sum(stack.weight for stack in stacks) > 0.7 * asked
    assert "sleeping  sleep_ns > nanosleep" in recorded.stderr


def test_lock_waits(any_loader, waits):
    recorded = any_loader.record("--mode", "offcpu", "--", waits, "locks")
    assert recorded.weight("take_lock") == pytest.approx(
        measured(recorded.stdout)["take_lock"], 0.05
    )
    stacks = [s for s in asleep_in(recorded, "take_lock") if "pthread_mutex_lock" in s.user]
    assert {stack.user[:4] for stack in stacks} == {(*THREAD, "contender", "take_lock")}


def test_waits_for_a_disk(any_loader, waits):
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
        if run("stat", "-fc", "%T", file.name).strip() in ("tmpfs", "ramfs"):
            skip_without("/var/tmp on a disk")
        file.write(os.urandom(1 << 16))
        file.flush()
        os.fsync(file.fileno())
        recorded = any_loader.record("--mode", "offcpu", "--", waits, "disk", file.name)
    times = by_label(recorded.through("read_disk"), "state")
    assert times["io"] > 0
    in_io = [s for s in recorded.through("read_disk") if any("io_schedule" in f for f in s.kernel)]
    assert set(by_label(in_io, "state")) <= {"io", "runnable"}


def test_calibration_finds_the_flag_behind_in_execve(monkeypatch, waits, any_loader):
    """That is `in_iowait`, unless a vendor has put something between them."""
    layout, memories = programs.layout_from_btf()._replace(task_iowait_bit=0), {}
    share = programs.BpfPrograms.shared
    monkeypatch.setattr(programs, "layout_from_btf", lambda: layout)
    monkeypatch.setattr(
        programs.BpfPrograms,
        "shared",
        lambda self, name, size: memories.setdefault(name, share(self, name, size)),
    )
    word, bit = divmod(Btf(Path(KERNEL_BTF).read_bytes()).bit_offset("task_struct.in_execve"), 32)
    target = RunningProcesses([spawn_blocked(any_loader, waits).pid])
    with closing(target), RecordingSession(target, CaptureOptions(mode="offcpu"), None):
        assert IOWAIT_FLAG.unpack_from(memories["iowait_flag"]) == (4 * word, 2 << bit)


def test_threads_that_compete_for_a_cpu(any_loader, waits):
    recorded = any_loader.record("--mode", "wall", "--", waits, "contention")
    assert recorded.sample_types() == ["wall/nanoseconds"]
    truth, tids = measured(recorded.stdout), by_label(recorded.through("compete"), "tid")
    assert len(tids) == 3
    for tid in tids:
        stacks = of_thread(recorded, tid)
        # Before and after the stretch that it times, a thread may wait for the CPU too.
        assert by_label(stacks, "state").total() > 0.95 * truth[f"elapsed-{tid}"]
        times = by_label([stack for stack in stacks if "compete" in stack.user], "state")
        assert times["runnable"] > times["running"] > 0.9 * truth[f"running-{tid}"]
        assert times["sleeping"] < 0.05 * times.total()


def test_running_time_that_the_sampler_misses(any_loader, waits):
    recorded = any_loader.record("--mode", "wall", "-F", "1", "--", waits, "brief")
    truth = measured(recorded.stdout)
    tids = [int(name.partition("-")[2]) for name in truth if name.startswith("running")]
    # A thread's CPU clock excludes interrupts and steal time.
    ratios = sorted(
        by_label(of_thread(recorded, tid), "state")["running"] / truth[f"running-{tid}"]
        for tid in tids
    )
    assert len(ratios) == 10
    assert ratios[0] > 0.95
    assert ratios[2] < 1.15
    assert recorded.stats["not_captured_seconds"] > 0.02


@pytest.mark.parametrize("mode", ["offcpu", full("wall")])
def test_threads_that_never_wake(any_loader, waits, mode):
    target = spawn_blocked(any_loader, waits)
    switches = Path(f"/proc/{target.pid}/status").read_text().partition("voluntary")[2]
    recorded = any_loader.record("--mode", mode, "--pid", target.pid, "-d", "200ms")
    assert {(s.user, s.labels["state"], s.labels["unwind"]) for s in recorded.stacks} == {
        ((*MAIN, "await_input", "read"), "sleeping", "complete"),
        ((*THREAD, "never_wake", "hang_on_frame_pointer", "pause"), "sleeping", "complete"),
    }
    assert [stack.weight for stack in recorded.stacks] == [recorded.message.duration_nanos] * 2
    assert "vfs_read" in recorded.through("await_input")[0].kernel
    assert Path(f"/proc/{target.pid}/status").read_text().endswith(switches), "it was never woken"


def test_each_thread_adds_up_to_the_elapsed_time(profiler, waits):
    """One spins, one sleeps throughout, and one wakes from a wait that began before the start."""
    target = profiler.spawn_ready(waits, "blocked", "and spinning")
    wait_until(lambda: process_state(target.pid) == "S")
    process = profiler.start_recording("--mode", "wall", "--pid", target.pid, "-d", "1")
    release(target)
    recorded = profiler.finish(process)
    elapsed = pytest.approx(recorded.message.duration_nanos, 0.05)
    assert list(by_label(recorded.stacks, "tid").values()) == [elapsed] * 3
    assert recorded.weight("never_wait") == elapsed
    assert asleep_in(recorded, "await_input")


def test_a_stopped_process_is_sleeping(any_loader, waits):
    target = spawn_blocked(any_loader, waits)
    target.send_signal(signal.SIGSTOP)
    wait_until(lambda: "signal" in Path(f"/proc/{target.pid}/wchan").read_text())
    recorded = any_loader.record("--mode", "offcpu", "--pid", target.pid, "-d", "200ms")
    [stack] = recorded.through("await_input")
    assert stack.labels["state"] == "sleeping"
    assert "do_signal_stop" in stack.kernel


@pytest.mark.full
def test_a_high_rate_is_sampled_without_bias(any_loader, waits):
    recorded = any_loader.record("--mode", "wall", "-F", "1999", "--", waits, "naps", 8000, 30_000)
    truth = measured(recorded.stdout)
    assert recorded.weight("rare_nap") == pytest.approx(truth["rare_nap"], 0.05)
    in_naps = truth["short_nap"] + truth["long_nap"]
    for function in ("short_nap", "long_nap"):
        assert recorded.weight(function) == pytest.approx(truth[function], abs=0.05 * in_naps)


def test_the_frequency_bounds_the_stacks_copied(any_loader, waits):
    target = any_loader.spawn_ready(waits, "ping-pong", 10**9)
    release(target)
    recorded = any_loader.record("--mode", "wall", "--pid", target.pid, "-F", "99", "-d", "1")
    elapsed = recorded.message.duration_nanos
    burst = 400
    assert 50 < recorded.stats["samples_taken"] < 2 * 99 * elapsed / 1e9 + burst
    assert list(by_label(recorded.stacks, "tid").values()) == [pytest.approx(elapsed, 0.05)] * 2


def test_replay_gives_the_same_profile(any_loader, waits, tmp_path):
    command = f"{waits} blocked <&3 & {waits} naps 2000 30000; kill $!"
    raw, replayed = tmp_path / "capture", tmp_path / "replayed.pb.gz"
    script = ("sh", "-c", f"exec 3<&0; {command}")
    process = any_loader.start("--mode", "wall", "--raw", raw, "--", *script)
    process.wait()
    recorded = any_loader.finish(process)
    run(EBPFPROF, "replay", raw, "-o", replayed)
    assert recorded.through("long_nap")
    assert Recorded(replayed).message == recorded.message


def test_losses_add_no_time(any_loader, waits):
    """The profiler is stopped, so its ring fills, and the rare nap comes after that."""
    target = any_loader.spawn("sh", "-c", f"read go; {waits} large-naps; exec cat")
    options = ("--mode", "offcpu", "--pid", target.pid)
    process = any_loader.start_recording(*options)
    process.send_signal(signal.SIGSTOP)
    target.stdin.write(b"\n")
    target.stdin.flush()
    truth = measured(b"".join(target.stdout.readline() for _ in range(3)))
    process.send_signal(signal.SIGCONT)
    process.send_signal(signal.SIGTERM)
    recorded = any_loader.finish(process)

    assert recorded.stats["lost"] > 100
    assert "Their time is still counted" in recorded.stderr
    assert min(stack.weight for stack in recorded.stacks) >= 0
    for function, time in truth.items():
        assert recorded.weight(function) <= 1.05 * time
    in_naps = [stack for stack in recorded.stacks if stack.labels["comm"] == "waits"]
    assert by_label(in_naps, "unwind")["not-captured"] > 0.9 * truth["rare_nap"]


def test_a_cgroup(any_loader, waits, cgroup):
    inside = in_cgroup(cgroup)
    member, _ = spawn_blocked(any_loader, waits, *inside), spawn_blocked(any_loader, waits)
    process = any_loader.start_recording("--mode", "offcpu", "--cgroup", cgroup)
    launched = any_loader.spawn(*inside, waits, "naps", 4, 20 * MS)
    truth = measured(launched.communicate()[0])
    process.terminate()
    recorded = any_loader.finish(process)
    assert set(by_label(recorded.stacks, "pid")) == {member.pid, launched.pid}
    assert recorded.weight("long_nap") == pytest.approx(truth["long_nap"], 0.05)
    assert recorded.weight("never_wake") == recorded.message.duration_nanos
