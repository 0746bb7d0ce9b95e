"""Real .NETs, on a chain of C# and C that is known by construction."""

import hashlib
import os
import re
import shutil
from functools import cache
from pathlib import Path

import pytest

from support.jits import (
    SOURCES,
    Dotnet,
    assert_chain,
    assert_complete_and_named,
    assert_in_every_mode,
    files_of,
    in_container,
    misplaced,
    replayed,
    spawn_jit,
)
from support.profiler import EBPFPROF, Profiler, let_spin, process_state, wait_until
from support.reuse import assert_reuse_is_exact
from support.runtimes import matrix
from support.tools import run

pytestmark = pytest.mark.live

VERSIONS = ["8", "9", "10"]
NEWEST = VERSIONS[-1]
CALLERS = (
    "Known.Chain.Main",
    "System.Array.ForEach",
    "Known.Chain.Outer",
    "Known.Box`1.Pass",
    "Known.Chain.Middle",
    "native_call",
    "Known.Chain.Inner",
)
SPINNING = (*CALLERS, "native_spin", "native_leaf")
COMPUTING = (*CALLERS, "Known.Chain.Compute", "Known.Chain.Frameless", "Known.Chain.Leaf")
SMALL_TMP = """
    mount --bind "$0" /mnt; mount -t tmpfs none /srv; cd /srv; mount -t tmpfs -o "$1" none /tmp
    shift; "$@"; ls /tmp
"""

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))


def is_own(name):
    return name.startswith(("Known.", "native_", "System."))


def method_of_shapes(name):
    return re.match(r"(Shapes|Square|Cube)\.[A-Z]", name) and name.partition(".")[2]


@pytest.fixture(scope="session")
def compilation(tmp_path_factory):
    """Compiles the test program, and records the compiler as a real workload."""

    @cache
    def record(version):
        dotnet, folder = Dotnet(version), tmp_path_factory.mktemp("dotnet")
        dotnet.configure(folder / "Chain.dll")
        with Profiler(folder, "libbpf") as profiler:
            command = dotnet.compiler(folder / "Chain.dll", *SOURCES.glob("*.cs"))
            return profiler.record("-F", 299, "--raw", "raw", "--", *command)

    return record


@pytest.fixture(scope="session")
def chain(compilation, build):
    def command(version=NEWEST, action="spin", amount=1_000_000, ms=300):
        folder = compilation(version).path.parent
        if not (folder / "libnative.so").exists():
            shutil.copy(build("jit/native.c", "-shared", "-fPIC"), folder / "libnative.so")
        return Dotnet(version).program, folder / "Chain.dll", action, amount, ms

    return command


@each_version
class TestEachVersion:
    def test_the_csharp_compiler(self, compilation, version):
        assert_complete_and_named(compilation(version))
        assert "lack names" not in compilation(version).stderr
        assert compilation(version).through("Microsoft.CodeAnalysis.CommonCompiler.Run")

    def test_reused_frames_are_those_of_a_full_walk(self, compilation, version):
        assert_reuse_is_exact(compilation(version).path.parent / "raw")

    def test_the_chain_is_exact_also_in_a_replay(self, profiler, chain, version):
        recorded = profiler.record("--raw", "raw", "--", *chain(version))
        assert_chain(recorded, SPINNING, is_own)
        assert not [path for path in files_of(recorded.stacks[0].labels["pid"]) if path.exists()]
        assert replayed(profiler.folder).chains() == recorded.chains()

    def test_frameless_methods_keep_their_callers(self, profiler, chain, version):
        recorded = profiler.record("--", *chain(version, "compute"))
        assert_chain(recorded, COMPUTING, is_own, 30)
        assert_chain(recorded, COMPUTING[:-1], is_own, 1)

    def test_a_running_process_is_asked_only_with_the_flag(self, profiler, chain, version):
        target = spawn_jit(profiler, *chain(version, ms=600_000))
        recorded = profiler.record_spinning(target.pid)
        assert recorded.stderr.count("DOTNET_PerfMapEnabled=1") == 1
        assert "--ask-dotnet" in recorded.stderr
        assert recorded.samples("native_leaf") > 50
        assert recorded.stats["reasons"]["no-jit-map"] >= 0.98 * recorded.samples("native_leaf")
        assert all("__libc_start_main" in s.user for s in recorded.ending_in("native_leaf"))
        assert not [path for path in files_of(target.pid) if path.exists()]

        recorded = record_asking(profiler, target.pid, files_of(target.pid)[0])
        assert f"Turned on the perf map of .NET process {target.pid}." in recorded.stderr
        assert "DOTNET_PerfMapEnabled" not in recorded.stderr
        assert_chain(recorded, SPINNING, is_own, 50)
        assert process_state(target.pid) in "RS"


def record_asking(profiler, pid, perf_map):
    process = profiler.start_recording("--pid", pid, "--ask-dotnet")
    wait_until(perf_map.exists)
    let_spin(pid, 200)
    process.terminate()
    return profiler.finish(process)


