"""Storms and shortages. In each, nothing may crash, the target is unharmed, nothing stays
attached, and what was taken is written or counted as lost.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from ebpfprof.store.reader import StoreSource

from support.agents import RunningAgent
from support.confinement import after_mounting, with_file_limit
from support.leftovers import await_removal, bpf_objects_of, files_with_changed_code
from support.profiler import (
    EBPFPROF,
    TIMEOUT_S,
    Profiler,
    cpu_ns,
    let_spin,
    process_state,
    wait_until,
)
from support.tools import PROGRAMS, run
from support.tracer import Tracer
from support.windows import selection

pytestmark = pytest.mark.live

FOR_EVER = 10**9
TRACED = {"c": "work", "python": "PyByteArray_Resize", "go": "main.work"}
FEW_FILES = 210 + 8 * os.cpu_count()
WITHOUT_HUGE_PAGES = (
    *(sys.executable, "-c"),
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])",
)


@pytest.fixture(scope="module")
def program_in(build, tmp_path_factory):
    @cache
    def program(language):
        if language == "python":
            return "/usr/bin/python3", PROGRAMS / "storms.py"
        if language == "go":
            output = tmp_path_factory.mktemp("go") / "storms"
            run("go", "build", "-o", output, PROGRAMS / "storms.go")
            return (output,)
        return (build("storms.c"),)

    return program


@pytest.fixture
def storm(tmp_path, program_in, build):
    def make(mode, language, case, count, prefix=()):
        plugins = [build("storms.c", "-shared", "-fPIC", level) for level in ("-O1", "-O2")]
        made.append((Tracer if mode == "trace" else Profiler)(tmp_path, "libbpf"))
        target = made[-1].spawn_ready(*prefix, *program_in(language), case, count, *plugins)
        options = ("--func", TRACED[language]) if mode == "trace" else ("--mode", mode)
        return Storm(made[-1], target, ("--pid", target.pid, *options))

    made = []
    yield make
    for profiler in made:
        profiler.close()


class Storm:
    def __init__(self, profiler, target, options):
        self.profiler, self.target, self.options = profiler, target, options

    def attach(self, *options, **how):
        self.process = self.profiler.start_recording(*self.options, *options, **how)
        assert self.process.poll() is None, self.process.stderr.read()
        self.objects = bpf_objects_of(self.process.pid)
        return self

    def begin(self):
        os.write(self.target.stdin.fileno(), b"!")

    def await_end(self):
        assert self.target.stdout.readline() == b"done\n"
        wait_until(lambda: process_state(self.target.pid) == "S")

    def record(self, is_stopped=False, status=0):
        if is_stopped:
            self.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: process_state(self.process.pid) == "T")
        self.begin()
        self.await_end()
        self.objects |= bpf_objects_of(self.process.pid)
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        recorded = self.finish(status)
        self.assert_unharmed()
        return recorded

    def finish(self, status=0):
        recorded = self.profiler.finish(self.process, status)  # which adds up the CPU's samples
        await_removal(self.objects)
        stats, written = recorded.stats, sum(stack.weight for stack in recorded.stacks)
        if stats["mode"] in ("offcpu", "wall"):
            assert written == pytest.approx(stats["thread_seconds"] * 1e9, rel=1e-4)
        return recorded

    def assert_unharmed(self):
        assert files_with_changed_code(self.target.pid) == set()
        self.target.stdin.close()
        assert self.target.wait(TIMEOUT_S) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ("cpu", "c", "threads", 5000),
        ("wall", "c", "threads", 5000),
        ("cpu", "c", "forks", 500),
        ("offcpu", "c", "execs", 300),
        ("heap", "c", "plugins", 1000),
        ("cpu", "python", "forks", 50),
        ("offcpu", "go", "execs", 50),
    ],
    ids=lambda arguments: "-".join(arguments[:3]),
)
def test_storm(storm, arguments):
    recorded = storm(*arguments).attach().record()
    assert recorded.stats["complete"] > 0


def test_each_call_of_5000_threads_is_traced(storm):
    traced = storm("trace", "c", "threads", 5000).attach().record()
    assert traced.counts["work"] <= 5000 <= traced.counts["work"] + traced.stats["lost_events"]


def test_gos_newborn_threads_have_complete_stacks(storm):
    """Each faults on the first page of its stack."""
    raging = storm("cpu", "go", "threads", 200, WITHOUT_HUGE_PAGES)
    recorded = raging.attach("--event", "page-faults", "-F", 100_000).record()
    assert recorded.chains()[("runtime.clone",)] > 0


@pytest.mark.parametrize("case", ["forks", "execs"])
def test_children_that_outrun_their_probes_are_counted(storm, case):
    traced = storm("trace", "c", case, 300).attach().record()
    assert traced.stats["gap_count"] >= 300 or traced.stats["lost_records"]


def test_the_agent_stores_all_that_it_counts(storm, tmp_path):
    raging = storm("cpu", "c", "plugins", 3000)
    options = ("-F", 999, "--interval", "1h", "--listen", 0, "--offcpu")
    agent = RunningAgent(raging.profiler, "--pid", raging.target.pid, *options)
    objects = bpf_objects_of(agent.process.pid)
    raging.begin()
    raging.await_end()
    assert agent.get("/debug/pprof/profile?seconds=0.1")[0] == 200  # its cut updates the metrics
    counted = agent.metric("ebpfprof_samples_total", kind="cpu")
    agent.stop()
    stored = StoreSource(str(tmp_path / "store")).merged(selection())
    assert sum(sample.values[0] for sample in stored.samples) == counted > 0
    assert "internal error" not in agent.log()
    await_removal(objects)
    raging.assert_unharmed()


@pytest.mark.parametrize("mode", ["cpu", "offcpu"])
def test_targets_that_are_killed_at_any_moment(storm, program_in, mode):
    script = f"""
        echo ready; head -c1 >/dev/null
        for ms in 1 3 9 27; do
            for storm in "{program_in("c")[0]} "{{threads,execs}} \\
                "{program_in("go")[0]} threads" "{" ".join(map(str, program_in("python")))} forks"
            do echo | timeout -s KILL ${{ms}}e-3 $storm 200 >/dev/null
            done
        done
        kill -KILL $$
    """
    raging = storm(mode, "c", "calls", 0, prefix=("bash", "-c", script)).attach()
    raging.begin()
    assert raging.finish().stats["stopped_by"] == "target-exited"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_target_outlasts_its_profiler(storm, number):
    raging = storm("heap", "c", "forks", 1000).attach()
    assert files_with_changed_code(raging.target.pid)
    before = cpu_ns(raging.target.pid)
    raging.begin()
    wait_until(lambda: cpu_ns(raging.target.pid) > before + 2e6)
    raging.process.send_signal(number)
    raging.await_end()
    raging.process.kill()
    raging.process.wait()
    await_removal(raging.objects)
    raging.assert_unharmed()


def test_a_full_ring(storm):
    raging = storm("cpu", "c", "calls", FOR_EVER).attach()
    raging.process.send_signal(signal.SIGSTOP)
    raging.begin()
    let_spin(raging.target.pid, ms=300)
    raging.process.terminate()
    raging.process.send_signal(signal.SIGCONT)
    recorded = raging.finish()
    assert recorded.stats["lost"] > 0
    assert "came faster than they were read" in recorded.stderr
    let_spin(raging.target.pid, ms=10)


def test_lost_mappings_are_counted_though_no_record_follows(storm):
    on_one_cpu = ("taskset", "-c", max(os.sched_getaffinity(0)))
    raging = storm("cpu", "c", "plugins", 7000, on_one_cpu).attach()
    assert raging.record(is_stopped=True).stats["lost_records"] > 0


@pytest.mark.parametrize("count", [12, 150])  # with 10, no shell script can start
def test_too_low_a_file_limit_is_refused(tmp_path, count):
    with Profiler(tmp_path) as profiler:
        message = profiler.refusal("--", "touch", "ran", prefix=with_file_limit(count))
    assert "raise ulimit -n" in message


def test_a_low_file_limit_suffices(storm):
    raging = storm("wall", "python", "execs", 4).attach(prefix=with_file_limit(FEW_FILES))
    assert "file-unreadable" not in raging.record().stats["reasons"]


def test_probes_stop_short_of_the_file_limit(storm):
    script = f"""
        echo ready; head -c1 >/dev/null
        for n in $(seq {FEW_FILES}); do read <&0 & done
        echo done; read; wait
    """
    raging = storm("heap", "c", "calls", 0, prefix=("bash", "-c", script))
    recorded = raging.attach(prefix=with_file_limit(FEW_FILES)).record()
    assert "because ulimit -n allows no more probes" in recorded.stderr


def test_so_do_the_files_that_have_probes(storm, build, tmp_path):
    library = build("storms.c", "-shared", "-fPIC", "-O1")
    copies = [shutil.copy(library, tmp_path / f"{n}.so") for n in range(FEW_FILES)]
    command = shlex.join(map(str, [build("storms.c"), "plugins", len(copies), *copies]))
    raging = storm("trace", "c", "calls", 0, prefix=("sh", "-c", f"exec {command}"))
    traced = raging.attach(prefix=with_file_limit(FEW_FILES)).record()
    assert "gets no probes: ulimit -n allows no more" in traced.stderr


@pytest.mark.parametrize("size", ["8k", "1m"])
def test_a_full_disk(storm, tmp_path, size):
    """The capture fills it and moves, which leaves the room to the profile."""
    raging, disk = storm("cpu", "c", "calls", 10_000), tmp_path / "disk"
    disk.mkdir()
    holder = raging.profiler.spawn_ready(
        *after_mounting(f"-t tmpfs -o size={size} none disk"), "sh", "-c", "echo ready; read x"
    )
    inside = ("nsenter", "--mount", "--target", holder.pid, "env", f"TMPDIR={tmp_path}")
    raging.attach("--raw", disk / "a.raw", "-o", disk / "out.pb.gz", prefix=inside)
    recorded = raging.record(status=1)
    [moved] = tmp_path.glob("ebpfprof-*-a.raw")
    assert f"a.raw: no space left on device. Saved it as {moved}" in recorded.stderr
    profiles = [*Path(f"/proc/{holder.pid}/root{disk}").iterdir(), *tmp_path.glob("*-out.pb.gz")]
    assert [path.name[-9:] for path in profiles] == ["out.pb.gz"]
    replay = (EBPFPROF, "replay", moved, "-o", tmp_path / "replayed.pb.gz")
    assert raging.profiler.spawn(*replay, stderr=subprocess.DEVNULL).wait() == 0
