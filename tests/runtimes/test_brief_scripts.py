"""Interpreters that live for 30 ms, and are started by a script that does not name them."""

from collections import Counter

import pytest

from support.agents import RunningAgent
from support.profiler import EBPFPROF
from support.profiles import Recorded
from support.runtimes import matrix
from support.tools import run, tool

pytestmark = pytest.mark.live

SCRIPTS = 200
# Each calls `work` until the process has used 30 ms of CPU time more than at its start.
INTERPRETERS = {
    "python": (
        ["/usr/bin/python3", "-S"],
        "import time\ndef work(): sum(n * n for n in range(999))\n"
        "end = time.process_time() + 0.03\nwhile time.process_time() < end: work()",
    ),
    "ruby": (
        ["ruby", "--disable-gems"],
        "def work = 999.times.sum { |n| n * n }\n"
        "def now = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)\n"
        "stop = now + 0.03\nwork while now < stop",
    ),
    "php": (
        ["php", "-n"],
        "<?php function work() { for ($n = 0; $n < 9999; $n++); }\n"
        "function now() { $u = getrusage();\n"
        "return $u['ru_utime.tv_usec'] + $u['ru_stime.tv_usec']; }\n"
        "for ($end = now() + 30000; now() < $end;) work();",
    ),
    "perl": (
        ["perl"],
        "use Time::HiRes 'clock'; sub work { my $sum; $sum += $_ for 1 .. 999 }\n"
        "my $end = clock() + 0.03; work() while clock() < $end;",
    ),
}


def write_loop(folder, name):
    (program, *options), source = INTERPRETERS[name]
    (folder / "job").write_text(source)
    command = " ".join([tool(program), *options, "job"])
    (folder / "loop").write_text(f"for n in $(seq {SCRIPTS}); do {command}; done")


def assert_have_frames(recorded, hertz):
    """Of the samples in which the interpreter runs code, or whose stacks are incomplete."""
    counts = Counter()
    for stack in recorded.stacks:
        reason = stack.user[0] if stack.user and stack.user[0].startswith("[incomplete") else None
        if reason or any(frame.file.endswith("job") for frame in recorded.source(stack)):
            counts[reason] += stack.samples
    assert counts[None] >= 0.98 * counts.total(), counts
    # Samples could also lack their frames without a reason.
    assert counts[None] >= 0.8 * SCRIPTS * 0.03 * hertz, counts


@pytest.mark.parametrize("name", matrix(*INTERPRETERS, default=["python"]))
def test_in_a_recording(profiler, name):
    write_loop(profiler.folder, name)
    assert_have_frames(profiler.record("-F", 499, "--", "sh", "loop"), 499)


@pytest.mark.parametrize("name", matrix(*INTERPRETERS, default=["perl"]))
def test_under_the_agent(profiler, name):
    write_loop(profiler.folder, name)
    shell = profiler.spawn_ready("sh", "-c", "echo ready; read go; sh loop; echo done; read end")
    options = ["--interval", "1s", "-F", 99, "--listen", "127.0.0.1:0"]
    agent = RunningAgent(profiler, "--pid", shell.pid, "--store", "store", *options)
    agent.await_windows(1)
    shell.stdin.write(b"\n")
    shell.stdin.flush()
    assert shell.stdout.readline() == b"done\n"
    agent.stop()
    stored = profiler.folder / "stored.pb.gz"
    run(EBPFPROF, "query", "--store", profiler.folder / "store", "-o", stored)
    assert_have_frames(Recorded(stored), 99)


@pytest.mark.parametrize("name", INTERPRETERS)
def test_a_launched_interpreter_is_never_late(profiler, name):
    write_loop(profiler.folder, name)
    recorded = profiler.record("--", *INTERPRETERS[name][0], "job")
    assert "runtime-late" not in {stack.labels["unwind"] for stack in recorded.stacks}
    assert any("work" in frame for stack in recorded.stacks for frame in stack.user)
