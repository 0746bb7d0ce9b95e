"""Real Nodes, on a chain of JavaScript and C that is known by construction."""

import os
import re
import shutil
from functools import cache
from struct import pack

import pytest

from support.jits import (
    SOURCES,
    assert_chain,
    assert_complete_and_named,
    assert_in_every_mode,
    chains,
    files_of,
    in_container,
    misplaced,
    replayed,
    spawn_jit,
)
from support.profiler import EBPFPROF, Profiler
from support.reuse import assert_reuse_is_exact
from support.runtimes import conda, matrix
from support.tools import run, tool

pytestmark = pytest.mark.live

SCRIPT = SOURCES / "chain.js"
VERSIONS = ["18", "20", "22", "24", "26"]
NEWEST = VERSIONS[-1]
CALLERS = ("main", "outer", "each", "middle", "addon_call", "inner", "addon_forward")
SPINNING = (*CALLERS, "native_spin", "native_leaf")
# A function that V8 has inlined has no frame.
NO_INLINING = "--max-inlined-bytecode-size=0"
FLAGS = ("--perf-basic-prof", "--interpreted-frames-native-stack")
WITH_MAPS = ("--jit-maps", "on")

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))


def node(version=NEWEST):
    return conda(f"nodejs={version}") / "bin" / "node"


def is_own(name):
    return name in CALLERS or name.startswith("native_")


@pytest.fixture(scope="session")
def addon(build):
    library = build("jit/native.c", "-shared", "-fPIC")
    return shutil.copy(library, library.with_suffix(".node"))


@pytest.fixture(scope="session")
def chain(addon):
    def arguments(action="spin", amount=1_000_000, ms=300):
        return NO_INLINING, SCRIPT, addon, action, amount, ms

    return arguments


@pytest.fixture(scope="session")
def recording(tmp_path_factory, chain):
    @cache
    def record(version):
        with Profiler(tmp_path_factory.mktemp("node"), "libbpf") as profiler:
            command = node(version), *chain(amount=30_000)
            return profiler.record(*WITH_MAPS, "--raw", "raw", "--", *command)

    return record


@each_version
class TestALaunchedNode:
    def test_the_chain_is_exact_in_every_tier(self, recording, version):
        assert_chain(recording(version), SPINNING, is_own)

    def test_functions_have_their_files_and_first_lines(self, recording, version):
        recorded = recording(version)
        frames = recorded.source(recorded.ending_in("native_leaf")[0])
        [inner] = [frame for frame in frames if frame.name == "inner"]
        assert inner.file == str(SCRIPT)
        assert SCRIPT.read_text().splitlines()[inner.start_line - 1] == "function inner() {"

    def test_reused_frames_are_those_of_a_full_walk(self, recording, version):
        assert_reuse_is_exact(recording(version).path.parent / "raw")

    def test_a_replay_is_the_same(self, recording, version):
        recorded = recording(version)
        assert replayed(recorded.path.parent).chains() == recorded.chains()

    def test_it_leaves_no_files(self, recording, version):
        recorded = recording(version)
        assert not list(recorded.path.parent.glob("*.log"))
        assert not files_of(recorded.stacks[0].labels["pid"])[0].exists()

    def test_the_typescript_compiler(self, profiler, version, tmp_path):
        (tmp_path / "empty.ts").write_text("export const length = [1].map(String).length;")
        tsc = [node(version), tool("tsc"), "--lib", "es5", "--typeRoots", ".", "empty.ts"]
        recorded = profiler.record(*WITH_MAPS, "-F", 499, "--", *tsc)
        assert_complete_and_named(recorded)
        assert recorded.through("checkSourceFile")


@each_version
def test_frames_of_every_shape_keep_their_callers(profiler, version):
    """V8 moves return addresses, which breaks about one stack in a thousand."""
    flags = [NO_INLINING, *["--no-maglev-inlining"] * (int(version) > 20)]
    target = spawn_jit(profiler, node(version), *FLAGS, *flags, SOURCES / "shapes.js")
    recorded = profiler.record_spinning(target.pid, ms=500)
    own = re.findall(r"function\*? (\w+)", (SOURCES / "shapes.js").read_text())
    wrong, total = misplaced(recorded, "main", lambda name: name in own and name)
    assert total > 300
    assert wrong.total() <= 0.02 * total, wrong


def test_waits_allocations_and_traced_calls(profiler, tracer, chain):
    def spawn(*action):
        return spawn_jit(profiler, node(), *FLAGS, *chain(*action, 600_000))

    assert_in_every_mode(profiler, tracer, spawn, CALLERS, is_own)


