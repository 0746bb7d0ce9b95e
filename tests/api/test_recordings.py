"""`ebpfprof.record`. A test that records its own process runs as a separate script."""

import os
import select
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ebpfprof

from support.profiler import TIMEOUT_S, Profiler, process_state, wait_until
from support.profiles import MAIN
from support.tools import compile_program

pytestmark = pytest.mark.live

PRELUDE = """
import ctypes, gc, os, resource, signal, sys, threading, time
from pathlib import Path
import ebpfprof
library = ctypes.PyDLL(sys.argv[1])  # which keeps the GIL
def weight(profile, function):
    return profile.filter(focus=f"^{function}$").total
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    compile_program("pauses.c", folder / "phases.so", "-shared", "-fPIC")
    compile_program("pauses.c", folder / "phases", "-g")
    return folder


@pytest.fixture
def processes(tmp_path):
    with Profiler(tmp_path) as profiler:
        yield profiler


@pytest.fixture
def script(processes, built):
    def start(text):
        program = PRELUDE + textwrap.dedent(text)
        command = (sys.executable, "-W", "error", "-P", "-c", program, built / "phases.so")
        return processes.spawn(*command, stderr=subprocess.PIPE)

    return start


def assert_passes(process):
    assert process.communicate(timeout=TIMEOUT_S)[1].decode() == ""
    assert process.returncode == 0


def test_block_is_profiled_and_the_process_is_left_as_it_was(script):
    text = """
        def state():
            limits = [resource.getrlimit(each) for each in range(16)]
            signals = signal.pthread_sigmask(0, ()), [signal.getsignal(n) for n in range(1, 32)]
            return limits, signals, gc.get_threshold(), os.listdir("/proc/self/task")

        resource.setrlimit(resource.RLIMIT_NOFILE, (500, 2000))
        was, descriptors = state(), os.listdir("/proc/self/fd")
        with ebpfprof.record(frequency=999, inline=False) as recording:
            assert state() == was
            library.before()
            recording.pause()
            library.during()
            recording.resume()
            with ebpfprof.record(mode="wall", inline=False) as inner:
                library.after()
        assert (state(), os.listdir("/proc/self/fd")) == (was, descriptors)
        assert Path(f"/proc/self/task/{os.getpid()}/children").read_text() == ""

        profile = recording.profile
        assert 30e6 < weight(profile, "before") and 30e6 < weight(profile, "after")
        assert weight(profile, "during") == 0 == weight(inner.profile, "before")
        assert {stack.labels["pid"] for stack in profile.stacks()} == {os.getpid()}
        assert (profile.sample_type, profile.unit) == ("cpu", "nanoseconds")
        assert (inner.profile.sample_type, recording.stats["pauses"]) == ("wall", 1)
        recording.pause()
        assert recording.stop() is profile
    """
    assert_passes(script(text))


def test_heap_of_a_block_that_forks_is_interrupted_and_fails(script):
    text = """
        try:
            options = {"children": False, "inline": False}
            with ebpfprof.record(mode="heap", sample_bytes=1, **options) as recording:
                if (child := os.fork()) == 0:
                    sys.exit()  # through __exit__, and the finalizers
                os.waitpid(child, 0)
                library.after()
                os.killpg(0, signal.SIGINT)  # as Ctrl-C does
                time.sleep(60)
        except KeyboardInterrupt:
            pass
        held = recording.profile.filter(focus="^after$")
        assert (held.total, held.filter(sample_type="alloc_objects").total) == (3000 + 4096, 4)
    """
    assert_passes(script(text))


def test_helper_ends_with_its_caller(script):
    process = script("""
        recording = ebpfprof.record()
        print(Path(f"/proc/self/task/{os.getpid()}/children").read_text(), flush=True)
        time.sleep(60)
    """)
    helper = os.pidfd_open(int(process.stdout.readline()))
    process.kill()
    assert select.select([helper], [], [], TIMEOUT_S)[0]
    os.close(helper)


def test_pid(processes, built):
    target = processes.spawn_ready(built / "phases")
    recording = ebpfprof.record(pid=target.pid, frequency=999)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(recording.wait)
        recording.pause()  # while another thread waits
        recording.resume()
        target.communicate(b"b")
    [hottest] = waiting.result().top(1)
    assert (hottest.function, recording.stats["stopped_by"]) == ("before", "target-exited")
    stack = max(recording.profile.stacks(), key=lambda stack: stack.weight)
    names = [frame.function for frame in reversed(stack.frames)]
    assert (names[0], *names[-3:]) == (MAIN[0], "main", "serves", "before")
    assert stack.frames[0].file.endswith("pauses.c")
    assert (recording.command_pid, recording.exit_status) == (None, None)


def test_the_caller_can_wait_for_a_duration(script):
    assert_passes(script("assert ebpfprof.record(duration=0.1, inline=False).wait().duration > 0"))


def test_command_outlives_the_duration(capfd):
    command = ["sh", "-c", "echo hello; exec sleep 60"]
    recording = ebpfprof.record(command=command, mode="offcpu", duration=0.3)
    wait_until(lambda: "sleep" in Path(f"/proc/{recording.command_pid}/comm").read_text())
    assert recording.stop().sample_type == "off_cpu"
    assert (recording.exit_status, process_state(recording.command_pid) != "Z") == (None, True)
    wait_until(lambda: len(os.listdir(f"/proc/{recording.command_pid}/fd")) == 3)
    os.kill(recording.command_pid, signal.SIGINT)
    assert 0 < recording.wait().duration < TIMEOUT_S
    assert (recording.exit_status, *capfd.readouterr()) == (130, "hello\n", "")
