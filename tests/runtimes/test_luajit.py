"""Real builds of LuaJIT, on chains of Lua and native code that are known by construction."""

import re
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from support.containers import container, make_root
from support.damaged_memory import assert_damage_raises_nothing
from support.debian import debian
from support.jits import replayed
from support.luajit import MAIN, SCRIPT, SPIN, assert_lua_chain, case, frame, line_with, own_frames
from support.profiler import EBPFPROF, Profiler, wait_until
from support.runtimes import conda, matrix
from support.tools import PROGRAMS, run, tool

pytestmark = pytest.mark.live

CASES = ["callbacks", "inlined", "coroutines", "metamethods", "sorting", "recursion", "garbage"]
CASES += ["flushes", "depth", "checked", "hidden", "variables", "fields"]
INLINED = "[inlined calls]"
BUILDS = [
    f"{package}{option}"
    for package in ("debian", "luajit", "luajit-openresty")
    for option in ("", " -joff")
]


def luajit_of(build):
    package, *options = build.split()
    return [tool("luajit") if package == "debian" else conda(package) / "bin" / "luajit", *options]


@pytest.fixture(scope="session")
def library(build):
    return build("lua/chains.c", "-shared", "-fPIC")


@pytest.fixture(scope="session")
def recording(tmp_path_factory, library):
    """One recording of all the cases for each build. The process outlives it, as a server does."""

    @cache
    def record(version):
        with Profiler(tmp_path_factory.mktemp("luajit"), "libbpf") as profiler:
            command = [*luajit_of(version), SCRIPT, library, 0.15, "block", *CASES, "block"]
            return record_until_ready(profiler, profiler.spawn_ready(*command), "--raw", "raw")

    return record


def record_until_ready(profiler, target, *options):
    process = profiler.start_recording("--pid", target.pid, *options)
    assert go(target).stdout.readline() == b"ready\n"
    process.terminate()
    return profiler.finish(process)


@pytest.mark.parametrize(
    "version", matrix(*BUILDS, default=["debian", "debian -joff", "luajit-openresty"])
)
class TestEachBuild:
    def test_a_callback_from_c(self, recording, version):
        callback = frame("function", "local callback")
        chain = case("callbacks"), "native_relay", callback, frame("area", "function Shape:area")
        assert_lua_chain(recording(version), *chain, frame("count"))

    def test_coroutines_appear_under_what_resumed_them(self, recording, version):
        body = "coroutine.resume", frame("function", "coroutine.create"), frame("produce")
        assert_lua_chain(recording(version), case("coroutines"), *body, *SPIN)

    def test_metamethods_and_built_in_functions(self, recording, version):
        recorded = recording(version)
        protected = "pcall", frame("function", "lazy.missing"), frame("__index", "__index")
        assert_lua_chain(recorded, case("metamethods"), *protected, frame("variadic"), *SPIN)
        comparison = "table.sort", frame("function", "table.sort")
        assert_lua_chain(recorded, case("sorting"), *comparison, *SPIN)

    def test_a_deep_stack(self, recording, version):
        assert_lua_chain(recording(version), case("depth"), *[frame("deep")] * 151, *SPIN)

    def test_inlined_calls(self, recording, version):
        calls = frame("middle"), frame("innermost"), "native_spin"
        assert_lua_chain(recording(version), case("inlined"), *calls)
        assert_lua_chain(recording(version), case("flushes"), *calls)

    def test_an_inlined_call_that_has_returned_is_not_a_caller(self, recording, version):
        gap = [] if "-joff" in version else [INLINED]
        assert_lua_chain(recording(version), case("checked"), *gap, "native_spin")

    def test_a_call_that_no_snapshot_has_leaves_a_frame(self, recording, version):
        caller = frame("unchecked") if "-joff" in version else INLINED
        assert_lua_chain(recording(version), case("hidden"), caller, "native_spin")

    @pytest.mark.parametrize("kind", ["variable", "field"])
    def test_a_function_at_a_freed_address_has_its_own_names(self, recording, version, kind):
        recorded, found = recording(version), set()
        for stack in recorded.through(case(f"{kind}s")):
            if "native_spin" in stack.user:
                _, outer, _, callee = [f for f in recorded.source(stack) if f.file == str(SCRIPT)]
                found.add((outer.line, callee.name))
        assert found == {
            (line_with(f"{kind} {name}"), frame(name, "function spin(")) for name in ("one", "two")
        }

    def test_every_sample_has_a_true_chain(self, recording, version):
        """Also those in the middle of a call or a return, and in the garbage collector."""
        recorded = recording(version)
        for name, callees in (("recursion", "(fibonacci.*)?"), ("garbage", "(litter.*)?")):
            for stack in recorded.through(case(name)):
                main, outer, *inner = own_frames(recorded, stack)
                assert (main, outer) == (MAIN, case(name))
                assert re.fullmatch(callees, " ".join(inner))
                assert len(inner) <= 20
        assert recorded.stats["complete_share"] >= 0.99, recorded.stats["reasons"]

    def test_native_callers_reach_the_root(self, recording, version):
        for stack in recording(version).ending_in("native_spin"):
            native = [name for name in stack.user if name in ("_start", "main", "lua_pcall")]
            assert native == ["_start", "main", "lua_pcall"]

    def test_lines_are_those_of_the_calls(self, recording, version):
        recorded = recording(version)
        stack = max(recorded.through(frame("count")), key=lambda stack: stack.samples)
        found = [f.line for f in recorded.source(stack) if f.file == str(SCRIPT)]
        texts = "repeat case()", "native_relay(callback)", "  Shape:area()", "count() -- area"
        assert found == [*map(line_with, texts), line_with("sum * 31")]

    def test_a_replay_is_the_same(self, recording, version):
        recorded = recording(version)
        assert replayed(recorded.path.parent).chains() == recorded.chains()


