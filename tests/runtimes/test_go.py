"""Go programs whose chains are known by construction."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from support.agents import RunningAgent
from support.containers import container
from support.golang import (
    CHAINS,
    SOURCES,
    VERSIONS,
    assert_agrees_with_dwarf,
    assert_chain,
    go_build,
    names_of,
)
from support.jits import replayed
from support.profiler import EBPFPROF, Profiler, is_recording, wait_until
from support.profiles import Recorded
from support.reuse import assert_reuse_is_exact
from support.runtimes import matrix
from support.tools import compile_program, run

pytestmark = pytest.mark.live

OLDEST, NEWEST = VERSIONS[0], VERSIONS[-1]
DISPLACED = "-tags=displaced"  # the C code has thread-locals, which move Go's
STRIP = "-ldflags=-s -w"
MS = 250
AGENT = ("-F", 999, "--interval", "200ms", "--cpu-budget", "200%")
MAIN = ["runtime.goexit", "runtime.main", "main.main"]
TO_C = ["main._Cfunc_c_outer", "runtime.cgocall", "runtime.asmcgocall", "c_outer", "c_inner"]

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    @cache
    def build(version, *flags, **variables):
        return go_build(version, tmp_path_factory.mktemp("go") / "chains", *flags, **variables)

    return build


@pytest.fixture(scope="module")
def all_cases(chains, tmp_path_factory):
    """One recording for each version, in which each case has its own process name."""

    @cache
    def record(version):
        folder = tmp_path_factory.mktemp("cases")
        for case in CHAINS:
            (folder / case).symlink_to(chains(version))
        with Profiler(folder, "libbpf") as profiler:
            script = "; ".join(f"./{case} {case} {MS}" for case in CHAINS)
            return profiler.record("--raw", "raw", "--", "sh", "-ec", script)

    return record


def only(recorded, name):
    part = Recorded(recorded.path)
    part.stacks = [stack for stack in part.stacks if stack.labels["comm"] == name]
    return part


def marked_line(mark):
    lines = (SOURCES / "chains" / "main.go").read_text().splitlines()
    return 1 + next(n for n, line in enumerate(lines) if line.endswith(f"// {mark}"))


@each_version
@pytest.mark.parametrize("case", CHAINS)
def test_chain(all_cases, version, case):
    assert_chain(only(all_cases(version), case), case, at_least=10)


@each_version
def test_reused_frames_are_those_of_a_full_walk(all_cases, version):
    assert_reuse_is_exact(all_cases(version).path.parent / "raw")


@pytest.mark.parametrize("version", matrix(*VERSIONS, default=[OLDEST, NEWEST]))
def test_stripped_program_has_names_files_lines_and_inlined_calls(profiler, chains, version):
    recorded = profiler.record("--", chains(version, STRIP, CGO_ENABLED="0"), "plain", MS)
    assert_chain(recorded, "plain")
    hottest = max(recorded.ending_in("main.spin"), key=lambda stack: stack.samples)
    *_, generic, inlined, spin = recorded.source(hottest)
    assert "main.inlined" not in hottest.user, "it has no frame of its own"
    assert {generic.file, inlined.file, spin.file} == {str(SOURCES / "chains" / "main.go")}
    assert (generic.line, inlined.line) == (
        marked_line("generic calls"),
        marked_line("inlined calls"),
    )
    assert 0 < spin.line - marked_line("spin") < 4
    minor = int(version[2:])
    assert generic.name == f"main.generic[{'go.shape.string' if minor >= 21 else '...'}]"
    starts = [marked_line(mark) * (minor >= 20) for mark in ("generic", "inlined", "spin")]
    assert [generic.start_line, inlined.start_line, spin.start_line] == starts
    assert recorded.file_of(hottest.locations[-1]).endswith("/chains")
    assert recorded.stats["stack_bytes"] / recorded.stats["samples"] < 4096


@each_version
def test_table_agrees_with_dwarf(chains, version, tmp_path):
    assert_agrees_with_dwarf(chains(version), tmp_path / "stripped")


def test_no_inline_keeps_gos_inlined_calls(profiler, chains):
    recorded = profiler.record("--no-inline", "--", chains(NEWEST), "plain", MS)
    assert_chain(recorded, "plain")


def displaced_pie(chains, version, linker):
    return chains(
        version, DISPLACED, "-buildmode=pie", f"-ldflags=-w -extldflags=-fuse-ld={linker}"
    )


@each_version
@pytest.mark.parametrize("linker", matrix("bfd", "lld", default=["lld"]))
def test_position_independent_and_stripped_of_gos_symbols(profiler, chains, version, linker):
    """With lld, the addresses in Go's structures are only in the relocations."""
    program = shutil.copy(displaced_pie(chains, version, linker), profiler.folder)
    run("strip", "--wildcard", "--strip-symbol=*[.:]*", program)
    assert_chain(in_steady_state(profiler, profiler.spawn_ready(program, "c")), "c")


def in_steady_state(profiler, target):
    """Skips the first samples, which are taken before BPF knows the thread-local offset."""
    agent = RunningAgent(profiler, *AGENT, "--pid", target.pid, "--listen", "0")
    wait_until(lambda: agent.metric("ebpfprof_stacks_total", kind="cpu", unwind="complete") > 50)
    profiler.output.write_bytes(agent.get("/debug/pprof/profile?seconds=1")[1])
    agent.stop()
    return Recorded(profiler.output)


def test_shared_library(profiler, chains):
    library = chains(NEWEST, DISPLACED, "-buildmode=c-shared", "-ldflags=-w")
    host = compile_program("go/host.c", profiler.folder / "host")
    target = profiler.spawn_ready("env", f"LIBRARY={library}", host, "c")
    entry = r"_start .* main goMain crosscall2 runtime.cgocallback .* main.main main.toC "
    assert_chain(in_steady_state(profiler, target), "c", entry + " ".join(TO_C))


