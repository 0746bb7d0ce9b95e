"""Real Nodes with no flags for profilers, on chains that are known by construction."""

import re
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from support.garbage import assert_survives_garbage
from support.jits import assert_complete_and_named, in_container, replayed, spawn_jit
from support.node import (
    CALLERS,
    MAP_FLAGS,
    NEWEST,
    SCRIPTS,
    SPINNING,
    VERSIONS,
    assert_chain,
    chains,
    node,
)
from support.profiler import EBPFPROF, Profiler, let_spin, wait_until
from support.profiles import Recorded
from support.released import install_release
from support.reuse import assert_reuse_is_exact
from support.runtimes import matrix
from support.tools import run, tool

pytestmark = pytest.mark.live

FOR_EVER_MS = 600_000
NATIVES = "--allow-natives-syntax"
TIERS = ("interpreted", "baseline", "maglev", "small", "turbofan", "inlined")

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))
each_build = pytest.mark.parametrize(
    "version", matrix(*VERSIONS, "host", "bookworm", "sid", default=[NEWEST, "24", "20"])
)


@pytest.fixture(scope="session")
def addon(build):
    library = build("jit/native.c", "-shared", "-fPIC")
    return shutil.copy(library, library.with_suffix(".node"))


@pytest.fixture(scope="session")
def chain(addon):
    def arguments(action="spin", amount=1_000_000, ms=FOR_EVER_MS):
        return SCRIPTS / "chain.js", addon, action, amount, ms

    return arguments


@pytest.fixture(scope="session")
def attached(tmp_path_factory):
    """Records a running Node once, with a raw capture beside the profile."""

    @cache
    def record(version, *arguments, ms=200):
        with Profiler(tmp_path_factory.mktemp("node"), "libbpf") as profiler:
            target = profiler.spawn_ready(*node(version), *arguments)
            return profiler.record_spinning(target.pid, "-F", 499, "--raw", "raw", ms=ms)

    return record


@pytest.fixture
def churning(attached, addon, version):
    def record(*changes):
        script = "--expose-gc", NATIVES, SCRIPTS / "churn.js"
        return attached(version, *script, addon, *changes, ms=400)

    return record


@pytest.fixture
def kinds(attached, version):
    return attached(version, SCRIPTS / "kinds.js")


def raw_of(recorded):
    return recorded.path.parent / "raw"


def assert_lines_of_tiers(recorded, stack):
    script = SCRIPTS / "tiers.js"
    lines = ["", *script.read_text().splitlines()]
    frames = [frame for frame in recorded.source(stack) if frame.name in TIERS]
    assert tuple(frame.name for frame in frames) == TIERS
    for frame in frames:
        assert frame.file == str(script)
        assert lines[frame.start_line] == f"function {frame.name}() {{"
        assert lines[frame.line].endswith(f"// the call in {frame.name}")
    assert "inlined" not in stack.user  # it has no frame of its own


@each_build
def test_every_tier_has_its_file_and_line(attached, addon, version):
    recorded = attached(version, NATIVES, SCRIPTS / "tiers.js", addon, "spin", ms=100)
    assert recorded.samples("native_leaf") > 30
    for stack in recorded.through("native_leaf"):
        assert (stack.labels["unwind"], stack.user[0]) == ("complete", "_start")
        assert "Builtins_JSEntry" in stack.user
        assert_lines_of_tiers(recorded, stack)


@each_version
class TestUnderCollectionAndDeoptimization:
    @pytest.mark.parametrize("change", ["deoptimize", "collect"])
    def test_the_chain_is_exact(self, churning, change):
        recorded = churning(change)
        assert_chain(recorded, SPINNING)
        assert any("Scavenge" in name for stack in recorded.stacks for name in stack.user)

    def test_code_that_is_freed_before_it_is_read_gives_a_reason(self, churning):
        """Optimized code lives for some milliseconds here."""
        found = chains(churning("deoptimize", "collect"), "native_leaf")
        assert found.pop(("complete", *SPINNING)) > 20
        for outcome, *chain in found:
            assert outcome == "unknown-function"
            assert chain == [name for name in SPINNING if name in chain]

    def test_a_replay_is_the_same(self, churning):
        recorded = churning("deoptimize")
        assert replayed(recorded.path.parent).chains() == recorded.chains()


@each_version
class TestWorkersPatternsAndWebAssembly:
    def test_workers_keep_their_functions_apart(self, kinds):
        threads = {
            name: {stack.labels["tid"] for stack in kinds.stacks if name in names(kinds, stack)}
            for name in ("counting", "matching", "main")
        }
        assert [len(tids) for tids in threads.values()] == [1, 1, 1]
        assert len(set.union(*threads.values())) == 3

    def test_a_regular_expression_has_its_pattern(self, kinds):
        chain = ("matching", "RegExp: (a+)+b")
        assert_chain(kinds, chain, 30, 0.95, chain.__contains__)

    @pytest.mark.parametrize("leaf", ["wasm_leaf", "called_back"])
    def test_webassembly_is_named(self, kinds, leaf):
        chain = ("main", "wasm_outer", leaf)
        assert_chain(kinds, chain, 5, 0.95, chain.__contains__)


