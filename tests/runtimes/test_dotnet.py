"""Real .NETs that were started with no flags, on programs whose stacks are known."""

import hashlib
import re
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from support.dotnet import SOURCES, WITH_MAPS, Dotnet
from support.jits import (
    assert_chain,
    assert_complete_and_named,
    assert_in_every_mode,
    chains,
    files_of,
    in_container,
    misplaced,
    record_all_threads,
    replayed,
    spawn_jit,
)
from support.profiler import let_spin, wait_until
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

each_version = pytest.mark.parametrize("version", matrix(*VERSIONS, default=[NEWEST]))
oldest_and_newest = pytest.mark.parametrize("version", matrix(*VERSIONS, default=["8", NEWEST]))


def is_own(name):
    return name.startswith(("Known.", "native_", "System."))


def method_of_shapes(name):
    return re.match(r"(Shapes|Square|Cube)\.[A-Z]", name) and name.partition(".")[2]


@pytest.fixture(scope="session")
def chain(tmp_path_factory, build):
    """Gives the test program's command."""

    @cache
    def compiled(version, pdb):
        dotnet, assembly = Dotnet(version), tmp_path_factory.mktemp("dotnet") / "Chain.dll"
        run(*dotnet.compiler(assembly, f"-debug:{pdb}", *SOURCES.glob("*.cs")))
        dotnet.configure(assembly)
        shutil.copy(build("jit/native.c", "-shared", "-fPIC"), assembly.with_name("libnative.so"))
        return dotnet.program, assembly

    def command(version=NEWEST, action="spin", amount=1_000_000, ms=600_000, pdb="portable"):
        return *compiled(version, pdb), action, amount, ms

    return command


def record_running(profiler, command, *options, ms=200):
    target = spawn_jit(profiler, *command)
    recorded = profiler.record_spinning(target.pid, *options, ms=ms)
    target.kill()
    return recorded


def assert_has_lines(recorded):
    """Each method of the chain is at the line that calls the next."""
    text = (SOURCES / "Chain.cs").read_text().splitlines()
    calls = {"Chain.Main": "Array.ForEach(", "Chain.Outer": ".Pass(", "Box`1.Pass": ".Middle("}
    stack = max(recorded.ending_in("native_leaf"), key=lambda each: each.samples)
    frames = {frame.name: frame for frame in recorded.source(stack)}
    for name, call in calls.items():
        frame = frames[f"Known.{name}"]
        assert frame.file == str(SOURCES / "Chain.cs")
        assert call in text[frame.line - 1]
    assert frames["System.Array.ForEach"].line == 0


@oldest_and_newest
def test_the_chain_is_exact_with_its_lines_also_in_a_replay(profiler, chain, version):
    target = spawn_jit(profiler, "env", "DOTNET_EnableDiagnostics=0", *chain(version))
    recorded = profiler.record_spinning(target.pid, "--raw", "raw")
    target.kill()
    assert_chain(recorded, SPINNING, is_own)
    assert all("__libc_start_main" in stack.user for stack in recorded.ending_in("native_leaf"))
    assert_has_lines(recorded)
    assert ".NET" not in recorded.stderr
    assert not [path for path in files_of(target.pid) if path.exists()]
    again = replayed(profiler.folder)
    assert again.chains() == recorded.chains()
    assert_has_lines(again)


@each_version
def test_frameless_methods_keep_their_callers_during_collections(profiler, chain, version):
    recorded = record_running(profiler, chain(version, "collect"), ms=400)
    found = chains(recorded, COMPUTING[-1], is_own) + chains(recorded, COMPUTING[-2], is_own)
    exact = found["complete", *COMPUTING], found["complete", *COMPUTING[:-1]]
    assert min(exact) > 10
    assert sum(exact) >= 0.99 * found.total(), found
    assert all("__libc_start_main" in stack.user for stack in recorded.through(COMPUTING[-2]))


@each_version
def test_frames_of_every_shape_keep_their_callers(profiler, chain, version):
    target = spawn_jit(profiler, *chain(version, "shapes"))
    process = profiler.start_recording("--pid", target.pid)
    target.stdin.close()
    let_spin(target.pid, 600)
    process.terminate()
    recorded = profiler.finish(process)
    # A catch block runs on top of the frames that threw, as a funclet of its method.
    in_handler = recorded.through("Shapes.Catching_Handler")
    assert {tuple(filter(None, map(method_of_shapes, each.user))) for each in in_handler} == {
        ("Run", "Catching", "Catching_Thrower", "Catching", "Catching_Handler")
    }
    recorded.stacks = [each for each in recorded.stacks if each.user.count("Shapes.Catching") < 2]
    wrong, total = misplaced(recorded, "Run", method_of_shapes)
    assert total > 300
    assert wrong.total() <= 0.01 * total, wrong
    assert recorded.through("Shapes.Replaced_Leaf")


