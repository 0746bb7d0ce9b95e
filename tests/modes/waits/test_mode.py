"""The modes `offcpu` and `wall`, on synthetic events."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.capture import records
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Exited, Forked, ProbeEvent, Thread
from ebpfprof.modes.waits import records as waits
from ebpfprof.modes.waits.records import IO, RUNNABLE, RUNNING, SLEEPING
from ebpfprof.modes.waits.threads import BpfThreadTimes, ThreadSnapshot
from ebpfprof.pipeline.counts import Count, StackOwner, StackTrace
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.profile.model import Function, Location, Mapping, PackedStack, Profile, Sample, pack
from ebpfprof.report.waits import wait_weights
from ebpfprof.unwind.outcome import Outcome

from support import synthetic
from support.probing import assert_c_values


class Scenario:
    """Feeds events to a mode. Each stack is a name, and time without a stack has the name ""."""

    def __init__(self, mode="offcpu"):
        self.mode = mode_for(CaptureOptions(mode=mode))
        self.tid, self.time = 1, 0

    def sample(self, name, weight=0):
        self.time += 1
        sample = synthetic.sample({})
        sample.time, sample.weight, sample.thread = self.time, weight, Thread(1, self.tid, "", "")
        stack = StackTrace(StackOwner(sample.thread), Outcome.COMPLETE, kernel=name.encode())
        self.mode.on_sample(sample, stack)

    def wait(self, name, blocked, runnable=0, weight=0, state=SLEEPING):
        self.sample(name)
        self.end_wait(self.time, blocked, runnable, weight, state)

    def end_wait(self, token, blocked, runnable=0, weight=0, state=SLEEPING):
        self.send(waits.EVENT_WAIT, token, waits.WAIT.pack(blocked, runnable, weight), state)

    def totals(self, running=0, runnable=0, sleeping=0, io=0, brief=(0, 0, 0, 0), token=7):
        data = waits.TOTALS.pack(running, runnable, sleeping, io, *brief)
        self.send(waits.EVENT_TOTALS, token, data)

    def send(self, kind, token, data, detail=0):
        self.mode.on_probe_event(ProbeEvent(self.time, 1, self.tid, kind, detail, 0, token, data))

    def result(self):
        self.figures = self.mode.flush(0, self.time).figures
        times = Counter()
        for (name, _, state), weight in synthetic.weights_by_details(self.mode):
            times[name.decode(), state] += weight
        return dict(times)


def test_python_agrees_with_waits_h():
    names = ("RUNNING", "RUNNABLE", "SLEEPING", "IO", "CLOSED", "EVENT_WAIT", "EVENT_TOTALS")
    totals_end = records.PROBE_EVENT_BYTES + waits.TOTALS.size
    later_fields = ("since", "woken", "sampled", "state")
    claims = {
        **{name: getattr(waits, name) for name in names},
        **{
            f"offsetof(struct thread_times, {f})": totals_end + 8 * n
            for n, f in enumerate(later_fields)
        },
        "PERSONALITY_MARKER": waits.PERSONALITY_MARKER,
        "sizeof(struct iowait_flag)": waits.IOWAIT_FLAG.size,
        "STATES": len(waits.STATE_NAMES),
        "sizeof(struct wait)": records.PROBE_EVENT_BYTES + waits.WAIT.size,
        "sizeof(struct totals)": totals_end,
        "sizeof(struct thread_times)": waits.THREAD_TIMES.size,
        "sizeof(struct wait_control)": waits.WAIT_CONTROL.size,
        "sizeof(struct move)": waits.MOVE.size,
        "sizeof(struct cpu_state)": waits.CPU_STATE_BYTES,
        "offsetof(struct blocked_thread, sample)": waits.BLOCKED_THREAD.size,
    }
    assert_c_values("waits.h", claims)


def test_a_wait_is_split_at_its_wake_up():
    scenario = Scenario()
    scenario.wait("read", 70, 5, state=IO)
    scenario.wait("spin", 0, 20)
    scenario.totals(running=1000, runnable=25, io=70)
    assert scenario.result() == {
        ("read", "io"): 70,
        ("read", "runnable"): 5,
        ("spin", "runnable"): 20,
    }
    assert scenario.figures == {"thread_seconds": 95e-9, "not_captured_seconds": 0}


def test_only_brief_waits_are_scaled_to_the_totals():
    scenario = Scenario()
    for name in "aaab":
        scenario.wait(name, 3, weight=100)
    scenario.wait("long", 5000)
    scenario.totals(sleeping=5440, brief=(0, 0, 440, 0))
    assert scenario.result() == {
        ("a", "sleeping"): 330,
        ("b", "sleeping"): 110,
        ("long", "sleeping"): 5000,
    }


def test_a_long_wait_whose_stack_is_lost_is_not_given_to_another_stack():
    scenario = Scenario()
    scenario.wait("brief", 3, weight=100)
    scenario.end_wait(12345, 5000)
    scenario.totals(sleeping=5100, brief=(0, 0, 100, 0))
    assert scenario.result() == {("brief", "sleeping"): 100, ("", "sleeping"): 5000}
    assert scenario.figures["not_captured_seconds"] == 5000e-9


def test_estimates_are_at_most_doubled():
    scenario = Scenario()
    scenario.wait("brief", 3, weight=10)
    scenario.totals(sleeping=1000, brief=(0, 0, 1000, 0))
    assert scenario.result() == {("brief", "sleeping"): 20, ("", "sleeping"): 980}


def test_wall_scales_the_samplers_weights_to_the_time_on_the_cpu():
    scenario = Scenario("wall")
    for name in "aab":
        scenario.sample(name, 1000)
    scenario.wait("nap", 50)
    scenario.totals(running=2400, sleeping=50)
    scenario.tid = 2
    scenario.totals(running=9)
    assert scenario.result() == {
        ("a", "running"): 1600,
        ("b", "running"): 800,
        ("nap", "sleeping"): 50,
        ("", "running"): 9,
    }


def test_estimates_are_used_if_the_totals_are_lost():
    scenario = Scenario("wall")
    scenario.sample("work", 1000)
    scenario.wait("brief", 3, 1, weight=100)
    assert scenario.result() == {
        ("work", "running"): 1000,
        ("brief", "sleeping"): 75,
        ("brief", "runnable"): 25,
    }


def test_repeated_events_count_once_and_a_reused_tid_counts_again():
    scenario = Scenario()
    scenario.wait("first", 10)
    scenario.end_wait(scenario.time, 10)
    scenario.totals(sleeping=10)
    scenario.mode.on_process_event(Exited(0, 1, 1))
    scenario.totals(sleeping=10)
    scenario.mode.on_process_event(Forked(0, 1, 1, 0))
    scenario.wait("second", 30)
    scenario.totals(sleeping=30, token=8)
    assert scenario.result() == {("first", "sleeping"): 10, ("second", "sleeping"): 30}


def test_threads_whose_totals_are_lost_are_not_kept():
    scenario = Scenario()
    for scenario.tid in range(1, 25_001):
        scenario.wait("brief", 1, weight=2)
        scenario.mode.on_process_event(Exited(0, 1, scenario.tid))
    counted = sum(weight for _, weight in synthetic.weights_by_details(scenario.mode))
    assert counted > 2 * 7000, "at most 18,000 threads are kept until the flush"
    assert scenario.result() == {("brief", "sleeping"): 50_000 - counted}


def test_totals_that_come_long_after_the_exit_count_once():
    scenario = Scenario()
    for scenario.tid in range(1, 5001):
        scenario.wait("long", 10)
        scenario.mode.on_process_event(Exited(0, 1, scenario.tid))
    for scenario.tid in range(1, 5001):
        scenario.totals(sleeping=10)
    assert scenario.result() == {("long", "sleeping"): 50_000}


NUMBERS = st.integers(0, 100) | st.integers(0, 2**64 - 1)
PAYLOADS = (
    st.binary(max_size=70)
    | st.builds(waits.WAIT.pack, *[NUMBERS] * 3)
    | st.builds(waits.TOTALS.pack, *[NUMBERS] * 8)
)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9), PAYLOADS)))
def test_damaged_events_give_no_negative_time(events):
    scenario = Scenario("wall")
    for kind, detail, data in events:
        scenario.sample("any")
        scenario.send(kind, scenario.time, data, detail)
    assert all(0 <= time < 2**63 for time in scenario.result().values())


@pytest.mark.parametrize(
    ("state", "since", "woken", "is_runnable", "expected"),
    [
        (SLEEPING, 0, 0, False, (0, 0, 100, 0)),  # since before the start
        (IO, 120, 190, True, (0, 10, 0, 70)),
        (SLEEPING, 120, 0, True, (0, 80, 0, 0)),  # preempted in its own code
        (RUNNABLE, 120, 150, True, (0, 80, 0, 0)),  # preempted on its way to sleep
        (SLEEPING, 120, 200, True, (0, 0, 80, 0)),  # woken after the end
        (RUNNING, 170, 180, True, (30, 0, 0, 0)),
        (SLEEPING, 205, 0, False, (0, 0, 0, 0)),  # BPF had not seen the end yet
    ],
)
def test_time_since_the_last_switch_is_counted_at_the_end(
    state, since, woken, is_runnable, expected
):
    thread = BpfThreadTimes(1, 1, 7, bytes(waits.TOTALS.size), since, woken, 0, state)
    *_, totals = thread.close(100, 200, ThreadSnapshot(synthetic.sample({}), True, is_runnable, []))
    assert waits.TOTALS.unpack(totals.data)[:4] == expected


def frames(path, *names):
    return [Location(Function(name, name), Mapping(path, 0, 1, 0, ""), 0) for name in names]


def in_kernel(*names):
    return frames("[kernel.kallsyms]_stext", *names)


def entry_for(stack, state):
    return Scenario().mode.profile_sample(
        PackedStack(pack([*range(len(stack))]), stack), state, Count(), ()
    )


def test_our_own_frames_are_dropped():
    stack = in_kernel("bpf_prog", "finish_task_switch", "__schedule", "io_schedule", "vfs_read")
    entry = entry_for(stack, "io")
    assert (entry.stack, entry.labels) == (stack[2:], (("state", "io"),))
    user = frames("/app", "main")
    cut_short = in_kernel("___bpf_prog_run", "handle_irq_desc", "call_on_irq_stack")
    assert entry_for(cut_short + user, "io").stack == user
    assert entry_for(stack, "running").stack == stack


def test_the_summary_names_the_caller_and_not_the_scheduler():
    asleep = in_kernel("__schedule", "schedule", "futex_wait")
    library = frames("/lib/libc.so.6", "__futex_wait", "pthread_cond_wait")
    stacks = [asleep + library + frames("/app", "take_job", "main"), asleep]
    samples = [Sample(stack, (5,), (("state", "sleeping"),)) for stack in stacks]
    profile = Profile(*Scenario().mode.units, 0, 0, [], samples)
    assert [(wait.place.function, wait.call) for wait in wait_weights(profile)] == [
        ("take_job", "pthread_cond_wait"),
        ("futex_wait", ""),
    ]