@pytest.mark.parametrize("version", matrix("debian", "luajit-openresty", default=["debian"]))
def test_a_thread_that_was_already_blocked(profiler, library, version):
    target = profiler.spawn_ready(*luajit_of(version), SCRIPT, library, 0, "block_in_coroutine")
    wait_until(lambda: "pipe" in Path(f"/proc/{target.pid}/wchan").read_text())
    recorded = profiler.record("--mode", "offcpu", "--pid", target.pid, "-d", "0.2", "--raw", "raw")
    assert_damage_raises_nothing(profiler.folder / "raw", range(2))
    body = "[function of coroutine.wrap]", frame("function", "coroutine.wrap"), "pcall"
    block = frame("function", "function cases.block("), "native_block"
    assert_lua_chain(recorded, case("block_in_coroutine"), *body, *block, at_least=1)


@pytest.mark.parametrize("seeds", matrix(range(3), range(3, 60), default=[range(3)]))
def test_damaged_memory(recording, seeds):
    assert_damage_raises_nothing(recording("debian").path.parent / "raw", seeds)


def test_allocations_and_traced_calls(profiler, tracer, library):
    command = [*luajit_of("debian -joff"), SCRIPT, library, 600, "block", "allocate"]
    target = go(profiler.spawn_ready(*command))
    for recorded in (
        profiler.record_spinning(target.pid, "--mode", "heap", ms=20),
        tracer.record_spinning(target.pid, "--func", "native_allocate", ms=20),
    ):
        assert_lua_chain(recorded, case("allocate"), "native_allocate", at_least=1)


def test_threads_of_a_program_that_embeds_the_library_and_bcc(tmp_path, build, library):
    host = build("lua/host.c", "-l:libluajit-5.1.so.2")
    with Profiler(tmp_path, "bcc") as profiler:
        target = profiler.spawn_ready(host, SCRIPT, library, "sorting", "coroutines")
        recorded = record_until_ready(profiler, target)
    comparison = "table.sort", frame("function", "table.sort")
    assert_lua_chain(recorded, case("sorting"), *comparison, *SPIN)
    body = "coroutine.resume", frame("function", "coroutine.create"), frame("produce")
    assert_lua_chain(recorded, case("coroutines"), *body, *SPIN)
    assert all("run_script" in stack.user for stack in recorded.ending_in("native_spin"))