@each_version
def test_the_csharp_compiler(profiler, chain, version):
    _, *compiler = Dotnet(version).compiler("out.dll", *SOURCES.glob("*.cs"))
    target = spawn_jit(profiler, *chain(version)[:2], "again", *compiler)
    recorded = record_all_threads(profiler, target.pid, 800, "-F", 499, "--raw", "raw")
    target.kill()
    assert_complete_and_named(recorded)
    assert recorded.through("Microsoft.CodeAnalysis.CommonCompiler.Run")
    assert_reuse_is_exact(profiler.folder / "raw")


@pytest.mark.full
@each_version
def test_precompiled_methods_have_lines(profiler, version):
    """F#'s compiler is precompiled, embeds its PDBs, and names each closure after its line."""
    dotnet, source = Dotnet(version), profiler.folder / "sum.fs"
    source.write_text('printfn "%d" (List.sum [1..10])')
    [compiler] = dotnet.home.glob("sdk/*/FSharp/fsc.dll")
    libraries = [
        compiler.with_name("FSharp.Core.dll"),
        *dotnet.home.glob("packs/Microsoft.NETCore.App.Ref/*/ref/*/*.dll"),
    ]
    flags = ["--targetprofile:netcore", "--noframework", *(f"-r:{each}" for each in libraries)]
    settings = ("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1", "DOTNET_TieredCompilation=0")
    command = ("env", *settings, dotnet.program, compiler, *flags, source)
    recorded = profiler.record("-F", 99, "--", *command)
    distances = [
        frame.line - int(match[1])
        for frame in {frame for stack in recorded.stacks for frame in recorded.source(stack)}
        if frame.line and (match := re.search(r"@(\d+)[-\d]*\.Invoke$", frame.name))
    ]
    assert len(distances) > 10
    assert sum(0 <= distance < 100 for distance in distances) > 0.8 * len(distances)
    assert len(set(distances)) > 3


def callers_of_marks(recorded):
    """Counts the names of the generated methods, with the marks that show which they were."""
    counts = Counter()
    for stack in recorded.stacks:
        for caller, name in zip(stack.user, stack.user[1:], strict=False):
            if name.startswith("Marks.") and stack.user[-1] == "native_leaf":
                counts[caller, name.removeprefix("Marks.")] += stack.samples
                assert "Generated.RunOne" in stack.user or caller == "[unknown]"
    return counts


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        pytest.param(version, kind, marks=() if version == default else pytest.mark.full)
        for kind, default in {"numbered": "8", "emitted": None, "plugin": NEWEST}.items()
        for version in VERSIONS
    ],
)
def test_generated_code_is_named(profiler, chain, version, kind):
    counts = callers_of_marks(record_running(profiler, chain(version, kind, 600_000), ms=600))
    name = {"numbered": "Even0", "emitted": "EvenEmitted.Run", "plugin": "EvenPlugin.Run"}[kind]
    assert counts[name, "Even"] > 50
    assert set(counts) <= {(name, "Even"), ("[unknown]", "Even")}


@each_version
@pytest.mark.parametrize("kind", matrix("numbered", "alternating", "plugin", default=["plugin"]))
@pytest.mark.parametrize("lifetime_ms", matrix(2, 30, default=[30]))
def test_collectible_code_never_gets_anothers_name(profiler, chain, version, kind, lifetime_ms):
    counts = callers_of_marks(record_running(profiler, chain(version, kind, lifetime_ms), ms=600))
    assert {mark for _, mark in counts} == {"Even", "Odd"}
    assert not [pair for pair in counts if not pair[0].startswith((pair[1], "[unknown]"))], counts


def test_waits_allocations_and_traced_calls(profiler, tracer, chain):
    def spawn(*action):
        return spawn_jit(profiler, *chain(NEWEST, *action))

    assert_in_every_mode(profiler, tracer, spawn, CALLERS, is_own)


def test_in_a_container_from_a_capture_alone(profiler, chain, tmp_path):
    """Only the container has the program and its PDB."""
    program, assembly, *arguments = chain()
    script = 'cp "$0"/* /tmp; exec "$@"'
    inside = ("sh", "-c", script, assembly.parent, program, "/tmp/Chain.dll", *arguments)
    container = profiler.spawn_ready(*in_container(assembly.parent, *inside))
    pid = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
    profiler.record_spinning(pid, "--raw", "raw")
    container.kill()
    recorded = replayed(tmp_path, "--sysroot", assembly.parent)
    assert_chain(recorded, SPINNING, is_own)
    assert_has_lines(recorded)


@pytest.mark.full
def test_a_thread_that_is_already_blocked(profiler, chain):
    target = spawn_jit(profiler, *chain(NEWEST, "nap", 600_000_000))
    wait_until(lambda: "nanosleep" in Path(f"/proc/{target.pid}/wchan").read_text())
    recorded = profiler.record("--pid", target.pid, "--mode", "wall", "-d", "0.3")
    [stack] = recorded.through("native_nap")
    assert tuple(filter(is_own, stack.user)) == (*CALLERS, "native_nap")
    assert {stack.labels["unwind"] for stack in recorded.stacks} == {"complete"}


