"""A thread's totals, when switches are missed, the ring is full or its cgroup changes."""

import ctypes
import os
import re
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF
from ebpfprof.linux import bpf
from ebpfprof.syscalls import syscall

from support.containers import in_cgroup, new_cgroup
from support.probing import release
from support.profiler import cpu_ns, let_spin, process_state, wait_until
from support.tools import skip_without

pytestmark = pytest.mark.live

MS = 1_000_000
PIDFD_GETFD = 438


@pytest.fixture
def program(build):
    return build("idle_threads.c")


@pytest.fixture
def with_btf():
    if not os.path.exists(KERNEL_BTF):
        skip_without("a kernel with BTF")


def thread_times(lines):
    """By thread: its elapsed time, and its CPU time."""
    rows = ([*map(int, line.split())] for line in lines)
    return {tid: (elapsed, running) for tid, elapsed, running in rows}


def times(recorded, *states):
    """The time in these states, by thread."""
    sums = Counter()
    for stack in recorded.stacks:
        if stack.labels["state"] in states:
            sums[stack.labels["tid"]] += stack.weight
    return sums


def wait_until_blocked(tid):
    wait_until(lambda: process_state(tid) == "S" and Path(f"/proc/{tid}/wchan").read_text() != "0")


def hide_from_bpf(profiler_pid, tid, cleanup):
    """Takes the thread out of the profiler's map until `cleanup` ends, so its events are missed."""
    pidfd = os.pidfd_open(profiler_pid)
    cleanup.callback(os.close, pidfd)
    for path in Path(f"/proc/{profiler_pid}/fdinfo").iterdir():
        info = dict(re.findall(r"(\w+):\s+(\d+)\n", path.read_text()))
        if (info.get("map_type"), info.get("key_size")) == (str(bpf.HASH), "8"):
            break
    fd = syscall(PIDFD_GETFD, pidfd, int(path.name), 0)
    cleanup.callback(os.close, fd)
    size = int(info["value_size"])
    keys, values = list(bpf.keys_of(fd, 8)), bpf.all_values(fd, 8, size, 64)
    for n, key in enumerate(keys):
        value = values[n * size :][:size]
        if ctypes.c_uint32.from_buffer_copy(value, 20).value == tid:
            bpf.delete_element(fd, key)
            cleanup.callback(bpf.update_element, fd, key, value)
            return
    raise AssertionError("the thread is not followed")


@pytest.mark.usefixtures("with_btf")
def test_a_missed_wake_up_and_switch_in_are_repaired(profiler, program, tmp_path):
    flag = tmp_path / "flag"
    target = profiler.spawn_ready(program, "spin", 1, flag)
    process = profiler.start_recording("--mode", "wall", "--pid", target.pid)
    release(target)
    wait_until(lambda: len(os.listdir(f"/proc/{target.pid}/task")) == 2)
    [tid] = {*map(int, os.listdir(f"/proc/{target.pid}/task"))} - {target.pid}
    wait_until_blocked(tid)
    asleep = -time.monotonic_ns()
    time.sleep(1)
    with ExitStack() as cleanup:
        hide_from_bpf(process.pid, tid, cleanup)
        asleep += time.monotonic_ns()
        release(target)
        assert target.stdout.readline() == b"ready\n"
    let_spin(tid, 100)
    flag.touch()
    wait_until_blocked(tid)
    running = cpu_ns(tid)
    release(target)
    [(elapsed, _)] = thread_times(target.stdout).values()
    recorded = profiler.finish(process)

    assert times(recorded, "sleeping")[tid] > 0.95 * asleep
    assert 0.9 * running < times(recorded, "running")[tid] < running + asleep / 2
    assert times(recorded, "running", "runnable", "sleeping", "io")[tid] > 0.99 * elapsed
    assert recorded.stats["switches_repaired"] >= 1


@pytest.mark.usefixtures("with_btf")
@pytest.mark.full
def test_none_of_thousands_of_sleeps_is_missed(any_loader, program):
    """Some kernels omit switches. Without the repair, each would cost a thread 100 ms or more."""
    recorded = any_loader.record("--mode", "offcpu", "--", program, "naps", 600)
    truth, asleep = thread_times(recorded.stdout.splitlines()), times(recorded, "sleeping")
    asked = {tid: 12 * (100 + tid % 100) * MS for tid in truth}
    assert {tid for tid in truth if asleep[tid] < asked[tid] - 90 * MS} == set()


def test_threads_that_exit_while_the_ring_is_full(any_loader, program):
    count = 4000
    target = any_loader.spawn_ready(program, "exits", count)
    process = any_loader.start_recording("--mode", "offcpu", "-F", "9999", "--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    elapsed = -time.monotonic_ns()
    release(target)
    truth = thread_times([target.stdout.readline() for _ in range(count)])
    elapsed += time.monotonic_ns()
    process.send_signal(signal.SIGCONT)
    process.terminate()
    recorded = any_loader.finish(process)

    assert recorded.stats["lost"] > 0
    waited = times(recorded, "runnable", "sleeping", "io")
    assert [tid for tid in truth if not 150 * MS < waited[tid] < elapsed] == []


def test_blocked_threads_that_are_moved_into_or_out_of_a_cgroup(any_loader, program, tmp_path):
    with new_cgroup(2, tmp_path) as cgroup, ExitStack() as cleanup:
        cleanup.callback(any_loader.close)  # it ends the processes in it
        leaving = any_loader.spawn_ready(*in_cgroup(cgroup), program, "spin", 1, "flag")
        coming = any_loader.spawn_ready(program, "spin", 1, "flag")
        wait_until_blocked(leaving.pid)
        wait_until_blocked(coming.pid)
        launched = time.monotonic_ns()
        process = any_loader.start_recording("--mode", "offcpu", "--cgroup", cgroup)
        started = time.monotonic_ns()
        time.sleep(0.3)
        before = time.monotonic_ns()
        (Path(cgroup).parent / "cgroup.procs").write_text(str(leaving.pid))
        (Path(cgroup) / "cgroup.procs").write_text(str(coming.pid))
        after = time.monotonic_ns()
        time.sleep(1 + (started - launched) / 1e9)
        stopping = time.monotonic_ns()
        process.terminate()
        recorded = any_loader.finish(process)

    asleep, duration = times(recorded, "sleeping"), recorded.message.duration_nanos
    assert before - started <= asleep[leaving.pid] <= duration - (stopping - after)
    assert stopping - after <= asleep[coming.pid] <= duration - (before - started)
    assert {stack.labels["pid"] for stack in recorded.through("main")} == {leaving.pid, coming.pid}
