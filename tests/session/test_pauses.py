"""SIGUSR1 and SIGUSR2, in every mode. A letter on the target's input starts each phase."""

import os
import signal
import time

import pytest

from ebpfprof.linux.host import kernel_version

from support.profiler import EBPFPROF, process_state, wait_until
from support.profiles import Recorded
from support.tools import compile_program, run

pytestmark = pytest.mark.live

BREAKPOINT = b"\xcc"
PAGE = 4096


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program("pauses.c", tmp_path_factory.mktemp("pauses") / "pauses", "-Wl,-z,now")


class PausedRun:
    def __init__(self, profiler, program, *arguments):
        self.profiler = profiler
        self.target = profiler.spawn_ready(program)
        self.process = profiler.start_recording("--pid", self.target.pid, *arguments, bufsize=0)
        if "--paused" in arguments:
            self._expect(b"Paused")

    def do(self, letters):
        for letter in letters:
            self.target.stdin.write(letter.encode())
            self.target.stdin.flush()
            answer = self.target.stdout.read(1)
        return answer

    def pause(self):
        self.process.send_signal(signal.SIGUSR1)
        self._expect(b"Paused")

    def resume(self):
        self.process.send_signal(signal.SIGUSR2)
        self._expect(b"Resumed")

    def run_phases(self, before, during, after):
        self.do(before)
        self.pause()
        self.do(during)
        self.resume()
        self.do(after)
        return self.finish()

    def await_removal(self, letter):
        if kernel_version() >= (6, 10):
            wait_until(lambda: self.do(letter) != BREAKPOINT)

    def finish(self):
        self.process.terminate()
        return self.profiler.finish(self.process)

    def _expect(self, word):
        assert self.process.stderr.readline().startswith(word)


def assert_replay_is_equal(recorded, folder):
    output = folder / "again.pb.gz"
    run(EBPFPROF, "replay", folder / "a.raw", "-o", output)
    assert Recorded(output).message == recorded.message


def test_cpu(profiler, program, tmp_path):
    recorded = PausedRun(profiler, program, "--raw", "a.raw").run_phases("b", "d", "a")
    assert recorded.samples("during") == 0
    assert min(recorded.samples("before"), recorded.samples("after")) > 20
    assert "Paused once, for " in recorded.stderr
    assert (recorded.stats["pauses"], recorded.stats["paused_seconds"] >= 0.06) == (1, True)
    assert recorded.message.duration_nanos == round(recorded.stats["duration_seconds"] * 1e9)
    assert_replay_is_equal(recorded, tmp_path)


@pytest.mark.parametrize("mode", ["wall", "offcpu"])
def test_waits_leave_out_the_pauses(profiler, program, tmp_path, mode):
    paused = PausedRun(profiler, program, "--mode", mode, "--raw", "a.raw", "--paused")
    paused.do("td")  # one more thread, which is born in a pause and waits through all of them
    threads = os.listdir(f"/proc/{paused.target.pid}/task")
    wait_until(lambda: {process_state(tid) for tid in threads} == {"S"})
    paused.resume()
    paused.do("b(")
    paused.pause()
    time.sleep(0.2)
    paused.resume()
    paused.do(")a")
    paused.pause()
    paused.do("d")
    recorded = paused.finish()
    seconds = recorded.stats["duration_seconds"]
    assert recorded.stats["pauses"] == 3
    assert recorded.weight("during") == 0 < recorded.weight("spans")
    assert recorded.weight("sleeps_for_ever") / 1e9 == pytest.approx(seconds, abs=0.05)
    main = sum(s.weight for s in recorded.stacks if s.labels["tid"] == paused.target.pid) / 1e9
    if mode == "wall":
        assert main == pytest.approx(seconds, abs=0.05)
    else:
        assert main < seconds - 0.07  # it has run for 0.12 s
    assert_replay_is_equal(recorded, tmp_path)


@pytest.mark.parametrize("mean", ["1", "2"])  # only above 1 does BPF keep track of the blocks
def test_heap_sees_frees_in_a_pause(profiler, program, tmp_path, mean):
    paused = PausedRun(
        profiler, program, "--mode", "heap", "--sample-bytes", mean, "--raw", "a.raw"
    )
    paused.do("b")
    assert paused.do("M") == BREAKPOINT
    paused.pause()
    paused.await_removal("M")
    paused.do("dr")
    paused.resume()
    paused.do("a")
    recorded = paused.finish()
    assert recorded.sums("before") == (4, 3000 + PAGE, 1, 1000)
    assert recorded.through("during") == recorded.through("releases") == []
    assert recorded.sums("after") == (4, 3000 + PAGE, 4, 3000 + PAGE)
    assert_replay_is_equal(recorded, tmp_path)


def test_trace(tracer, program):
    paused = PausedRun(tracer, program, "--func", "ticks", "spans", "ends_in_pause", "after")
    paused.do("(b[")
    assert paused.do("T") == BREAKPOINT
    paused.pause()
    paused.await_removal("T")
    paused.do(")d")
    time.sleep(0.2)
    paused.resume()
    paused.do("a)")
    recorded = paused.finish()
    functions = recorded.functions
    assert recorded.counts == {"ticks": 20, "spans": 1, "ends_in_pause": 1, "after": 1}
    ticks = " ".join(["ticks"] * 10)
    assert recorded.tracks[0].nesting == f"spans({ticks} ends_in_pause after({ticks}))"
    assert functions["spans"]["endings"] == functions["ends_in_pause"]["endings"] == {"paused": 1}
    assert 0.12 < functions["spans"]["total_ns"] / 1e9 < recorded.stats["duration_seconds"]
    assert functions["spans"]["p50_ns"] is None


def test_call_that_ends_in_a_pause_is_not_timed_beyond_it(tracer, program):
    paused = PausedRun(tracer, program, "--func", "ends_in_pause", "--paused")
    paused.await_removal("T")
    paused.resume()
    recorded = paused.run_phases("[", ")", "aaa")
    seconds = recorded.functions["ends_in_pause"]["total_ns"] / 1e9
    assert 0 < seconds < recorded.stats["duration_seconds"] - 0.17


def test_never_resumed_command_is_not_sent_the_signals(profiler):
    script = "kill -USR1 $PPID; i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done; exit 3"
    recorded = profiler.record("--paused", "--", "sh", "-c", script, status=3)
    assert (recorded.samples(), recorded.stats["duration_seconds"]) == (0, 0)
    assert "never resumed" in recorded.stderr
