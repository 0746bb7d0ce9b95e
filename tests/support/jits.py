"""Starts JIT compilers for tests, and checks their profiles."""

import re
from collections import Counter
from pathlib import Path

from support.containers import NEW_NAMESPACES
from support.profiler import EBPFPROF, process_cpu_ms, wait_until
from support.profiles import Recorded
from support.runtimes import CACHE
from support.tools import PROGRAMS, run

SOURCES = PROGRAMS / "jit"

_MANAGED = re.compile(r"^\[(node|dotnet|jit|anonymous)\]|^/memfd:|\.dll$")
_NAMELESS = re.compile(r"^\[(unknown|anonymous)|\+0x|^memfd:|\.dll$")
# The last two lack names, which are counted apart, but no frame.
_ALL_FRAMES_FOUND = ("complete", "kernel-only", "not-in-jit-map", "unknown-function")


def chains(recorded, leaf, is_own):
    """Counts the samples that end in `leaf`, by their outcome and the program's own frames."""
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


def assert_complete_and_named(recorded):
    frames = managed_frames(recorded)
    nameless = sum(count for name, count in frames.items() if _NAMELESS.search(name))
    whole = sum(
        stack.samples for stack in recorded.stacks if stack.labels["unwind"] in _ALL_FRAMES_FOUND
    )
    assert whole >= 0.98 * recorded.samples(), recorded.stats["reasons"]
    assert frames.total() > 1000
    assert nameless <= 0.02 * frames.total()


def record_all_threads(profiler, pid, ms=100, *options):
    """Records `ms` of CPU time, summed over the process's threads."""
    process = profiler.start_recording("--pid", pid, *options)
    goal = process_cpu_ms(pid) + ms
    wait_until(lambda: process_cpu_ms(pid) >= goal)
    process.terminate()
    return profiler.finish(process)


def assert_in_every_mode(profiler, tracer, spawn, callers, is_own):
    """`spawn` takes the test program's action and amount."""
    napping = spawn("nap", 2000)
    waits = profiler.record_spinning(napping.pid, "--mode", "offcpu", ms=10)
    napping.kill()
    allocating = spawn("allocate", 1 << 20)
    heap = profiler.record_spinning(allocating.pid, "--mode", "heap", ms=10)
    calls = tracer.record_spinning(allocating.pid, "--func", "native_allocate", ms=10)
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
    """Like `spawn_ready`, but the test also removes the process's files from /tmp."""
    process = profiler.spawn_ready(*command)
    profiler.callback(_remove_files, process.pid)
    return process


def _remove_files(pid):
    sockets = Path("/tmp").glob(f"dotnet-diagnostic-{pid}-*")
    for path in [*files_of(pid), *sockets, *Path("/tmp").glob(f"clr-debug-pipe-{pid}-*")]:
        path.unlink(missing_ok=True)


def in_container(folder, *command):
    """Wraps a command in its own PID namespace and /tmp, with `folder` and the runtimes mounted."""
    script = """
        mkdir -p "$1"; exec 3<"$0" 4<"$1"; mount -t tmpfs none /tmp; mkdir -p "$0" "$1"
        mount --no-canonicalize --bind /proc/self/fd/3 "$0"
        mount --no-canonicalize --bind /proc/self/fd/4 "$1"
        cd "$0"; shift; exec "$@" 3<&- 4<&-
    """
    return (*NEW_NAMESPACES, "--mount-proc", "sh", "-ec", script, folder, CACHE, *command)


def misplaced(recorded, root, own_name):
    """The chains below `root` in which some `a_b` is not called by `a`, and the sample count."""
    wrong, total = Counter(), 0
    for stack in recorded.stacks:
        chain = [name for name in map(own_name, stack.user) if name]
        has_all_frames = stack.labels["unwind"] in _ALL_FRAMES_FOUND
        if chain or not has_all_frames:
            total += stack.samples
            callers = [root, *chain[1:]]
            expected = [name.rpartition("_")[0] or root for name in chain[1:]]
            if not has_all_frames or chain[0] != root or expected != callers[:-1]:
                wrong[stack.labels["unwind"], *chain[:-1], "|", *stack.user[-3:]] += stack.samples
    return wrong, total
