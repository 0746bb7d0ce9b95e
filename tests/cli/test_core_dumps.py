"""No process that holds stack bytes dumps core."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from support.confinement import NOBODY, with_only
from support.profiler import EBPFPROF, Profiler, let_spin, read_descriptors, wait_until
from support.tools import skip_without

pytestmark = pytest.mark.live

UNLIMITED = (
    "prlimit",
    "--core=unlimited",
    "env",
    "--default-signal=QUIT",
)  # a shell's & ignores it
AS_NOBODY = with_only("bpf", "perfmon", "sys_admin", "sys_ptrace", "dac_override", user=NOBODY)


@pytest.fixture
def profiler(tmp_path):
    if resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY:
        skip_without("ulimit -Hc unlimited")
    with Profiler(tmp_path) as profiler:
        yield profiler


def assert_dies_without_a_core(process, number):
    process.send_signal(number)
    ending = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert (ending.si_code, ending.si_status) == (os.CLD_KILLED, number)


@pytest.mark.parametrize(
    ("prefix", "words"),
    [((), "record"), (AS_NOBODY, "record"), ((), "top"), ((), "agent --store store")],
    ids=["record", "not root", "top", "agent"],
)
def test_sigquit_dumps_no_core(profiler, build, prefix, words):
    target = profiler.spawn_ready(build("chain.c"), 60_000)
    process = profiler.spawn(*UNLIMITED, *prefix, EBPFPROF, *words.split(), "--pid", target.pid)
    wait_until(lambda: "anon_inode:[perf_event]" in read_descriptors(process.pid, "fd"))
    let_spin(target.pid, 50)
    assert_dies_without_a_core(process, signal.SIGQUIT)


def test_crash_dumps_no_core_and_the_command_keeps_its_limit(profiler):
    script = "ulimit -c; read line"
    process = profiler.start("--", "sh", "-c", script, prefix=UNLIMITED, stderr=subprocess.DEVNULL)
    assert process.stdout.readline() == b"unlimited\n"
    assert_dies_without_a_core(process, signal.SIGSEGV)


def test_replay_dumps_no_core(profiler):
    os.mkfifo(profiler.folder / "pipe")
    process = profiler.spawn(*UNLIMITED, EBPFPROF, "replay", "pipe")
    with Path(profiler.folder, "pipe").open("wb"):
        assert_dies_without_a_core(process, signal.SIGQUIT)
