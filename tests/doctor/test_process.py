"""`ebpfprof doctor --pid`, on processes whose runtimes are known."""

import json
import subprocess

import pytest

from support.profiler import EBPFPROF, TIMEOUT_S, Profiler
from support.tools import tool

pytestmark = pytest.mark.live

LUA = "print('ready') io.stdout:flush() io.read()"


def doctor(*arguments):
    command = [EBPFPROF, "doctor", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)


@pytest.mark.parametrize(
    ("command", "runtime", "verdict", "status"),
    [
        (["sh", "-c", "echo ready; read line"], "No language runtime", "ok", 0),
        (["perl", "-e", '$| = 1; print "ready\\n"; <STDIN>'], "Perl 5.", "ok", 0),
        (["lua5.4", "-e", LUA], "native frames only: it runs Lua", "limited", 3),
    ],
    ids=["native", "perl", "unsupported"],
)
def test_an_idle_process(tmp_path, command, runtime, verdict, status):
    with Profiler(tmp_path) as profiler:
        done = doctor("--json", "--pid", profiler.spawn_ready(tool(command[0]), *command[1:]).pid)
    assert (done.returncode, done.stderr) == (status, "")
    found, stacks = json.loads(done.stdout)["findings"]
    assert runtime in found["found"]
    assert (stacks["check"], stacks["verdict"]) == ("stacks", verdict)
    assert ("debug.sethook" in stacks["cure"]) == (verdict == "limited")


def test_a_process_that_has_ended():
    with subprocess.Popen(["true"]) as ended:
        pass
    done = doctor("--pid", ended.pid)
    assert done.returncode == 1
    assert str(ended.pid) in done.stderr
    assert "Traceback" not in done.stderr
