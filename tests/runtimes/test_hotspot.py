"""Real JVMs, on chains of Java and C that are known by construction or from the VM itself."""

import re
import shutil
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from support.containers import container
from support.garbage import assert_survives_garbage
from support.java import (
    AS_NAMED,
    BETWEEN,
    CHAIN,
    NEWEST,
    OLDEST,
    VERSIONS,
    assert_exact,
    assert_lines_are_the_jvms,
    assert_workout_is_whole,
    chain_of,
    home,
    is_complete,
    java,
    javac_arguments,
    main_thread,
    record,
    share,
    start,
)
from support.jits import record_all_threads, replayed
from support.profiler import EBPFPROF, Profiler, is_recording, let_spin, wait_until
from support.reuse import assert_reuse_is_exact
from support.runtimes import matrix
from support.tools import PROGRAMS, run

pytestmark = pytest.mark.live

UNNAMED = ("[unknown Java method]", "Interpreter")
# With -Xbatch a program waits for the compiler, so it is compiled when it prints "ready".
TIERS = {
    "default": [],
    "interpreter": ["-Xint"],
    "c1": ["-Xbatch", "-XX:TieredStopAtLevel=1"],
    "c2": ["-Xbatch", "-XX:-TieredCompilation"],
}
DEFAULT_CASES = [(OLDEST, "c2"), *product([NEWEST], TIERS)]
CASES = [*product(VERSIONS, TIERS), *product(BETWEEN, ["c2"])]

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))


@pytest.fixture(scope="session")
def chain_recording(tmp_path_factory, classes):
    """Also gives the chain as the JVM itself prints it. The process is gone afterwards."""

    @cache
    def record_once(version, tier):
        with Profiler(tmp_path_factory.mktemp("java"), "libbpf") as profiler:
            command = java(home(version), classes, *TIERS[tier], "demo.Chain", "spin")
            target, output = start(profiler, command)
            return record(profiler, target.pid, 200, "--raw", "raw"), output

    return record_once


@pytest.mark.parametrize("case", matrix(*CASES, default=DEFAULT_CASES), ids=str)
def test_the_chain_and_its_lines_match_the_jvms_stack_trace(chain_recording, case):
    version, tier = case
    recorded, output = chain_recording(version, tier)
    stacks = recorded.ending_in("burn")
    assert_exact(recorded, stacks)
    assert_lines_are_the_jvms(recorded, stacks, output)
    if tier != "default":
        inlined = share(stacks, lambda stack: "demo.Chain.inner" not in stack.user)
        assert inlined == (tier != "interpreter")


@each_version
def test_reused_frames_are_those_of_a_full_walk(chain_recording, version):
    recorded, _ = chain_recording(version, "default")
    assert_reuse_is_exact(recorded.path.parent / "raw")


@each_version
def test_a_replay_is_the_same(chain_recording, version):
    recorded, _ = chain_recording(version, "default")
    replay = replayed(recorded.path.parent)
    assert replay.chains() == recorded.chains()
    assert_exact(replay, replay.ending_in("burn"))


@each_version
def test_no_inline_leaves_the_same_frames_without_lines(chain_recording, version):
    recorded, _ = chain_recording(version, "c2")
    plain = replayed(recorded.path.parent, "--no-inline")
    assert plain.chains() == recorded.chains()
    assert_exact(plain, plain.ending_in("burn"))
    assert not any(frame.line for stack in plain.stacks for frame in plain.source(stack))


def test_a_capture_keeps_the_lines_that_its_recording_left_out(profiler, classes, tmp_path):
    target, _ = start(profiler, java(home(NEWEST), classes, *TIERS["c2"], "demo.Chain", "spin"))
    record(profiler, target.pid, 200, "--no-inline", "--raw", tmp_path / "raw")
    replay = replayed(tmp_path)
    assert_exact(replay, replay.ending_in("burn"))
    assert any(frame.line for stack in replay.stacks for frame in replay.source(stack))


@pytest.mark.parametrize(
    ("version", "tier", "mode"), [(OLDEST, "interpreter", "offcpu"), (NEWEST, "c2", "wall")]
)
def test_threads_that_were_already_blocked(profiler, classes, version, tier, mode):
    target, _ = start(profiler, java(home(version), classes, *TIERS[tier], "demo.Chain", "sleep"))
    call = Path(f"/proc/{main_thread(target.pid)}/syscall")
    wait_until(lambda: call.read_text().startswith("34 "))  # pause
    recorded = profiler.record("--mode", mode, "--pid", target.pid, "-d", "0.2")
    assert_exact(recorded, recorded.through("Java_demo_Chain_spin"), at_least=1)
    waiting = [s for s in recorded.stacks if s.labels["thread"] == "Finalizer"]
    assert {(is_complete(s), "java.lang.Object.wait" in s.user) for s in waiting} == {(True, True)}