def test_names_outlive_a_brief_process(profiler, library):
    recorded = profiler.record("--", *luajit_of("debian -joff"), SCRIPT, library, 0.04, "callbacks")
    callback = "native_relay", frame("function", "local callback"), frame("area", "function Shape:")
    assert_lua_chain(recorded, case("callbacks"), *callback, frame("count"), at_least=5)


def test_in_a_container(profiler, library, tmp_path):
    root = make_root(tmp_path / "image", Path(tool("luajit")).resolve())
    shutil.copy(SCRIPT, root)
    shutil.copy(library, root / "chains.so")
    inside = ["/app", "/chains.lua", "/chains.so", 1, "depth"]
    recorded = profiler.record("--", *container(root, tmp_path, *inside))
    assert_lua_chain(recorded, case("depth"), *[frame("deep")] * 151, *SPIN)


def test_the_agent_stores_lua_frames(profiler, library, stored_by_agent):
    target = profiler.spawn(*luajit_of("debian"), SCRIPT, library, 600, "sorting")
    recorded = stored_by_agent(target.pid, windows=2)
    assert recorded.samples(frame("function", "table.sort")) >= 3


def test_a_build_that_is_not_known_gives_native_frames_and_one_warning(profiler, library, tmp_path):
    """The copy loads the address of a trace's code with an equivalent instruction."""
    content = Path(tool("luajit")).read_bytes()
    loads = bytes.fromhex("488b4058 488b6c2410")
    assert content.count(loads) == 1
    other = tmp_path / "luajit"
    other.write_bytes(content.replace(loads, loads[4:] + loads[:4]))
    other.chmod(0o755)
    recorded = profiler.record("--", other, SCRIPT, library, 0.2, "inlined")
    assert recorded.stderr.count("shows native frames only: its LuaJIT") == 1
    assert {s.labels["unwind"] for s in recorded.through("native_spin")} == {"runtime-unsupported"}


def test_doctor_describes_it(profiler, library):
    target = profiler.spawn_ready(*luajit_of("debian"), SCRIPT, library, 0, "block")
    assert "LuaJIT 2.1" in run(EBPFPROF, "doctor", "--pid", target.pid)


def start_linter(profiler, version, rounds):
    root = debian("bookworm", "amd64", "lua-check")
    return profiler.spawn_ready(*luajit_of(version), PROGRAMS / "lua" / "linter.lua", root, rounds)


@pytest.mark.parametrize("version", matrix(*BUILDS, default=["debian"]))
def test_a_linter_is_complete_and_named(profiler, version):
    recorded = profiler.record_spinning(go(start_linter(profiler, version, 1000)).pid, ms=1500)
    assert recorded.stats["complete_share"] >= 0.98, recorded.stats["reasons"]
    assert recorded.samples("[unknown]") <= 0.02 * recorded.samples()
    assert sum(s.samples for s in recorded.stacks if "(parser.lua:" in " ".join(s.user)) > 50


def go(target):
    target.stdin.write(b"!")
    target.stdin.flush()
    return target


@pytest.mark.full
def test_the_hottest_functions_agree_with_its_own_profiler(profiler, tmp_path):
    """That profiler changes the traces, so each gets its own run."""
    output = tmp_path / "profile.txt"
    go(start_linter(profiler, f"debian -jp=Fi1rm0,{output}", 12)).wait()
    recorded = profiler.record_after_go(start_linter(profiler, "debian", 12))
    ours, theirs = Counter(), Counter()
    for count, name in re.findall(r"(?m)^ *(\d+) +(.*)", output.read_text()):
        theirs[name] += int(count)
    for stack in recorded.stacks:
        for leaf in [each for each in recorded.source(stack) if each.file.endswith(".lua")][-1:]:
            ours[f"{Path(leaf.file).name}:{leaf.name.partition(' (')[0]}"] += stack.samples
    gaps = {
        name: abs(count / theirs.total() - ours[name] / ours.total())
        for name, count in theirs.most_common(10)
    }
    assert max(gaps.values()) < 0.02, gaps
