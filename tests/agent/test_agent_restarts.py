"""What an agent does with the locks and spools of an earlier one."""

import os
import signal
import sys

import pytest

from support.agents import RunningAgent
from support.profiler import wait_until
from support.push_servers import Pyroscope

pytestmark = pytest.mark.live

# On SIGPWR the agent forks a child that stays, as one does that reads a stalled file system.
FORKING_AGENT = """
import os, signal, sys
from ebpfprof.cli.main import main

def fork(*_):
    if os.fork() == 0:
        os.write(2, b"forked\\n")
        while True:
            signal.pause()

signal.signal(signal.SIGPWR, fork)
sys.exit(main())
"""


@pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)
def test_a_child_that_outlives_the_agent_holds_no_lock(profiler, tmp_path):
    target, server = profiler.spawn("sleep", "infinity"), profiler.enter_context(Pyroscope())
    options = ("--pid", target.pid, "--push", server.url, "--store", tmp_path / "store")
    first = RunningAgent(profiler, *options, program=(sys.executable, "-P", "-c", FORKING_AGENT))
    first.process.send_signal(signal.SIGPWR)
    first.await_log("forked")
    profiler.callback(os.killpg, first.process.pid, signal.SIGKILL)
    first.process.kill()
    first.process.wait()
    RunningAgent(profiler, *options).stop()


@pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)
def test_batches_for_a_former_destination_are_logged(profiler, build, tmp_path):
    target, dead = profiler.spawn_ready(build("chain.c"), 600_000), Pyroscope()
    profiler.callback(dead.stop)
    options = ("--pid", target.pid, "--spool", tmp_path / "spool", "--interval", "200ms")
    first = RunningAgent(profiler, *options, "--push", dead.url)
    wait_until(lambda: list(tmp_path.glob("spool/*/*.parcel")))
    first.stop()
    [folder] = (tmp_path / "spool").iterdir()
    assert "former destination" not in first.log()
    second = RunningAgent(profiler, *options, "--push", f"{dead.url}/moved")
    assert f"{folder} has batches for a former destination" in second.log()