def test_allocations_and_traced_calls(profiler, tracer, classes):
    command = java(home(NEWEST), classes, "demo.Chain", "allocate")
    target, _ = start(profiler, command)
    for tool, options in (
        (profiler, ["--mode", "heap"]),
        (tracer, ["--func", "natives.so:allocate"]),
    ):
        recorded = record(tool, target.pid, 150, *options)
        assert_exact(recorded, recorded.through("allocate"), at_least=1)


@pytest.fixture(scope="session")
def workout(tmp_path_factory, classes):
    """Also gives the main thread's id."""

    @cache
    def record_once(version, collector):
        exercises = ["polls", "calls", "adapters", "handles", "intrinsics", "exceptions", "garbage"]
        options = [*AS_NAMED, f"-XX:+Use{collector}GC", "-Xmx128m", "demo.Workout", *exercises]
        with Profiler(tmp_path_factory.mktemp("workout"), "libbpf") as profiler:
            target, _ = start(profiler, java(home(version), classes, *options))
            tid = main_thread(target.pid)
            return record(profiler, target.pid, 1000, "--raw", "raw"), tid

    return record_once


@each_version
def test_garbage_in_the_jvms_memory(workout, version):
    assert_survives_garbage(
        workout(version, "G1")[0].path.parent / "raw", range(6), sound_reads=400
    )


COLLECTORS = [(8, "Parallel"), (8, "ConcMarkSweep"), (11, "Serial"), (27, "Z")]


@pytest.mark.parametrize(
    "case", matrix(*product(VERSIONS, ["G1"]), *COLLECTORS, default=[(NEWEST, "G1")]), ids=str
)
def test_samples_in_stubs_adapters_and_prologues(workout, case):
    recorded, tid = workout(*case)
    stacks = [stack for stack in recorded.stacks if stack.labels["tid"] == tid]
    assert_workout_is_whole(recorded, stacks)
    assert any("arraycopy" in stack.user[-1] for stack in stacks)


@pytest.mark.parametrize("version", matrix(21, 25, 27, default=[NEWEST]))
def test_a_virtual_thread_has_its_carriers_frames(profiler, classes, version):
    target, _ = start(profiler, java(home(version), classes, *AS_NAMED, "demo.Workout", "virtual"))
    recorded = record_all_threads(profiler, target.pid, ms=600)
    stacks = recorded.through("demo.Workout.apartCalls")
    carrier = "java.util.concurrent.ForkJoinWorkerThread.run"

    def is_right(stack):
        is_frozen = any(frame.name == "[frozen frames]" for frame in recorded.source(stack))
        reason = "frozen-frames" if is_frozen else "complete"
        return stack.labels["unwind"] == reason and carrier in stack.user

    assert share(stacks, is_right) >= 0.98


def test_foreign_functions_in_both_directions(profiler, classes):
    source = PROGRAMS / "java/demo/Sorter.java"
    target, _ = start(profiler, java(home(NEWEST), classes, source))
    recorded = record(profiler, target.pid, 400)
    stacks = recorded.through("upcall_stub")

    def is_right(stack):
        calls = [frame.name for frame in recorded.source(stack)]
        in_order = r"demo.Sorter.main .*nep_invoker_blob .*qsort.* upcall_stub"
        return is_complete(stack) and re.search(in_order, " ".join(calls))

    assert sum(stack.samples for stack in stacks) >= 100
    assert share(stacks, is_right) >= 0.98, recorded.chains().most_common(3)


@each_version
def test_a_deoptimised_frame_keeps_what_was_inlined_in_it(profiler, classes, version):
    options = [*TIERS["c2"], *AS_NAMED, "-XX:+PrintCompilation", "demo.Churn", "deoptimised"]
    target, output = start(profiler, java(home(version), classes, *options))
    assert any("::assuming" in line and "made not entrant" in line for line in output)
    # "%" marks a loop that is compiled to be entered as it runs.
    assert any(b"%" in line and b"::apartOverturn" in line for line in target.stdout)
    recorded = record(profiler, target.pid, 200)
    chain = ("main", "assuming", "Only.inlined", "apartOverturn")
    chain = tuple(f"demo.Churn{'$' if '.' in name else '.'}{name}" for name in chain)
    assert_exact(recorded, recorded.ending_in(chain[-1]), chain)
    assert not recorded.through(chain[2])


@each_version
def test_names_of_unloaded_code_are_never_reused(profiler, classes, version):
    options = ["-Xbatch", "-XX:+UseSerialGC", "-Xmx16m", "-XX:ReservedCodeCacheSize=4m"]
    options += [*AS_NAMED, "-XX:CompileCommand=dontinline,demo.Made*::apply*"]
    target, _ = start(profiler, java(home(version), classes, *options, "demo.Churn", "unloaded"))
    process, tid = profiler.start_recording("--pid", target.pid), main_thread(target.pid)

    def wait_for_a_read():
        let_spin(tid, 250)  # longer than the profiler's poll interval
        wait_until(lambda: is_recording(process.pid))

    wait_for_a_read()
    target.stdin.write(b"!")
    target.stdin.flush()
    assert target.stdout.readline() == b"last\n"
    wait_for_a_read()
    let_spin(tid, 50)
    process.terminate()
    recorded, seen = profiler.finish(process), Counter()
    for stack in filter(is_complete, recorded.stacks):
        chain = chain_of(recorded, stack)
        assert UNNAMED[0] not in stack.user
        if "demo.Churn.descend" in chain:
            numbers = {int(number) for number in re.findall(r"\d{4}", " ".join(chain))}
            assert len(numbers) <= 1, chain
            for number in numbers:
                assert chain.count("demo.Churn.descend") == number % 13 + 1, chain
                seen[number] += stack.samples
    assert seen[20] >= 20


