"""`ebpfprof trace`: what it probes, and what it writes."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from support.containers import new_cgroup
from support.probing import full
from support.profiler import EBPFPROF, process_state, read_descriptors, wait_until
from support.profiles import MAIN, THREAD
from support.tools import assemble, go_pprof, run
from support.tracer import both_loaders

pytestmark = pytest.mark.live

ROUND = "t_outer(t_twice(t_leaf t_leaf) t_leaf)"


def rounds(count):
    return {"t_outer": count, "t_twice": count, "t_leaf": 3 * count}


def has_link_for(tracer_pid, pid):
    return any(f"pid:\t{pid}\n" in text for text in read_descriptors(tracer_pid, "fdinfo"))


@both_loaders
def test_launched_command(tracer, build):
    traced = tracer.record("--func", "t_*", "--", build("calls.c"), "nested", 50)
    assert traced.stdout.decode() == run(build("calls.c"), "nested", 50)
    assert traced.counts == rounds(50)
    assert [track.nesting for track in traced.tracks] == [" ".join([ROUND] * 50)]
    assert (traced.stats["gap_count"], traced.stats["lost_events"]) == (0, 0)

    outer = (*MAIN, "repeat", "t_outer")
    calls = {}
    for stack in traced.stacks:
        calls[stack.user] = calls.get(stack.user, 0) + stack.values["calls"]
    assert calls == {
        outer: 50,
        (*outer, "t_leaf"): 50,
        (*outer, "between", "t_twice"): 50,
        (*outer, "between", "t_twice", "t_leaf"): 100,
    }
    own_times = [function["self_ns"] for function in traced.functions.values()]
    assert sum(own_times) == traced.functions["t_outer"]["total_ns"] == traced.weight("main")
    assert "t_twice" in go_pprof("-top", "-sample_index=calls", tracer.output)
    cost = traced.stats["probe_cost"]
    assert cost["hits"] == 500
    assert 0 < cost["bpf_ns"] <= cost["total_ns"]
    assert "The probes cost the target" in traced.stderr


@both_loaders
def test_running_process(tracer, build):
    target = tracer.spawn_ready(build("calls.c"), "attached", 20)
    traced = tracer.record_after_go(target, "--func", "t_*")
    assert (traced.counts, traced.stats["gap_count"]) == (rounds(20), 0)


def test_other_processes_get_no_probes_and_none_is_left(tracer, build):
    program = build("calls.c", "-no-pie")
    target, bystander = (tracer.spawn_ready(program, "attached", 5) for _ in range(2))
    address = int(run("nm", program).partition(" T t_leaf")[0][-16:], 16)

    def first_byte(process):
        with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), 1, address)

    original = first_byte(target)
    process = tracer.start_recording("--func", "t_leaf", "--pid", target.pid)
    assert (first_byte(target), first_byte(bystander)) == (b"\xcc", original)
    process.kill()
    wait_until(lambda: first_byte(target) == original)
    assert target.communicate(b"!")[0] == bystander.communicate(b"!")[0]


def test_threads(tracer, build):
    traced = tracer.record("--func", "t_*", "--", build("calls.c"), "threads", 100)
    assert [track.nesting for track in traced.tracks] == [" ".join([ROUND] * 100)] * 4
    assert {stack.user[:3] for stack in traced.stacks} == {(*THREAD, "repeat")}


def test_i386_program(tracer, build):
    program = build("calls.c", "-static", compiler="i686-linux-gnu-gcc")
    options = ("--args", "t_fib=int", "--result", "int")
    traced = tracer.record("--func", "t_*", *options, "--", program, "recursion", 3)
    assert traced.tracks[0].nesting == "t_fib(t_fib(t_fib t_fib) t_fib)"
    assert "t_fib(3) {" in traced.log
    assert "} = 2 /* t_fib */" in traced.log


def test_times(tracer, build):
    traced = tracer.record("--func", "t_*", "--", build("calls.c"), "waits")
    rows = [map(int, line.split()) for line in traced.stdout.splitlines()]
    inside, outside = map(sorted, zip(*rows, strict=True))
    sleeps, waits = traced.functions["t_sleeps"], traced.functions["t_waits"]
    assert sum(inside) <= sleeps["total_ns"] == sleeps["self_ns"] <= sum(outside)
    assert waits["self_ns"] == waits["total_ns"] - sleeps["total_ns"]
    for name, rank in (("p50_ns", 4), ("p90_ns", 8), ("p99_ns", 9), ("max_ns", 9)):
        assert 0.99 * inside[rank] <= sleeps[name] <= outside[rank]


def test_filters(tracer, build):
    traced = tracer.record("--func", "t_*", "--depth", 2, "--", build("calls.c"), "nested")
    assert traced.tracks[0].nesting == "t_outer(t_twice t_leaf)"
    assert traced.functions["t_twice"]["self_ns"] == traced.functions["t_twice"]["total_ns"]

    traced = tracer.record("-f", "t_*", "--min-duration", "50ms", "--", build("calls.c"), "waits")
    rows = [[int(word) >= 50e6 for word in line.split()] for line in traced.stdout.splitlines()]
    least, most = map(sum, zip(*rows, strict=True))
    assert 1 <= least <= traced.counts["t_sleeps"] <= most


def test_arguments_and_results(tracer, build):
    options = ("--args", "t_names=int,str,long,hex,uint,int", "--result", "t_n*=str")
    traced = tracer.record("--func", "t_*", *options, "--", build("calls.c"), "values")
    awkward, cut = r'"two \"words\"\n\x1b[2J"', f'"{"x" * 255}"...'
    assert [line.partition("| ")[2] for line in traced.log.splitlines()[1:-1]] == [
        f"t_names(-1, {awkward}, -1048576, 0xbeef, 4294967295, 6) = {awkward};",
        "t_names(2, NULL, 3, 0x0, 4, -6) = NULL;",
        't_names(0, "far", 0, 0x0, 0, 0) = "far";',
        f"t_names(0, {cut}, 0, 0x0, 0, 0) = {cut};",
    ]


def test_timeline(tracer, build, tmp_path):
    path = tmp_path / "calls.trace.json"
    traced = tracer.record("--func", "t_*", "-o", path, "--", build("calls.c"), "coroutines")
    events = json.loads(path.read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == sum(traced.counts.values())
    for name, function in traced.functions.items():
        total = sum(round(1000 * each["dur"]) for each in slices if each["name"] == name)
        assert total == function["total_ns"]
    # Perfetto drops slices of one track that overlap without nesting.
    spans = [(e["tid"], round(1000 * e["ts"]), round(1000 * (e["ts"] + e["dur"]))) for e in slices]
    assert not [(a, b) for a in spans for b in spans if a[0] == b[0] and a[1] < b[1] < a[2] < b[2]]
    assert {e["tid"] for e in events if e["name"] == "thread_name"} == {span[0] for span in spans}


@pytest.mark.parametrize(
    "wrapper", [full(()), full(("env", "A=1")), ("sh", "-c", 'exec "$@"', "sh")]
)
def test_needed_library_has_its_probes_before_its_constructor(tracer, build, wrapper):
    library = build("plugged.c", "-shared", "-fPIC")
    program = build("calls.c", "-Wl,--no-as-needed", library)
    traced = tracer.record("--func", "plugged:t_*", "--", *wrapper, program, "nested")
    assert (traced.counts, traced.stats["gap_count"]) == ({"t_early": 1}, 0)
    assert traced.stacks[0].user[-2:] == ("constructor", "t_early")


def test_library_that_is_loaded_later(tracer, build):
    library = build("plugged.c", "-shared", "-fPIC")
    command, environment = (build("calls.c"), "dlopen", 30), os.environ | {"PLUGIN": str(library)}
    traced = tracer.record("--func", "t_plugged", "--", *command, env=environment)
    assert traced.counts == {"t_plugged": 30}
    [gap] = traced.stats["gaps"]
    assert (gap["after"], gap["file"], gap["failure"]) == ("load", str(library), "")
    assert "1 after a load" in traced.stderr


def test_forked_child(tracer, build):
    process = tracer.start("--func", "t_leaf", "t_outer", "--", build("calls.c"), "fork", 10)
    assert process.stdout.readline() == b"ready\n"
    parent, _ = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    [child] = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    wait_until(lambda: has_link_for(process.pid, child))
    process.stdin.write(b"!")
    traced = tracer.finish(process)
    assert traced.counts == {"t_outer": 10, "t_leaf": 30}
    assert {stack.labels["pid"] for stack in traced.stacks} == {int(child)}
    assert [(gap["after"], gap["pid"]) for gap in traced.stats["gaps"]] == [("fork", int(child))]


def test_child_that_is_left_out_loses_the_breakpoints(tracer, build):
    traced = tracer.record("-f", "t_leaf", "--no-children", "--", build("calls.c"), "fork-left-out")
    assert (traced.stdout, traced.counts) == (b"clean\n", {"t_leaf": 1})


def test_function_that_runs_in_the_vdso(tracer, build):
    assert "runs in the vDSO" in tracer.refusal("--func", "c:time", "--", build("chain.c"))


def test_exec_by_another_thread(tracer, build):
    traced = tracer.record("--func", "t_outer", "--", build("calls.c"), "thread-execs")
    assert (traced.counts, traced.stats["gap_count"]) == ({"t_outer": 5}, 1)


def test_process_whose_main_thread_has_exited(tracer, build):
    target = tracer.spawn_ready(build("calls.c"), "main-exits")
    wait_until(lambda: process_state(target.pid) == "Z")
    assert "to a main thread" in tracer.refusal("--func", "t_leaf", "--pid", target.pid)


def test_main_thread_that_exits_under_probes_is_a_gap(tracer, build):
    target = tracer.spawn_ready(build("calls.c"), "main-exits-later")
    process = tracer.start_recording("--func", "t_leaf", "--pid", target.pid)
    os.write(target.stdin.fileno(), b"!")
    wait_until(lambda: process_state(target.pid) == "Z")
    time.sleep(0.2)  # an earlier exit could still be part of an exec
    process.terminate()
    traced = tracer.finish(process)
    assert [gap["after"] for gap in traced.stats["gaps"]] == ["exit"]
    assert "the kernel may drop" in traced.stderr


@pytest.mark.full
def test_process_that_moves_into_the_cgroup_from_a_file_that_is_touched(tracer, build, tmp_path):
    program = Path(shutil.copy(build("calls.c"), tmp_path))
    with new_cgroup(2, tmp_path) as cgroup:
        process = tracer.start_recording("--func", "t_*", "--cgroup", cgroup)
        target = tracer.spawn_ready(program, "attached", 5)
        (cgroup / "cgroup.procs").write_text(str(target.pid))
        wait_until(lambda: has_link_for(process.pid, target.pid))
        program.touch()
        time.sleep(0.5)  # for the tracer to notice; the test also passes if it has not
        target.communicate(b"!")
    traced = tracer.finish(process)
    assert traced.counts == rounds(5)
    assert [gap["after"] for gap in traced.stats["gaps"]] == ["move"]


@pytest.mark.full
def test_thousands_of_functions(tracer, build, tmp_path):
    names = [f"many_{n}" for n in range(5000)]
    bodies = dict.fromkeys(names, "nop") | {"start": ";".join(f"call {name}" for name in names)}
    text = "".join(
        f".type {name}, @function\n{name}: .cfi_startproc; {body}; ret; .cfi_endproc\n"
        f".size {name}, . - {name}\n"
        for name, body in bodies.items()
    )
    library = assemble(f"{text}.section .init_array\n.quad start", tmp_path / "libmany.so")
    program = build("calls.c", "-Wl,--no-as-needed", library)
    traced = tracer.record("--func", "many:many_*", "--", program, "nested")
    assert traced.counts == dict.fromkeys(names, 1)


def test_lost_events_are_counted_and_add_no_time(tracer, build):
    target = tracer.spawn_ready(build("calls.c"), "attached", 2000)
    options = ("--func", "t_*", "repeat", "--stack-limit", "128K", "--ring-size", "512K")
    process = tracer.start_recording("--pid", target.pid, *options)
    process.send_signal(signal.SIGSTOP)
    target.communicate(b"!")
    process.send_signal(signal.SIGCONT)
    traced = tracer.finish(process)
    assert "came faster than they were read" in traced.stderr
    endings = [each["endings"] for each in traced.functions.values()]
    seen = sum(2 * each.get("returned", 0) + each.get("lost", 0) for each in endings)
    # An exit's record is smaller than an entry's, so a few may have fitted after theirs did not.
    assert 0 < traced.stats["lost_events"] == pytest.approx(20_002 - seen, abs=5)
    assert traced.functions["repeat"]["endings"] == {"lost": 1}
    assert traced.functions["repeat"]["total_ns"] == 0
    assert all(stack.values["time"] >= 0 for stack in traced.stacks)
    assert traced.stats["reasons"].keys() == {"not-captured"}


def test_list(build):
    listed = run(EBPFPROF, "trace", "--list", "-f", "t_*a", "c:labs", "--", build("calls.c"))
    rows = {row[0]: row[1:] for row in (line.split(maxsplit=2) for line in listed.splitlines())}
    assert rows.keys() == {"t_has_data", "labs"}
    assert rows["t_has_data"][1].startswith("its entry probe only: ")
    assert [os.path.basename(path).partition("+")[0] for path in rows["labs"]] == ["libc.so.6"]


def test_pattern_that_matches_nothing(tracer, build):
    assert "near names: middle" in tracer.refusal("--func", "midle", "--", build("chain.c"))

    # This one may yet load a library that has it.
    process = tracer.start("--func", "t_lief", "--", build("calls.c"), "nested")
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout, tracer.output.read_text()) == (1, b"0\n", "precious")
    assert b"near names: t_leaf" in stderr


def test_pattern_that_matches_only_jit_code(tracer, build):
    target = tracer.spawn_ready(build("calls.c"), "attached")
    perf_map = Path(f"/tmp/perf-{target.pid}.map")
    tracer.callback(perf_map.unlink)
    perf_map.write_text("7f0000001000 40 JS:*render app.js:12\n")
    assert "matches only JIT code" in tracer.refusal("--func", "render", "--pid", target.pid)
