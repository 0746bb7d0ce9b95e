"""What the tests of JIT compilers share: .NET's tools, and the measures of a profile."""

import json
import re
from collections import Counter
from pathlib import Path

from support.containers import NEW_NAMESPACES
from support.profiler import EBPFPROF
from support.profiles import Recorded
from support.runtimes import CACHE, conda, matrix
from support.tools import PROGRAMS, run

SOURCES = PROGRAMS / "jit"

_MANAGED = re.compile(r"^\[(node|dotnet|jit|anonymous)\]|^/memfd:|\.dll$")
_NAMELESS = re.compile(r"^\[(unknown|anonymous)|\+0x|^memfd:|\.dll$")
# The last two lack names, which are counted apart, but no frame.
_WHOLE = ("complete", "kernel-only", "not-in-jit-map", "unknown-function")


class Dotnet:
    """The compiler is run by itself: `dotnet build` takes ten times as long."""

    def __init__(self, version):
        self.version = version
        self.home = conda(f"dotnet-sdk={version}") / "lib" / "dotnet"
        self.program = self.home / "dotnet"
        [self.runtime] = self.home.glob("shared/Microsoft.NETCore.App/*")

    def compiler(self, output, *sources):
        [csc] = self.home.glob("sdk/*/Roslyn/bincore/csc.dll")
        libraries = self.home.glob("packs/Microsoft.NETCore.App.Ref/*/ref/*/*.dll")
        flags = ["-nologo", "-optimize", "-unsafe", *(f"-r:{path}" for path in libraries)]
        return [self.program, csc, *flags, f"-out:{output}", *sources]

    def configure(self, assembly):
        options = {
            "framework": {"name": "Microsoft.NETCore.App", "version": self.runtime.name},
            "configProperties": {"System.Globalization.Invariant": True},
        }
        text = json.dumps({"runtimeOptions": options})
        assembly.with_suffix(".runtimeconfig.json").write_text(text)


def newest_or_all(versions):
    return list(dict.fromkeys(matrix(versions[-1], *versions)))


def chains(recorded, leaf, is_own):
    """Of the samples that end in `leaf`: how each walk ended, and the program's own frames."""
    counts = Counter()
    for stack in recorded.ending_in(leaf):
        outcome = stack.labels.get("unwind", "complete")
        counts[outcome, *filter(is_own, stack.user)] += stack.samples
    return counts


def assert_chain(recorded, chain, is_own, at_least=50, share=0.99):
    counts = chains(recorded, chain[-1], is_own)
    assert counts["complete", *chain] >= max(at_least, share * counts.total()), counts


def managed_frames(recorded):
    """The names of all frames outside ELF files, each as often as it was sampled."""
    counts = Counter()
    for stack in recorded.stacks:
        for name, location in zip(stack.user, reversed(stack.locations), strict=False):
            if _MANAGED.search(recorded.file_of(location) or ""):
                counts[name] += stack.samples
    return counts


def assert_whole_and_named(recorded):
    frames = managed_frames(recorded)
    nameless = sum(count for name, count in frames.items() if _NAMELESS.search(name))
    whole = sum(stack.samples for stack in recorded.stacks if stack.labels["unwind"] in _WHOLE)
    assert whole >= 0.98 * recorded.samples(), recorded.stats["reasons"]
    assert frames.total() > 1000
    assert nameless <= 0.02 * frames.total()


def record_alive(profiler, target, ms, *options):
    """For that much of the target's CPU time. All is unwound while the target is still there."""
    return profiler.record_spinning(target.pid, *options, ms=ms)


def assert_in_every_mode(profiler, tracer, spawn, callers, is_own):
    """`spawn` takes the test program's action and amount."""
    napping = spawn("nap", 2000)
    waits = record_alive(profiler, napping, 10, "--mode", "offcpu")
    napping.kill()
    allocating = spawn("allocate", 1 << 20)
    heap = record_alive(profiler, allocating, 10, "--mode", "heap")
    calls = record_alive(tracer, allocating, 10, "--func", "native_allocate")
    leaves = "native_nap", "native_allocate", "native_allocate"
    for recorded, leaf in zip((waits, heap, calls), leaves, strict=True):
        found = {tuple(filter(is_own, stack.user)) for stack in recorded.through(leaf)}
        assert (*callers, leaf) in found
        assert "no probes" not in recorded.stderr


def replayed(folder, *options):
    run(EBPFPROF, "replay", folder / "raw", *options, "-o", folder / "replayed.pb.gz")
    return Recorded(folder / "replayed.pb.gz")


def files_of(pid):
    names = (f"perf-{pid}.map", f"jit-{pid}.dump", f"perfinfo-{pid}.map")
    return [Path("/tmp", name) for name in names]


def spawn_jit(profiler, *command):
    """As `spawn_ready`, and what it leaves in /tmp goes with the test."""
    process = profiler.spawn_ready(*command)
    profiler.callback(_clear_away, process.pid)
    return process


def _clear_away(pid):
    sockets = Path("/tmp").glob(f"dotnet-diagnostic-{pid}-*")
    for path in [*files_of(pid), *sockets, *Path("/tmp").glob(f"clr-debug-pipe-{pid}-*")]:
        path.unlink(missing_ok=True)


def in_container(folder, *command):
    """It has its own pids, and its own /tmp, in which of all that is ours only `folder` is.

    So are the runtimes, if they lie there.
    """
    script = """
        mkdir -p "$1"; exec 3<"$0" 4<"$1"; mount -t tmpfs none /tmp; mkdir -p "$0" "$1"
        mount --no-canonicalize --bind /proc/self/fd/3 "$0"
        mount --no-canonicalize --bind /proc/self/fd/4 "$1"
        cd "$0"; shift; exec "$@" 3<&- 4<&-
    """
    return (*NEW_NAMESPACES, "--mount-proc", "sh", "-ec", script, folder, CACHE, *command)


def misplaced(recorded, root, own_name):
    """The chains below `root` that break the rule that `a_b` is called by `a`, and all samples."""
    wrong, total = Counter(), 0
    for stack in recorded.stacks:
        chain = [name for name in map(own_name, stack.user) if name]
        is_whole = stack.labels["unwind"] in _WHOLE
        if chain or not is_whole:
            total += stack.samples
            callers = [root, *chain[1:]]
            due = [name.rpartition("_")[0] or root for name in chain[1:]]
            if not is_whole or chain[0] != root or due != callers[:-1]:
                wrong[stack.labels["unwind"], *chain[:-1], "|", *stack.user[-3:]] += stack.samples
    return wrong, total
