"""The locks of the store and the spool end with the agent, whatever it has forked."""

import os
import signal
import sys

import pytest

from support.agents import RunningAgent
from support.push_servers import Pyroscope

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
