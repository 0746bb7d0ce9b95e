"""A stack that lacks a runtime's frames or names is not complete, and the summary explains why."""

import re
import shutil
import signal
from collections import Counter

import pytest

from support.agents import RunningAgent
from support.jits import record_all_threads, replayed
from support.profiler import EBPFPROF, process_state, wait_until
from support.runtimes import conda
from support.tools import CROSS_GCC, run, skip_without, tool

pytestmark = pytest.mark.live

UNSUPPORTED = "runtime-unsupported"
PYTHON = "import sys\nsys.stdout.write('ready\\n')\nsys.stdout.flush()\nwhile True: pass"
LUA = "print('ready') io.stdout:flush() local n = 0 while true do n = n + 1 end"


def python(version):
    return conda(f"python={version}") / "bin" / "python"


# The program, its arguments, and a word of the remedy.
SPINNERS = {
    "python2.7": (lambda: python("2.7"), ["-c", PYTHON], "py-spy"),
    "lua": (lambda: tool("lua5.4"), ["-e", LUA], "debug.sethook"),
}


def spinning(profiler, name):
    program, arguments, _ = SPINNERS[name]
    return profiler.spawn_ready(program(), *arguments)


def outcomes(stacks):
    counts = Counter()
    for stack in stacks:
        counts[stack.labels["unwind"]] += stack.samples
    return counts


def warning_about(pid, text):
    [warning] = re.findall(rf"\S+ \(pid {pid}\) [a-z].*", text)
    return warning


@pytest.mark.parametrize("name", SPINNERS)
def test_the_stack_has_a_reason_and_the_summary_a_remedy(profiler, name):
    target = spinning(profiler, name)
    recorded = record_all_threads(profiler, target.pid)
    found = outcomes(recorded.stacks)
    assert found[UNSUPPORTED] >= 0.8 * found.total() > 0, found
    assert re.search(
        rf"{UNSUPPORTED}: .*\n +most often in \S+ \(pid {target.pid}\)", recorded.stderr
    )
    assert SPINNERS[name][2] in warning_about(target.pid, recorded.stderr)


def test_native_frames_are_kept_also_in_a_replay(profiler, tmp_path):
    target = spinning(profiler, "lua")
    process = profiler.spawn(EBPFPROF, "-F", 999, "--raw", "raw", "-d", "0.3", "--pid", target.pid)
    assert process.wait() == 0
    start = (f"[incomplete: {UNSUPPORTED}]", "__libc_start_main")
    stacks = replayed(tmp_path).through("lua_pcallk")
    assert {stack.user[:3:2] for stack in stacks} == {start}


def test_threads_that_run_no_script_stay_complete(profiler, build):
    target = profiler.spawn_ready(build("embedder.c", "-rdynamic"))
    recorded = record_all_threads(profiler, target.pid, ms=200)
    assert set(outcomes(recorded.through("lua_pcallk"))) == {UNSUPPORTED}
    assert set(outcomes(recorded.through("collect_garbage"))) == {"complete"}


def test_two_interpreters_in_one_process(profiler, build, tmp_path):
    library, source = tmp_path / "libR.so", "void Rf_eval(void) {}"
    run("gcc", "-shared", "-xc", "-", "-o", library, input=source)
    target = profiler.spawn_ready("env", f"LD_PRELOAD={library}", build("embedder.c", "-rdynamic"))
    assert set(outcomes(record_all_threads(profiler, target.pid).through("lua_pcallk"))) == {
        UNSUPPORTED
    }


def test_a_static_python_without_symbols(profiler, tmp_path):
    source = 'int main() { puts("ready"); fflush(0); for (;;) access("Fatal Python error", 0); }'
    flags = ["-static", "-s", "-include", "stdio.h", "-include", "unistd.h"]
    run("gcc", *flags, "-xc", "-", "-o", tmp_path / "python3.8", input=source)
    recorded = record_all_threads(profiler, profiler.spawn_ready("./python3.8").pid)
    assert set(outcomes(recorded.stacks)) == {UNSUPPORTED}


def test_an_old_32_bit_python(profiler, build, tmp_path):
    names = ["-Dlua_pcallk=_PyEval_EvalFrameDefault", "-Dcollect_garbage=Py_GetVersion"]
    shutil.copy(
        build("embedder.c", "-static", *names, compiler=CROSS_GCC["i386"]), tmp_path / "python3"
    )
    try:
        target = profiler.spawn_ready("./python3")
    except OSError:
        skip_without("a kernel that runs i386 programs")
    recorded = record_all_threads(profiler, target.pid, ms=200)
    assert set(outcomes(recorded.through("_PyEval_EvalFrameDefault"))) == {UNSUPPORTED}
    assert set(outcomes(recorded.through("Py_GetVersion"))) == {"complete"}
    assert "32 bits" in warning_about(target.pid, recorded.stderr)


def test_an_interpreter_that_is_detected_too_late(profiler):
    """A stopped recorder detects no interpreter, and the ring keeps the samples."""
    job = "/usr/bin/python3 -c 'import time\nwhile time.process_time() < 0.1: pass'"
    shell = profiler.spawn_ready("bash", "-c", f"echo ready; read -r -n1; {job}; echo done; read")
    recorder = profiler.start_recording("--pid", shell.pid)
    recorder.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(recorder.pid) == "T")
    shell.stdin.write(b"!")
    shell.stdin.flush()
    assert shell.stdout.readline() == b"done\n"
    recorder.send_signal(signal.SIGCONT)
    recorder.terminate()
    recorded = profiler.finish(recorder)
    stacks = recorded.through("_PyEval_EvalFrameDefault")
    assert set(outcomes(stacks)) == {"runtime-late"}


def test_the_agent_counts_incomplete_stacks_and_names_the_process(profiler):
    target = spinning(profiler, "lua")
    options = ["--interval", "1s", "-F", 99, "--listen", "127.0.0.1:0"]
    agent = RunningAgent(profiler, "--pid", target.pid, *options)
    agent.await_windows(2)
    assert agent.metric("ebpfprof_stacks_total", kind="cpu", unwind=UNSUPPORTED) > 0
    assert agent.metric("ebpfprof_stacks_total", kind="cpu", unwind="complete") == 0
    agent.stop()
    assert "debug.sethook" in warning_about(target.pid, agent.log())


def test_top_counts_incomplete_stacks(profiler):
    shown = run(EBPFPROF, "top", "--pid", spinning(profiler, "lua").pid, "-d", "1s")
    assert "100.0% incomplete" in shown