@pytest.mark.full
def test_in_the_agent(profiler, chain, stored_by_agent):
    assert_chain(stored_by_agent(spawn_jit(profiler, *chain()).pid, 2), SPINNING, is_own, 10)


@pytest.mark.full
@each_version
def test_an_embedded_pdb_gives_lines(profiler, chain, version):
    assert_has_lines(record_running(profiler, chain(version, pdb="embedded")))


@pytest.mark.full
def test_the_pdb_of_another_build_gives_no_lines(profiler, chain, tmp_path):
    program, assembly, *arguments = chain()
    shutil.copytree(assembly.parent, tmp_path / "app")
    shutil.copy(chain("8")[1].with_suffix(".pdb"), tmp_path / "app")
    recorded = record_running(profiler, (program, tmp_path / "app" / assembly.name, *arguments))
    assert_chain(recorded, SPINNING, is_own)
    frames = [frame for stack in recorded.stacks for frame in recorded.source(stack)]
    assert {frame.line for frame in frames if frame.name.startswith("Known.")} == {0}


@pytest.mark.full
@pytest.mark.parametrize(
    "setting", ["EnableWriteXorExecute=0", "ReadyToRun=0", "TieredCompilation=0", "gcServer=1"]
)
def test_with_other_settings(profiler, chain, setting):
    recorded = record_running(profiler, ("env", f"DOTNET_{setting}", *chain()))
    assert_chain(recorded, SPINNING, is_own)


@pytest.mark.full
def test_a_single_file_with_the_runtime_and_the_assemblies(profiler, chain, tmp_path):
    dotnet, (program, assembly, *arguments) = Dotnet(NEWEST), chain()
    [host] = dotnet.home.glob("packs/*.Host.*/*/runtimes/*/native/singlefilehost")
    [bundler] = dotnet.home.glob("sdk/*/Microsoft.NET.HostModel.dll")
    parts, placeholder = tmp_path / "parts", hashlib.sha256(b"foobar").hexdigest().encode()
    parts.mkdir()
    content = host.read_bytes().replace(placeholder, b"Chain.dll".ljust(64, b"\0"))
    (parts / "server").write_bytes(content)
    for path in [assembly, *dotnet.runtime.glob("*.dll")]:
        shutil.copy(path, parts)
    run(program, assembly, "bundle", bundler, parts, "server", tmp_path)
    shutil.rmtree(parts)
    for path in [assembly.with_name("libnative.so"), *dotnet.runtime.glob("libSystem.*.so")]:
        shutil.copy(path, tmp_path)
    (tmp_path / "server").chmod(0o755)
    invariant = ("env", "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1")
    recorded = record_running(profiler, (*invariant, tmp_path / "server", *arguments))
    assert_chain(recorded, SPINNING, is_own)
    assert not [name for name in recorded.strings if "libcoreclr" in name]


@pytest.fixture
def altered_runtime(chain, tmp_path):
    """Gives the test program's command, on a copy of the runtime with some bytes replaced."""

    def command(pattern, replacement):
        dotnet, (_, *arguments) = Dotnet(NEWEST), chain()
        shutil.copy(dotnet.program, tmp_path)
        for part in ("host", "shared/Microsoft.NETCore.App"):
            shutil.copytree(dotnet.home / part, tmp_path / part)
        [library] = tmp_path.glob("shared/*/*/libcoreclr.so")
        content, count = re.subn(pattern, replacement, library.read_bytes())
        assert count
        library.write_bytes(content)
        return tmp_path / "dotnet", *arguments

    return command


@pytest.mark.full
def test_a_later_version_is_read_by_its_descriptor(profiler, altered_runtime):
    recorded = record_running(profiler, altered_runtime(rb"(?<=@\(#\)Version )\d\d", b"99"))
    assert_chain(recorded, SPINNING, is_own)


@pytest.mark.parametrize(
    "change",
    matrix(
        (b'"ChunkIndex":2', b'"ChunkIndex":4'),
        (b'"FlagsAndTokenRange":18', b'"FlagsAndTokenRange":16'),
        (b'"HeaderMap":40', b'"HeaderMap":48'),
        (b"DNCCDAC\0", b"DNCCDAX\0"),
        default=[(b"DNCCDAC\0", b"DNCCDAX\0")],
    ),
)
def test_a_wrong_layout_gives_a_reason_and_a_perf_map_then_serves(
    profiler, altered_runtime, change
):
    command = altered_runtime(*change)
    recorded = record_running(profiler, command)
    stacks = recorded.ending_in("native_leaf")
    assert {name for stack in stacks for name in filter(is_own, stack.user)} <= set(SPINNING)
    assert all("__libc_start_main" in stack.user for stack in stacks)
    reasons = {stack.labels["unwind"] for stack in stacks}
    assert reasons
    assert reasons <= {"runtime-unsupported", "unknown-function"}
    if change[0] == b"DNCCDAC\0":
        assert reasons == {"runtime-unsupported"}
        assert recorded.stderr.count("its contract descriptor has an unknown layout") == 1
    assert_chain(record_running(profiler, (*WITH_MAPS, *command)), SPINNING, is_own)