def test_container_and_replay(profiler, chains, tmp_path):
    (tmp_path / "image").mkdir()
    shutil.copy(chains(OLDEST, STRIP, CGO_ENABLED="0"), tmp_path / "image" / "app")
    command = container(tmp_path / "image", tmp_path / "state", "/app", "system", MS)
    assert_chain(profiler.record("--raw", "raw", "--", *command), "system")
    assert_chain(replayed(tmp_path, "--sysroot", tmp_path / "image"), "system")


def test_a_raw_only_recording_sets_the_thread_local_offset(profiler, chains, tmp_path):
    target = profiler.spawn_ready(displaced_pie(chains, NEWEST, "lld"), "c")
    capture = tmp_path / "capture"
    recorder = profiler.spawn(EBPFPROF, "-F", 999, "--raw", capture, "--pid", target.pid)

    def has_whole_stacks():
        replay = (EBPFPROF, "replay", capture, "-o", profiler.output)
        if subprocess.run(replay, capture_output=True, check=False).returncode:
            return False
        return any(
            "main.toC" in chain for chain in chains_through(Recorded(profiler.output), "c_inner")
        )

    wait_until(lambda: is_recording(recorder.pid))
    wait_until(has_whole_stacks, interval_s=0.5)


def from_the_future(chains, folder, edit=lambda data: data):
    program, data = folder / "future", chains(NEWEST, STRIP, CGO_ENABLED="0").read_bytes()
    program.write_bytes(edit(data.replace(f"go{NEWEST}".encode(), b"go1.99")))
    program.chmod(0o755)
    return program


def test_a_later_version_with_the_same_tables(profiler, chains, tmp_path):
    assert_chain(profiler.record("--", from_the_future(chains, tmp_path), "plain", MS), "plain")


def test_a_later_version_with_other_tables(profiler, chains, tmp_path):
    """Go's runtime needs its table, so only the section is hidden."""
    program = from_the_future(
        chains, tmp_path, lambda data: data.replace(b".gopclntab\0", b".gonexttab\0")
    )
    recorded = profiler.record("--", program, "plain", MS)
    assert recorded.stderr.count("does not know the function table of Go 1.99") == 1
    hottest = max(recorded.stacks, key=lambda stack: stack.samples)
    assert len(hottest.user) > 3
    assert hottest.user[0] == "[incomplete: runtime-unsupported]"
    assert all(name.startswith("future+0x") for name in hottest.user[1:])


@pytest.mark.full
def test_a_runtime_that_was_compiled_without_inlining(profiler, chains):
    program = chains(NEWEST, STRIP, "-gcflags=std=-l", CGO_ENABLED="0")
    assert_chain(profiler.record("--", program, "plain", MS), "plain")


def chains_through(recorded, function):
    return {tuple(names_of(recorded, stack)) for stack in recorded.through(function)}


def is_reading(pid):
    return any(
        path.read_text().startswith("0 0x0 ")
        for path in Path(f"/proc/{pid}").glob("task/*/syscall")
    )


@pytest.mark.parametrize(
    ("case", "callers"),
    [("blocked", ["main.blocked", "syscall.Read"]), ("c-blocked", ["main.blockedInC", *TO_C])],
)
def test_thread_that_is_blocked_already(profiler, chains, case, callers):
    target = profiler.spawn_ready(displaced_pie(chains, NEWEST, "lld"), case)
    wait_until(lambda: is_reading(target.pid))
    recorded = profiler.record("--mode", "wall", "--pid", target.pid, "-d", "100ms")
    [chain] = chains_through(recorded, callers[0])
    assert list(chain[: len(MAIN + callers)]) == MAIN + callers


def test_bcc(chains, tmp_path):
    with Profiler(tmp_path, "bcc") as profiler:
        assert_chain(profiler.record("--", chains(NEWEST), "callback", MS), "callback")


@pytest.mark.parametrize("mode", ["offcpu", "heap"])
def test_other_modes_through_c(profiler, chains, mode):
    recorded = profiler.record("--mode", mode, "--", chains(NEWEST), "c-heap", 30)
    found = {chain[:9] for chain in chains_through(recorded, "c_inner")}
    assert found == {(*MAIN, "main.allocating", *TO_C)}


def test_trace(tracer, chains):
    program = chains(NEWEST, STRIP, CGO_ENABLED="0")
    recorded = tracer.record("--func", "main.spin", "--", program, "calls")
    assert recorded.counts == {"main.spin": 100}
    callers = ["main.calls", "main.value.method", "main.generic[go.shape.string]", "main.inlined"]
    assert chains_through(recorded, "main.spin") == {(*MAIN, *callers, "main.spin")}


@pytest.mark.full  # the next test also runs the agent
def test_agents_store(profiler, chains, tmp_path):
    store = tmp_path / "store"
    RunningAgent(profiler, *AGENT, "--store", store, "--", chains(NEWEST), "c", 3 * MS).finish()
    run(EBPFPROF, "query", "--store", store, "-o", profiler.output)
    stored = Recorded(profiler.output)
    assert {chain[:9] for chain in chains_through(stored, "c_inner")} == {
        (*MAIN, "main.toC", *TO_C)
    }


def test_the_agent_keeps_inlined_calls_by_default(profiler, chains, tmp_path):
    program, store = chains(NEWEST, STRIP, CGO_ENABLED="0"), tmp_path / "store"
    RunningAgent(profiler, *AGENT, "--store", store, "--", program, "plain", MS).finish()
    run(EBPFPROF, "query", "--store", store, "-o", profiler.output)
    assert_chain(Recorded(profiler.output), "plain")