def test_in_a_container(profiler, classes, tmp_path):
    root, jdk = tmp_path / "image", home(NEWEST)
    libraries = run("ldd", jdk / "bin/java", *(jdk / "lib").glob("**/libj[aiv][vm]*.so")).split()
    for name in {name for name in libraries if name.startswith("/lib")}:
        (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, root / name[1:])
    shutil.copytree(classes, root / "app")
    inside = java(Path("/lib/jvm"), "/app", "demo.Chain", "spin")
    layers = f"{root}:{jdk.parents[1]}"
    found = ["env", "LD_LIBRARY_PATH=/lib/jvm/lib/server:/lib/jvm/lib:/lib"]  # there is no /proc
    outer, _ = start(profiler, [*found, *container(layers, tmp_path, *inside)])
    pid = int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())
    recorded = record(profiler, pid, 200)
    assert_exact(recorded, recorded.ending_in("burn"))


@pytest.mark.full  # test_java_inlining.py also runs the agent
def test_the_agent_stores_java_frames(profiler, classes, stored_by_agent):
    target, _ = start(profiler, java(home(NEWEST), classes, "demo.Chain", "spin"))
    recorded = stored_by_agent(target.pid, windows=2)
    stacks = recorded.ending_in("burn")
    assert share(stacks, lambda stack: chain_of(recorded, stack) == CHAIN) >= 0.99


def test_a_jvm_that_exits_before_it_is_read_gives_a_warning(profiler):
    unseen = 'kill -STOP $PPID; "$0" --list-modules; kill -CONT $PPID'
    recorded = profiler.record("-F", 999, "--", "sh", "-c", unseen, home(NEWEST) / "bin" / "java")
    assert recorded.stderr.count(") could not be read while it ran") == 1
    assert not [stack for stack in recorded.through("[anonymous]") if is_complete(stack)]
    assert "[java]" not in recorded.strings


def test_doctor_names_the_version(profiler, classes):
    target, _ = start(profiler, java(home(OLDEST), classes, "-Xint", "demo.Chain", "sleep"))
    assert "HotSpot, JDK 8. Stacks show Java methods" in run(
        EBPFPROF, "doctor", "--pid", target.pid
    )


def test_a_later_version_with_the_same_layout(profiler, classes):
    target, _ = start(profiler, java(home(NEWEST), classes, "demo.Chain", "spin", "version"))
    recorded = record(profiler, target.pid, 200)
    assert_exact(recorded, recorded.ending_in("burn"))


LAYOUT_CHANGES = {
    "renamed": "which does not export ConstMethod::_name_index",
    "methods": "the layout of its methods",
    "code": "the layout of its code cache",
    "interpreter": "the layout of its interpreter",
}


@pytest.mark.parametrize("change", matrix(*LAYOUT_CHANGES, default=["methods"]))
def test_an_unknown_layout_gives_native_frames_and_one_warning(profiler, classes, change):
    target, _ = start(profiler, java(home(NEWEST), classes, "demo.Chain", "spin", change))
    recorded = record(profiler, target.pid, 200)
    assert recorded.stderr.count("shows native frames only: it is JDK 99") == 1
    assert LAYOUT_CHANGES[change] in recorded.stderr
    stacks = recorded.ending_in("burn")
    assert {s.user[-2] for s in stacks} == {"Java_demo_Chain_spin"}
    assert {s.labels["unwind"] for s in stacks} == {"runtime-unsupported"}
    assert "[java]" not in recorded.strings


@pytest.mark.parametrize("version", matrix(*VERSIONS[:-1], default=[NEWEST]))
def test_javac(profiler, version, tmp_path):
    javac = [home(version) / "bin" / "javac", "-J-XX:+PerfDisableSharedMem"]
    recorded = profiler.record(
        "-F", "299", "--", *javac, *javac_arguments(version, tmp_path, "util/regex")
    )
    is_named = Counter()
    for stack in recorded.stacks:
        for at, name in zip(stack.locations[::-1], stack.user, strict=False):
            is_named[name not in UNNAMED] += stack.samples * (recorded.file_of(at) == "[java]")
    reasons = recorded.stats["reasons"]
    lack_frames = sum(reasons.values()) - reasons.get("unknown-function", 0)
    assert lack_frames <= 0.02 * recorded.samples(), recorded.stats["ended_in"]
    assert is_named[True] >= 0.98 * is_named.total()
    assert recorded.samples("com.sun.tools.javac.main.JavaCompiler.compile") >= 50
