"""Very high rates of threads, forks, execs and mappings, and shortages of descriptors and disk.

In each test nothing crashes, the target is unharmed, nothing stays attached, and every sample is
written or counted as lost.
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

FOREVER = 10**9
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
def start_stress(tmp_path, program_in, build):
    def make(mode, language, case, count, prefix=()):
        plugins = [build("storms.c", "-shared", "-fPIC", level) for level in ("-O1", "-O2")]
        made.append((Tracer if mode == "trace" else Profiler)(tmp_path, "libbpf"))
        target = made[-1].spawn_ready(*prefix, *program_in(language), case, count, *plugins)
        options = ("--func", TRACED[language]) if mode == "trace" else ("--mode", mode)
        return StressRun(made[-1], target, ("--pid", target.pid, *options))

    made = []
    yield make
    for profiler in made:
        profiler.close()


class StressRun:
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
        pytest.param(("wall", "c", "threads", 5000), marks=pytest.mark.full),
        ("cpu", "c", "forks", 500),
        ("offcpu", "c", "execs", 300),
        ("heap", "c", "plugins", 1000),
        pytest.param(("cpu", "python", "forks", 50), marks=pytest.mark.full),
        pytest.param(("offcpu", "go", "execs", 50), marks=pytest.mark.full),
    ],
    ids=lambda arguments: "-".join(arguments[:3]),
)
def test_rapid_process_events(start_stress, arguments):
    recorded = start_stress(*arguments).attach().record()
    assert recorded.stats["complete"] > 0


@pytest.mark.full
def test_each_call_of_5000_threads_is_traced(start_stress):
    traced = start_stress("trace", "c", "threads", 5000).attach().record()
    assert traced.counts["work"] <= 5000 <= traced.counts["work"] + traced.stats["lost_events"]


def test_new_go_threads_have_complete_stacks(start_stress):
    """Each faults on the first page of its stack."""
    stress = start_stress("cpu", "go", "threads", 200, WITHOUT_HUGE_PAGES)
    recorded = stress.attach("--event", "page-faults", "-F", 100_000).record()
    assert recorded.chains()[("runtime.clone",)] > 0


@pytest.mark.parametrize("case", ["forks", pytest.param("execs", marks=pytest.mark.full)])
def test_children_that_exit_before_their_probes_are_counted(start_stress, case):
    traced = start_stress("trace", "c", case, 300).attach().record()
    assert traced.stats["gap_count"] >= 300 or traced.stats["lost_records"]


def test_the_agent_stores_all_that_it_counts(start_stress, tmp_path):
    stress = start_stress("cpu", "c", "plugins", 3000)
    options = ("-F", 999, "--interval", "1h", "--listen", 0, "--offcpu")
    agent = RunningAgent(stress.profiler, "--pid", stress.target.pid, *options)
    objects = bpf_objects_of(agent.process.pid)
    stress.begin()
    stress.await_end()
    assert agent.get("/debug/pprof/profile?seconds=0.1")[0] == 200  # its cut updates the metrics
    counted = agent.metric("ebpfprof_samples_total", kind="cpu")
    agent.stop()
    stored = StoreSource(str(tmp_path / "store")).merged(selection())
    assert sum(sample.values[0] for sample in stored.samples) == counted > 0
    assert "internal error" not in agent.log()
    await_removal(objects)
    stress.assert_unharmed()


@pytest.mark.parametrize("mode", ["cpu", pytest.param("offcpu", marks=pytest.mark.full)])
def test_targets_that_are_killed_at_any_moment(start_stress, program_in, mode):
    script = f"""
        echo ready; head -c1 >/dev/null
        for ms in 1 3 9 27; do
            for case in "{program_in("c")[0]} "{{threads,execs}} \\
                "{program_in("go")[0]} threads" "{" ".join(map(str, program_in("python")))} forks"
            do echo | timeout -s KILL ${{ms}}e-3 $case 200 >/dev/null
            done
        done
        kill -KILL $$
    """
    stress = start_stress(mode, "c", "calls", 0, prefix=("bash", "-c", script)).attach()
    stress.begin()
    assert stress.finish().stats["stopped_by"] == "target-exited"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_the_target_survives_its_profiler(start_stress, number):
    stress = start_stress("heap", "c", "forks", 1000).attach()
    assert files_with_changed_code(stress.target.pid)
    before = cpu_ns(stress.target.pid)
    stress.begin()
    wait_until(lambda: cpu_ns(stress.target.pid) > before + 2e6)
    stress.process.send_signal(number)
    stress.await_end()
    stress.process.kill()
    stress.process.wait()
    await_removal(stress.objects)
    stress.assert_unharmed()


def test_a_full_ring(start_stress):
    stress = start_stress("cpu", "c", "calls", FOREVER).attach()
    stress.process.send_signal(signal.SIGSTOP)
    stress.begin()
    let_spin(stress.target.pid, ms=300)
    stress.process.terminate()
    stress.process.send_signal(signal.SIGCONT)
    recorded = stress.finish()
    assert recorded.stats["lost"] > 0
    assert "came faster than they were read" in recorded.stderr
    let_spin(stress.target.pid, ms=10)


def test_lost_mappings_are_counted_though_no_record_follows(start_stress):
    on_one_cpu = ("taskset", "-c", max(os.sched_getaffinity(0)))
    stress = start_stress("cpu", "c", "plugins", 7000, on_one_cpu).attach()
    assert stress.record(is_stopped=True).stats["lost_records"] > 0


@pytest.mark.parametrize("count", [12, 150])  # with 10, no shell script can start
def test_too_low_a_file_limit_is_refused(tmp_path, count):
    with Profiler(tmp_path) as profiler:
        message = profiler.refusal("--", "touch", "ran", prefix=with_file_limit(count))
    assert "raise ulimit -n" in message


def test_a_low_file_limit_suffices(start_stress):
    stress = start_stress("wall", "python", "execs", 4).attach(prefix=with_file_limit(FEW_FILES))
    assert "file-unreadable" not in stress.record().stats["reasons"]


@pytest.mark.full
def test_probes_stay_within_the_file_limit(start_stress):
    script = f"""
        echo ready; head -c1 >/dev/null
        for n in $(seq {FEW_FILES}); do read <&0 & done
        echo done; read; wait
    """
    stress = start_stress("heap", "c", "calls", 0, prefix=("bash", "-c", script))
    recorded = stress.attach(prefix=with_file_limit(FEW_FILES)).record()
    assert "because ulimit -n allows no more probes" in recorded.stderr


def test_probed_files_stay_within_the_file_limit(start_stress, build, tmp_path):
    library = build("storms.c", "-shared", "-fPIC", "-O1")
    copies = [shutil.copy(library, tmp_path / f"{n}.so") for n in range(FEW_FILES)]
    command = shlex.join(map(str, [build("storms.c"), "plugins", len(copies), *copies]))
    stress = start_stress("trace", "c", "calls", 0, prefix=("sh", "-c", f"exec {command}"))
    traced = stress.attach(prefix=with_file_limit(FEW_FILES)).record()
    assert "gets no probes: ulimit -n allows no more" in traced.stderr


@pytest.mark.parametrize("size", ["8k", pytest.param("1m", marks=pytest.mark.full)])
def test_a_full_disk(start_stress, tmp_path, size):
    """The raw capture fills the disk and is moved, which leaves room for the profile."""
    stress, disk = start_stress("cpu", "c", "calls", 10_000), tmp_path / "disk"
    disk.mkdir()
    holder = stress.profiler.spawn_ready(
        *after_mounting(f"-t tmpfs -o size={size} none disk"), "sh", "-c", "echo ready; read x"
    )
    inside = ("nsenter", "--mount", "--target", holder.pid, "env", f"TMPDIR={tmp_path}")
    stress.attach("--raw", disk / "a.raw", "-o", disk / "out.pb.gz", prefix=inside)
    recorded = stress.record(status=1)
    [moved] = tmp_path.glob("ebpfprof-*-a.raw")
    assert f"a.raw: no space left on device. Saved it as {moved}" in recorded.stderr
    profiles = [*Path(f"/proc/{holder.pid}/root{disk}").iterdir(), *tmp_path.glob("*-out.pb.gz")]
    assert [path.name[-9:] for path in profiles] == ["out.pb.gz"]
    replay = (EBPFPROF, "replay", moved, "-o", tmp_path / "replayed.pb.gz")
    assert stress.profiler.spawn(*replay, stderr=subprocess.DEVNULL).wait() == 0
