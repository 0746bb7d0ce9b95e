"""A recording that is cut into windows adds up to one whole, and keeps no more than it needs."""

import os
import shutil
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.capture.targets.command import LaunchedCommand
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.pipeline.site_locations import WINDOWS_PER_GENERATION
from ebpfprof.session.continuous import ContinuousSession

from support.profiler import TIMEOUT_S, Profiler, cpu_ns, let_spin, wait_until

pytestmark = pytest.mark.live

CHAIN = ["leaf", "middle", "outer", "main"]
FOR_EVER_MS = 600_000
JIT = """
import mmap
input()
code = [mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_EXEC) for _ in range(1200)]
del code
print(flush=True)
input()
"""


class Sessions(Profiler):
    """Starts processes and sessions, and ends them with the test."""

    def open(self, target, with_lines=False, log=pytest.fail, **options):
        self.enter_context(closing(target))
        options = CaptureOptions(**{"frequency": 999} | options)
        unwind = UnwindOptions(with_lines=with_lines, log=log)
        session = self.enter_context(ContinuousSession(target, options, unwind))
        self.started = time.monotonic_ns()
        session.start(self.started)
        return session

    def follow(self, process, **options):
        return self.open(RunningProcesses([process.pid]), **options)


@pytest.fixture
def sessions(tmp_path, monkeypatch):
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    with Sessions(tmp_path) as sessions:
        yield sessions


def cut_now(session):
    return session.cut(time.monotonic_ns())


def cuts_to_the_end(session):
    deadline, cuts = time.monotonic() + TIMEOUT_S, []
    while session.read():
        assert time.monotonic() < deadline
        time.sleep(0.05)
        cuts.append(cut_now(session))
    session.stop()
    return [*cuts, cut_now(session)]


def names(sample):
    return [at.function.name for at in sample.stack]


def weight(cuts, *functions):
    samples = [sample for cut in cuts for sample in cut.profile.samples]
    return sum(sample.values[-1] for sample in samples if set(functions) <= set(names(sample)))


def assert_chain(cut):
    in_leaf = [sample for sample in cut.profile.samples if "leaf" in names(sample)]
    assert in_leaf
    for sample in in_leaf:
        assert names(sample)[names(sample).index("leaf") :][:4] == CHAIN
        assert ("unwind", "complete") in sample.labels
        assert {at.mapping for at in sample.stack} <= set(cut.profile.mappings)


def test_windows_add_up_to_the_whole(sessions, build, capfd):
    command = LaunchedCommand([str(build("weights.c")), "split"], os.environb)
    session = sessions.open(command)
    cuts = cuts_to_the_end(session)
    ended = time.monotonic_ns()
    assert command.wait() == 0

    in_kernel = session.capture.counts()
    samples = [sum(sample.values[0] for sample in cut.profile.samples) for cut in cuts]
    assert sum(map(bool, samples)) > 1
    assert sum(samples) == in_kernel.taken - in_kernel.lost
    assert samples == [cut.counts.taken - cut.counts.lost for cut in cuts]
    assert samples == [sum(cut.outcomes.values()) for cut in cuts]
    assert sum(cut.profile.duration_ns for cut in cuts) <= ended - sessions.started
    assert weight(cuts, "main") == pytest.approx(1e9 * float(capfd.readouterr().out), 0.15)
    assert weight(cuts, "three_parts") / weight(cuts, "one_part") == pytest.approx(3, 0.25)


def test_samples_after_the_moment_of_a_cut_go_to_the_next_window(sessions, build):
    process = sessions.spawn_ready(build("chain.c"), FOR_EVER_MS)
    session = sessions.follow(process)
    let_spin(process.pid, 50)
    empty = session.cut(sessions.started)
    assert (empty.profile.samples, empty.profile.duration_ns) == ([], 0)
    session.drop_caches()
    process.kill()
    process.wait()
    now = time.monotonic_ns()
    rest = session.cut(now)
    assert rest.profile.duration_ns == now - sessions.started
    assert_chain(rest)


def test_weights_stay_right_when_the_rate_changes(sessions, build):
    process = sessions.spawn_ready(build("chain.c"), FOR_EVER_MS)
    session = sessions.follow(process)
    for hertz in (250, 2000):
        session.set_frequency(hertz)
        before = cpu_ns(process.pid)
        cut_now(session)
        let_spin(process.pid, 300)
        cut = cut_now(session)
        spent = cpu_ns(process.pid) - before
        assert cut.profile.period == 1e9 / hertz
        assert {s.values[1] / s.values[0] for s in cut.profile.samples} == {cut.profile.period}
        assert 0.6 * 300e6 < weight([cut]) < 1.5 * spent


