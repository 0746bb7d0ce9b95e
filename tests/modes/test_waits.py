"""The modes `offcpu` and `wall`, on hand-made events."""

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
from ebpfprof.pipeline.counts import Count, StackTrace, parts_of
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.profile.model import Function, Location, Mapping, PackedStack, Profile, Sample, pack
from ebpfprof.report.waits import wait_weights
from ebpfprof.unwind.outcome import Outcome

from support import synthetic
from support.tools import REPOSITORY, run


class Story:
    """Of one thread. Its stacks go by names, and time without a stack by the empty one."""

    def __init__(self, mode="offcpu"):
        self.mode = mode_for(CaptureOptions(mode=mode))
        self.tid, self.time = 1, 0

    def sample(self, name, weight=0):
        self.time += 1
        sample = synthetic.sample({})
        sample.time, sample.weight, sample.thread = self.time, weight, Thread(1, self.tid, "", "")
        owner = (sample.thread, "", "")
        self.mode.on_sample(sample, StackTrace(owner, b"", name.encode(), Outcome.COMPLETE, 0))

    def wait(self, name, blocked, runnable=0, stands_for=0, state=SLEEPING):
        self.sample(name)
        self.end_wait(self.time, blocked, runnable, stands_for, state)

    def end_wait(self, token, blocked, runnable=0, stands_for=0, state=SLEEPING):
        self.note(waits.EVENT_WAIT, token, waits.WAIT.pack(blocked, runnable, stands_for), state)

    def totals(self, running=0, runnable=0, sleeping=0, io=0, brief=(0, 0, 0, 0), token=7):
        data = waits.TOTALS.pack(running, runnable, sleeping, io, *brief)
        self.note(waits.EVENT_TOTALS, token, data)

    def note(self, kind, token, data, detail=0):
        self.mode.on_probe_event(ProbeEvent(self.time, 1, self.tid, kind, detail, 0, token, data))

    def result(self):
        self.figures = self.mode.finish(0, self.time).figures
        packed_counts, times = self.mode.stack_counts.take_packed_counts(), Counter()
        keys = list(map(parts_of, packed_counts.stacks))
        for _, _, _, stack, _, weight, _ in packed_counts.rows():
            times[keys[stack][1].decode(), keys[stack][3]] += weight
        return dict(times)


def test_python_agrees_with_waits_h():
    names = ("RUNNING", "RUNNABLE", "SLEEPING", "IO", "CLOSED", "NOTE_WAIT", "NOTE_TOTALS")
    totals_end = records.NOTE_BYTES + waits.TOTALS.size
    later_fields = ("since", "woken", "sampled", "state")
    claims = {
        **{name: getattr(waits, name) for name in names},
        **{
            f"offsetof(struct timesheet, {f})": totals_end + 8 * n
            for n, f in enumerate(later_fields)
        },
        "PERSONALITY_MARKER": waits.PERSONALITY_MARKER,
        "sizeof(struct iowait_flag)": waits.IOWAIT_FLAG.size,
        "STATES": len(waits.STATE_NAMES),
        "sizeof(struct wait)": records.NOTE_BYTES + waits.WAIT.size,
        "sizeof(struct totals)": totals_end,
        "sizeof(struct timesheet)": waits.THREAD_TIMES.size,
        "sizeof(struct period)": waits.WAIT_CONTROL.size,
        "sizeof(struct move)": waits.MOVE.size,
        "sizeof(struct desk)": waits.CPU_STATE_BYTES,
        "offsetof(struct sleeper, sample)": waits.BLOCKED_THREAD.size,
    }
    source = "".join(f'#include "{name}.h"\n' for name in ("stddef", "loader", "records", "waits"))
    source += "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in claims.items())
    assert run("gcc", "-fsyntax-only", f"-I{REPOSITORY}/bpf", "-xc", "-", input=source) == ""


def test_a_wait_is_split_at_its_wake_up():
    story = Story()
    story.wait("read", 70, 5, state=IO)
    story.wait("spin", 0, 20)
    story.totals(running=1000, runnable=25, io=70)
    assert story.result() == {("read", "io"): 70, ("read", "runnable"): 5, ("spin", "runnable"): 20}
    assert story.figures == {"thread_seconds": 95e-9, "not_captured_seconds": 0}


def test_samples_share_out_the_brief_waits_and_leave_the_long_alone():
    story = Story()
    for name in "aaab":
        story.wait(name, 3, stands_for=100)
    story.wait("long", 5000)
    story.totals(sleeping=5440, brief=(0, 0, 440, 0))
    assert story.result() == {
        ("a", "sleeping"): 330,
        ("b", "sleeping"): 110,
        ("long", "sleeping"): 5000,
    }