def test_in_a_container_from_a_capture_alone(chain, tmp_path):
    flag, script, addon, *rest = chain()
    copies = [shutil.copy(path, tmp_path) for path in (script, addon)]
    command = in_container(tmp_path, node(), flag, *copies, *rest)
    run(EBPFPROF, *WITH_MAPS, "-F", 999, "--raw", tmp_path / "raw", "--", *command)
    assert_chain(replayed(tmp_path), SPINNING, is_own)


@each_version
def test_interpreted_functions_that_share_a_trampoline(profiler, chain, version):
    interpreting = ["--perf-basic-prof", "--no-sparkplug", "--no-opt", *chain(ms=600_000)]
    target = spawn_jit(profiler, node(version), *interpreting)
    assert_chain(profiler.record_spinning(target.pid), SPINNING, is_own, 50)
    assert files_of(target.pid)[0].exists()


def test_a_jitdump_without_a_map(profiler, chain):
    dumping = [node(), "--perf-prof", FLAGS[1], *chain()]
    assert_chain(profiler.record("--jit-maps", "off", "--", *dumping), SPINNING, is_own)


def test_without_a_map_there_are_native_frames_and_a_warning(profiler, chain):
    recorded = profiler.record_spinning(spawn_jit(profiler, node(), *chain(ms=600_000)).pid)
    found = chains(recorded, "native_leaf", is_own)
    assert found["no-jit-map", "addon_call", *SPINNING[-3:]] >= max(50, 0.99 * found.total())
    assert all(stack.user[1] == "_start" for stack in recorded.ending_in("native_leaf"))
    assert recorded.stderr.count(f"NODE_OPTIONS='{' '.join(FLAGS)}'") == 1


def test_the_agent_stores_its_frames(profiler, chain, stored_by_agent):
    target = spawn_jit(profiler, node(), *FLAGS, *chain(ms=600_000))
    assert_chain(stored_by_agent(target.pid, windows=3, interval="500ms"), SPINNING, is_own, 3, 0.9)


@pytest.mark.parametrize(
    ("choice", "seen"), [("on", f"--no-warnings {' '.join(FLAGS)}"), ("off", "--no-warnings")]
)
def test_the_users_node_options_are_kept(profiler, choice, seen):
    command = ["--jit-maps", choice, "--", node(), "-p", "process.env.NODE_OPTIONS"]
    recorded = profiler.record(*command, env=os.environ | {"NODE_OPTIONS": "--no-warnings"})
    assert recorded.stdout.decode().strip() == seen


@pytest.mark.parametrize(("options", "logs"), [(["--prof", "--"], 1), (["--", "--log-level"], 0)])
def test_only_the_files_that_its_own_options_ask_for_are_left(profiler, tmp_path, options, logs):
    script = "while (process.cpuUsage().user < 300e3); process.pid"
    recorded = profiler.record(*WITH_MAPS, "--", node(), "-p", script, *options)
    assert len(list(tmp_path.glob("*.log"))) == logs
    assert not files_of(int(recorded.stdout))[0].exists()


@pytest.mark.parametrize("folder", ["/tmp", "/usr"])
def test_node_runs_by_default_where_it_cannot_write_files(folder):
    script = """
        mount -t tmpfs none /mnt; cd /mnt; mount --bind "$0" "$0"; mount -o remount,bind,ro "$0"
        [ "$0" = /tmp ] || cd "$0"; exec "$@"
    """
    command = [EBPFPROF, "-o", "/mnt/profile.pb.gz", "--", node(), "-p", "6 * 7"]
    assert run("unshare", "--mount", "sh", "-ec", script, folder, *command).split() == ["42"]


def test_an_unknown_version_gives_native_frames_and_one_warning(profiler, chain, tmp_path):
    [library] = node().parents[1].glob("lib/libnode.so.*")
    version = run(node(), "-p", "process.versions.v8").partition("-")[0]
    numbers = [*map(int, reversed(version.split(".")))]
    content = library.read_bytes().replace(version.encode(), b"99" + version[2:].encode())
    future = tmp_path / library.name
    future.write_bytes(content.replace(pack("<4I", *numbers), pack("<4I", *numbers[:3], 99)))
    loading = ["env", f"LD_PRELOAD={future}", node(), *chain(ms=200)]
    recorded = profiler.record("--jit-maps", "off", "--", *loading)
    assert recorded.stderr.count("V8 99, which this ebpfprof does not know") == 1
    assert recorded.samples("addon_forward") > 50
    assert not recorded.through("inner")
    assert {stack.labels["unwind"] for stack in recorded.through("addon_forward")} == {"no-jit-map"}