def names(recorded, stack):
    return [frame.name for frame in recorded.source(stack)]


@each_version
@pytest.mark.parametrize("arguments", matrix((), ("inspect",), default=[("inspect",)]))
def test_functions_of_every_syntax_have_their_names(profiler, addon, version, arguments):
    """The inspector changes how older releases link a function to its script."""
    script = shutil.copy(SCRIPTS / "names.mjs", profiler.folder / "in a URL é.mjs")
    target = profiler.spawn_ready(*node(version), script, addon, *arguments)
    recorded = profiler.record_spinning(target.pid, ms=30)
    [stack, *_] = recorded.ending_in("native_leaf")
    frames = [(each.name, each.file, each.line) for each in recorded.source(stack)]
    own = [("generate", 29), ("#hidden", 15), ("get größe", 16), ("manyLocals", 11)]
    own += [("holder.inferred", 21), ("spin", 23)]
    shown = [(name, line) for name, file, line in frames if file == str(script)]
    assert [each for each in shown if each[0] != "(anonymous)" and each[0] != "run"] == own
    assert ("withOffset", "virtual.js", 102) in frames
    assert ("inEval", "", 1) in frames


def test_reused_frames_are_those_of_a_full_walk(attached, chain):
    assert_reuse_is_exact(raw_of(attached(NEWEST, *chain(amount=30_000))))


@each_version
def test_frames_of_every_shape_keep_their_callers(attached, version):
    """In `shapes.js`, `a_b` is called by `a`. V8 moves return addresses, which breaks a few."""
    recorded = attached(version, SCRIPTS / "shapes.js", ms=700)
    own = re.findall(r"function\*? (\w+)", (SCRIPTS / "shapes.js").read_text())
    wrong, total = Counter(), 0
    for stack in recorded.stacks:
        chain = [name for name in names(recorded, stack) if name in own]
        outcome = stack.labels["unwind"]
        if chain or outcome not in ("complete", "kernel-only"):
            total += stack.samples
            callers = [name.rpartition("_")[0] or "main" for name in chain[1:]]
            if outcome != "complete" or chain != [*callers, chain[-1]] or chain[0] != "main":
                wrong[outcome, *chain, "|", *stack.user[-3:]] += stack.samples
    assert total > 250
    assert wrong.total() <= 0.02 * total, wrong


@each_version
def test_the_typescript_compiler(profiler, version):
    typescript = Path(tool("tsc")).resolve().parents[1]
    target = profiler.spawn_ready(*node(version), SCRIPTS / "typecheck.js", typescript)
    recorded = profiler.record_spinning(target.pid, "-F", 199, ms=1500)
    assert_complete_and_named(recorded)
    assert recorded.through("createProgram")


def test_a_thread_that_is_already_blocked(profiler, addon):
    target = profiler.spawn_ready(*node(), NATIVES, SCRIPTS / "tiers.js", addon, "nap")
    wait_until(lambda: "nanosleep" in run("cat", f"/proc/{target.pid}/wchan"))
    recorded = profiler.record("--mode", "wall", "--pid", target.pid, "-d", 0.2)
    [stack] = recorded.through("native_nap")
    assert stack.labels["unwind"] == "complete"
    assert_lines_of_tiers(recorded, stack)


def test_waits_allocations_and_traced_calls(profiler, tracer, chain):
    napping = profiler.spawn_ready(*node(), *chain("nap", 2000))
    waits = profiler.record_spinning(napping.pid, "--mode", "offcpu", ms=10)
    napping.kill()
    allocating = profiler.spawn_ready(*node(), *chain("allocate", 1 << 20))
    heap = profiler.record_spinning(allocating.pid, "--mode", "heap", ms=10)
    calls = tracer.record_spinning(allocating.pid, "--func", "native_allocate", ms=10)
    leaves = "native_nap", "native_allocate", "native_allocate"
    for recorded, leaf in zip((waits, heap, calls), leaves, strict=True):
        assert {found[1:] for found in chains(recorded, leaf)} == {(*CALLERS, leaf)}