def test_a_long_wait_whose_stack_is_lost_lends_its_time_to_no_other():
    story = Story()
    story.wait("brief", 3, stands_for=100)
    story.end_wait(12345, 5000)
    story.totals(sleeping=5100, brief=(0, 0, 100, 0))
    assert story.result() == {("brief", "sleeping"): 100, ("", "sleeping"): 5000}
    assert story.figures["not_captured_seconds"] == 5000e-9


def test_a_few_samples_are_not_stretched_over_much_time():
    story = Story()
    story.wait("brief", 3, stands_for=10)
    story.totals(sleeping=1000, brief=(0, 0, 1000, 0))
    assert story.result() == {("brief", "sleeping"): 20, ("", "sleeping"): 980}


def test_wall_scales_the_samplers_weights_to_the_time_on_the_cpu():
    story = Story("wall")
    for name in "aab":
        story.sample(name, 1000)
    story.wait("nap", 50)
    story.totals(running=2400, sleeping=50)
    story.tid = 2
    story.totals(running=9)
    assert story.result() == {
        ("a", "running"): 1600,
        ("b", "running"): 800,
        ("nap", "sleeping"): 50,
        ("", "running"): 9,
    }


def test_estimates_serve_where_the_totals_never_come():
    story = Story("wall")
    story.sample("work", 1000)
    story.wait("brief", 3, 1, stands_for=100)
    assert story.result() == {
        ("work", "running"): 1000,
        ("brief", "sleeping"): 75,
        ("brief", "runnable"): 25,
    }


def test_what_is_told_twice_counts_once_and_a_reused_id_counts_anew():
    story = Story()
    story.wait("first", 10)
    story.end_wait(story.time, 10)
    story.totals(sleeping=10)
    story.mode.on_process_event(Exited(0, 1, 1))
    story.totals(sleeping=10)
    story.mode.on_process_event(Forked(0, 1, 1, 0))
    story.wait("second", 30)
    story.totals(sleeping=30, token=8)
    assert story.result() == {("first", "sleeping"): 10, ("second", "sleeping"): 30}


def test_threads_whose_totals_are_lost_are_let_go():
    story = Story()
    for story.tid in range(1, 25_001):
        story.wait("brief", 1, stands_for=2)
        story.mode.on_process_event(Exited(0, 1, story.tid))
    assert len(story.mode._sheets) + len(story.mode._departed) < 20_000
    assert story.result() == {("brief", "sleeping"): 50_000}


def test_totals_that_come_long_after_the_exit_count_once():
    story = Story()
    for story.tid in range(1, 5001):
        story.wait("long", 10)
        story.mode.on_process_event(Exited(0, 1, story.tid))
    for story.tid in range(1, 5001):
        story.totals(sleeping=10)
    assert story.result() == {("long", "sleeping"): 50_000}


NUMBERS = st.integers(0, 100) | st.integers(0, 2**64 - 1)
PAYLOADS = (
    st.binary(max_size=70)
    | st.builds(waits.WAIT.pack, *[NUMBERS] * 3)
    | st.builds(waits.TOTALS.pack, *[NUMBERS] * 8)
)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9), PAYLOADS)))
def test_damaged_notes_give_no_negative_time(notes):
    story = Story("wall")
    for kind, detail, data in notes:
        story.sample("any")
        story.note(kind, story.time, data, detail)
    assert all(0 <= time < 2**63 for time in story.result().values())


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
def test_the_state_in_which_the_end_finds_a_thread(state, since, woken, is_runnable, expected):
    sheet = BpfThreadTimes(1, 1, 7, bytes(waits.TOTALS.size), since, woken, 0, state)
    *_, totals = sheet.close(100, 200, ThreadSnapshot(synthetic.sample({}), True, is_runnable, []))
    assert waits.TOTALS.unpack(totals.data)[:4] == expected


def frames(path, *names):
    return [Location(Function(name, name), Mapping(path, 0, 1, 0, ""), 0) for name in names]


def in_kernel(*names):
    return frames("[kernel.kallsyms]_stext", *names)


def entry_for(stack, state):
    return Story().mode.entry(PackedStack(pack([*range(len(stack))]), stack), state, Count(), ())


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
    profile = Profile(*Story().mode.units, 0, 0, [], samples)
    assert [(wait.place.function, wait.call) for wait in wait_weights(profile)] == [
        ("take_job", "pthread_cond_wait"),
        ("futex_wait", ""),
    ]