@each_version
def test_frames_of_every_shape_keep_their_callers(profiler, chain, version):
    recorded = profiler.record("--", *chain(version, "shapes", ms=500))
    wrong, total = misplaced(recorded, "Run", method_of_shapes)
    assert total > 300
    assert wrong.total() <= 0.01 * total, wrong
    assert recorded.through("Shapes.Replaced_Leaf")


def test_waits_allocations_and_traced_calls(profiler, tracer, chain):
    def spawn(*action):
        variables = ["DOTNET_PerfMapEnabled=1", "DOTNET_PerfMapStubGranularity=2"]
        return spawn_jit(profiler, "env", *variables, *chain(NEWEST, *action, 600_000))

    assert_in_every_mode(profiler, tracer, spawn, CALLERS, is_own)


def test_in_a_container_from_a_capture_alone(chain, tmp_path):
    command = chain()
    inside = in_container(command[1].parent, *command)
    run(EBPFPROF, "-F", 999, "--raw", tmp_path / "raw", "--", *inside)
    assert_chain(replayed(tmp_path), SPINNING, is_own)


def test_a_process_in_a_container_is_asked_through_its_own_socket(profiler, chain):
    command = chain(ms=600_000)
    container = profiler.spawn_ready(*in_container(command[1].parent, *command))
    pid = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
    recorded = record_asking(profiler, pid, Path(f"/proc/{pid}/root/tmp/perf-1.map"))
    assert_chain(recorded, SPINNING, is_own)


def test_a_users_own_map_is_kept_and_lacks_precompiled_methods(profiler, chain):
    recorded = profiler.record(
        "--", *chain(ms=200), env=os.environ | {"DOTNET_PerfMapEnabled": "3"}
    )
    files_of(recorded.stacks[0].labels["pid"])[0].unlink()
    assert recorded.through("Known.Chain.Inner")
    nameless = recorded.through("[unknown in System.Private.CoreLib.dll]")
    assert "not-in-jit-map" in {stack.labels["unwind"] for stack in nameless}
    assert "complete" not in {stack.labels["unwind"] for stack in nameless}
    assert recorded.stderr.count("Precompiled .NET methods lack names") == 1


def test_a_program_with_the_runtime_built_in(profiler, chain, tmp_path):
    """`dotnet publish` makes a single file like this, but also packs the assemblies into it."""
    dotnet, (_, assembly, *arguments) = Dotnet(NEWEST), chain()
    [host] = dotnet.home.glob("packs/*.Host.*/*/runtimes/*/native/singlefilehost")
    placeholder = hashlib.sha256(b"foobar").hexdigest().encode()
    program = tmp_path / "server"
    program.write_bytes(host.read_bytes().replace(placeholder, b"Chain.dll".ljust(64, b"\0")))
    program.chmod(0o755)
    for path in [
        assembly,
        assembly.with_name("libnative.so"),
        *dotnet.runtime.glob("*.dll"),
        *dotnet.runtime.glob("*.so"),
    ]:
        shutil.copy(path, tmp_path)
    invariant = os.environ | {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    recorded = profiler.record("--", program, *arguments, env=invariant)
    assert_chain(recorded, SPINNING, is_own)
    assert not [name for name in recorded.strings if "libcoreclr" in name]


def test_an_unknown_version_gives_native_frames_and_one_warning(profiler, chain, tmp_path):
    dotnet, (_, *arguments) = Dotnet(NEWEST), chain()
    shutil.copy(dotnet.program, tmp_path)
    for part in ("host", "shared/Microsoft.NETCore.App"):
        shutil.copytree(dotnet.home / part, tmp_path / part)
    [library] = tmp_path.glob("shared/*/*/libcoreclr.so")
    library.write_bytes(re.sub(rb"(?<=@\(#\)Version )\d\d", b"99", library.read_bytes()))
    recorded = profiler.record("--jit-maps", "off", "--", tmp_path / "dotnet", *arguments)
    assert recorded.stderr.count("is .NET 99, which this ebpfprof does not know") == 1
    assert recorded.samples("native_spin") > 50
    assert not recorded.through("Known.Chain.Inner")


@pytest.mark.parametrize("tmp", ["ro", "size=16k"])
def test_without_room_in_tmp(tmp):
    dotnet = Dotnet(NEWEST)
    compiler = dotnet.compiler("unused")[1].relative_to(dotnet.home)
    command = ("/mnt/dotnet", f"/mnt/{compiler}", "-version")
    environment = os.environ | {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    prefix = ("unshare", "--mount", "sh", "-ec", SMALL_TMP, dotnet.home, "rw,size=9m")
    alone = run(*prefix, *command, env=environment)
    assert run(*prefix[:-1], tmp, EBPFPROF, "--", *command, env=environment) == alone


def test_no_files_are_requested_under_a_file_size_limit(tmp_path):
    command = ("sh", "-c", "echo dotnet $DOTNET_PerfMapEnabled")
    assert run(EBPFPROF, "--", *command, cwd=tmp_path) == "dotnet 1\n"
    assert (
        run("prlimit", "--fsize=1000000000", EBPFPROF, "--", *command, cwd=tmp_path) == "dotnet\n"
    )