def test_in_a_container_from_a_capture_alone(profiler, chain, tmp_path):
    script, addon, *rest = chain()
    copies = [shutil.copy(path, tmp_path) for path in (script, addon)]
    target = profiler.spawn_ready(*in_container(tmp_path, *node(), *copies, *rest))
    inner = int(run("cat", f"/proc/{target.pid}/task/{target.pid}/children"))
    recorder = profiler.spawn(EBPFPROF, "-F", 499, "--raw", "raw", "--pid", inner)
    wait_until((tmp_path / "raw").exists)
    let_spin(inner, 500)
    recorder.terminate()
    assert recorder.wait() == 0
    assert_chain(replayed(tmp_path), SPINNING)


def test_the_agent_stores_its_frames(profiler, chain, stored_by_agent):
    target = profiler.spawn_ready(*node(), *chain())
    assert_chain(stored_by_agent(target.pid, windows=3, interval="500ms"), SPINNING, 3, 0.9)


@pytest.mark.full
def test_with_bcc(tmp_path, addon):
    with Profiler(tmp_path, "bcc") as profiler:
        target = profiler.spawn_ready(*node(), "--expose-gc", NATIVES, SCRIPTS / "churn.js", addon)
        assert_chain(profiler.record_spinning(target.pid, "-F", 499, ms=500), SPINNING)


def test_builtins_that_v8_has_copied_to_anonymous_memory(profiler, chain, tmp_path):
    """It does so when it cannot open its file again, as after an upgrade."""
    [library] = node("22")[0].parents[1].glob("lib/libnode.so.*")
    script = 'exec 3<"$0"; rm "$0"; LD_PRELOAD=/proc/self/fd/3 exec "$@"'
    target = profiler.spawn_ready(
        "sh", "-c", script, shutil.copy(library, tmp_path), *node("22"), *chain()
    )
    recorded = profiler.record_spinning(target.pid)
    assert_chain(recorded, SPINNING)
    stack = recorded.ending_in("native_leaf")[0]
    builtins = [name for name in stack.user if name.startswith("Builtins_CallApiCallback")]
    at = stack.locations[-1 - stack.user.index(builtins[0])]
    assert recorded.file_of(at) == "[node]"


@each_version
def test_the_flags_for_perf_do_not_disturb_it(profiler, chain, version):
    target = spawn_jit(profiler, *node(version), *MAP_FLAGS, "--no-opt", *chain())
    assert_chain(profiler.record_spinning(target.pid), SPINNING)


class TestABuildWithoutConstants:
    @pytest.fixture(scope="class")
    @staticmethod
    def command(tmp_path_factory):
        [library] = node()[0].parents[1].glob("lib/libnode.so.*")
        changed = tmp_path_factory.mktemp("libnode") / library.name
        changed.write_bytes(library.read_bytes().replace(b"v8dbg_", b"v8xyz_"))
        return "env", f"LD_PRELOAD={changed}", *node(), "--no-opt", "--no-maglev"

    def test_it_has_native_frames_and_one_warning(self, profiler, command, chain):
        recorded = profiler.record_spinning(profiler.spawn_ready(*command, *chain()).pid)
        found = chains(recorded, "native_leaf")
        assert found["no-jit-map", "addon_call", *SPINNING[-3:]] >= max(50, 0.99 * found.total())
        assert recorded.stderr.count("its V8 has no postmortem constants") == 1

    def test_its_perf_map_is_read(self, profiler, command, chain):
        target = spawn_jit(profiler, *command, *MAP_FLAGS, *chain())
        stacks = profiler.record_spinning(target.pid).ending_in("native_leaf")
        assert stacks
        assert all(re.search(r"JS:.?outer .*JS:.?inner ", str(stack.user)) for stack in stacks)


@pytest.mark.full
@pytest.mark.parametrize("flags", [MAP_FLAGS, MAP_FLAGS[:1], ("--perf-prof", MAP_FLAGS[1])])
def test_a_capture_of_the_first_release_is_named_from_its_files(profiler, chain, tmp_path, flags):
    """It has no list from BPF, and no reads of the heap."""
    (tmp_path / "release").mkdir()
    release = install_release(tmp_path / "release")
    command = *node(), *flags, "--max-inlined-bytecode-size=0", *chain(ms=500)
    files = "--raw", tmp_path / "raw", "-o", tmp_path / "old.pb.gz"
    run(release, "-F", 499, *files, "--", *command, cwd=tmp_path)
    old, new = Recorded(tmp_path / "old.pb.gz"), replayed(tmp_path)
    assert_chain(new, SPINNING)
    assert chains(new, "native_leaf") == chains(old, "native_leaf")


@pytest.mark.parametrize("version", [NEWEST])
@pytest.mark.parametrize("seed", matrix(*range(30), default=[0, 1]))
def test_garbage_in_the_heap_raises_nothing(churning, kinds, seed):
    raw = raw_of(kinds if seed % 2 else churning("deoptimize"))
    assert_survives_garbage(raw, [seed], events=None)