@pytest.mark.parametrize("with_lines", [False, True], ids=["names", "lines"])
def test_shedding_costs_no_name_and_changes_no_earlier_window(sessions, build, with_lines):
    program = shutil.copy(build("chain.c", "-g"), sessions.folder)
    process = sessions.spawn_ready(program, FOR_EVER_MS)
    session = sessions.follow(process, with_lines=with_lines)
    cuts = []
    for window in range(3):
        let_spin(process.pid, 30)
        cuts.append(cut_now(session))
        if window == 1:
            os.unlink(program)
        session.drop_caches()
    for cut in cuts:
        assert_chain(cut)
        located = [
            at for s in cut.profile.samples for at in s.stack if at.function.name == "middle"
        ]
        assert {at.line for at in located} == {5 if with_lines else 0}


def test_a_failure_in_one_file_costs_only_its_samples(sessions, build, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of the blue")

    process = sessions.spawn_ready(build("chain.c"), FOR_EVER_MS)
    said = []
    session = sessions.follow(process, log=said.append)
    with monkeypatch.context() as patch:
        patch.setattr(HostFiles, "open_mapped", fail)
        let_spin(process.pid, 30)
        assert cut_now(session).outcomes["internal-error"] > 0
    let_spin(process.pid, 30)
    assert_chain(cut_now(session))
    assert len(said) == 1


def test_a_blocked_thread_counts_in_each_window_until_it_wakes(sessions):
    process = sessions.spawn("cat")

    def echo():
        process.stdin.write(b"?\n")
        process.stdin.flush()
        process.stdout.readline()
        wait_until(lambda: Path(f"/proc/{process.pid}/wchan").read_text().endswith("pipe_read"))

    echo()
    session = sessions.follow(process, mode="offcpu")
    cuts = []
    for window in range(4):  # its stack is read from outside, once
        cuts.append(cut := cut_now(session))
        assert weight([cut], "read") == weight([cut]) == cut.profile.duration_ns
        if window == 1:
            session.drop_caches()
    assert session.capture.trigger.diagnostics().figures["stacks_from_outside"] == 1

    before = cpu_ns(process.pid)
    for _ in range(3):  # the waits that end count only with what is left of them
        echo()
        cuts += [cut_now(session), cut_now(session)]
    whole = sum(cut.profile.duration_ns for cut in cuts)
    assert 0 < whole - weight(cuts) < cpu_ns(process.pid) - before + 0.2 * whole
    assert weight(cuts[-1:], "read") > 0


def test_naps_add_up_across_windows(sessions, build, capfd):
    command = LaunchedCommand([str(build("waits.c")), "naps", "40", "2000000"], os.environb)
    cuts = cuts_to_the_end(sessions.open(command, mode="offcpu"))
    assert command.wait() == 0
    measured = dict(line.split() for line in capfd.readouterr().out.splitlines())
    for name in ("short_nap", "long_nap", "rare_nap"):
        assert weight(cuts, name) == pytest.approx(int(measured[name]), 0.2)
    assert weight(cuts) <= sum(cut.profile.duration_ns for cut in cuts)


def test_code_that_was_unmapped_is_forgotten(sessions):
    process = sessions.spawn(sys.executable, "-c", JIT)
    session = sessions.follow(process)
    process.stdin.write(b"\n")
    process.stdin.flush()
    process.stdout.readline()

    def mappings():
        cut_now(session)
        return session.pipeline.processes.sizes().get(process.pid, 0)

    wait_until(lambda: mappings() > 1000)
    wait_until(lambda: 0 < mappings() < 200)


def sizes(session):
    pipeline = session.pipeline
    return Counter(
        sites=len(pipeline.unwinder.table.sites),
        names=len(pipeline.symbolizer.locations),
        images=len(pipeline.images),
        processes=len(pipeline.processes),
        descriptors=len(os.listdir("/proc/self/fd")),
        threads=len(getattr(pipeline.mode, "_sheets", ())),
    )


@pytest.mark.parametrize("mode", ["cpu", "offcpu"])
def test_state_stays_bounded_while_programs_come_and_go(sessions, build, mode):
    shell = sessions.spawn("sh")
    session = sessions.follow(shell, mode=mode)
    history, programs = [], set()
    for number in range(40):
        program = shutil.copy(build("weights.c"), sessions.folder / f"program-{number}")
        shell.stdin.write(
            f"{program} faults 5000 >/dev/null; {program} naps 1 >&-; echo\n".encode()
        )
        shell.stdin.flush()
        shell.stdout.readline()
        session.read()
        cut = cut_now(session)
        programs |= {dict(s.labels).get("executable") for s in cut.profile.samples}
        for _ in range(WINDOWS_PER_GENERATION // 2 - 1):  # two programs to a generation
            cut_now(session)
        session.files.mount_namespaces.close()  # these expire only after seconds
        session.jit_files.close()
        history.append(sizes(session))
    assert len(programs) > 30
    early, late = history[4:16], history[-12:]  # the sites depend on where the samples fall
    for name in history[0]:
        assert min(each[name] for each in late) <= max(each[name] for each in early) + 2, name
