"""What a heap profile counts as held has been allocated during the recording, and not freed."""

import signal
import time
from collections import Counter

import pytest

from support.profiler import EBPFPROF, process_state, wait_until
from support.profiles import Recorded
from support.tools import run

pytestmark = pytest.mark.live

KB, MB = 1 << 10, 1 << 20
only_libbpf = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)


def held(recorded, function):
    return recorded.sums(function)[3]


def set_apart(recorded, function):
    sizes = Counter()
    for stack in recorded.through(function):
        if reason := stack.labels.get("set_apart"):
            sizes[reason] += stack.values["alloc_space"]
    return sizes


def go(target):
    target.stdin.write(b"!")
    target.stdin.flush()


def step(target):
    go(target)
    assert target.stdout.readline() == b"ready\n"


@pytest.mark.parametrize(
    ("profiler", "mean"),
    [("libbpf", "1"), ("libbpf", "64K"), ("bcc", "64K")],
    indirect=["profiler"],
)
def test_blocks_from_before_the_start_are_no_growth(profiler, build, mean):
    target = profiler.spawn_ready(build("late_heap.c"), "resize")
    recorded = profiler.record_after_go(target, "--mode", "heap", "--sample-bytes", mean)

    # The first resizing tells a size, so the two that follow are known to add a megabyte each.
    assert held(recorded, "resizes_old_buffer") == 2 * MB
    assert set_apart(recorded, "resizes_old_buffer") == {"earlier-size-unknown": 65 * MB}
    assert held(recorded, "resizes_old_small_blocks") == (4000 * 48 if mean == "1" else 0)
    assert set_apart(recorded, "resizes_old_small_blocks") == {
        "earlier-size-unknown": pytest.approx(4000 * 4 * KB, rel=0.2)
    }
    assert held(recorded, "remaps_old_mapping") == 3 * MB
    assert set_apart(recorded, "remaps_old_mapping") == {"earlier-size-unknown": 31 * MB}

    # These began too small to be sampled.
    assert held(recorded, "resizes_new_block") == 8 * MB
    assert held(recorded, "resizes_new_small_blocks") == pytest.approx(4000 * 4 * KB, rel=0.2)
    assert held(recorded, "remaps_new_mapping") == 2 * MB

    assert held(recorded, "maps_over_3_of_4") == held(recorded, "fails_to_unmap") == MB
    for text in (recorded.stderr, run(EBPFPROF, "report", profiler.output)):
        assert "Not counted as held: 11" in text
        assert "set_apart=earlier-size-unknown" in text


@only_libbpf
def test_a_block_whose_free_was_lost_is_not_held(profiler, build, tmp_path):
    target = profiler.spawn_ready(build("late_heap.c"), "flood", 200_000)
    process = profiler.start_recording("--mode", "heap", "--raw", "a.raw", "--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    step(target)
    process.send_signal(signal.SIGCONT)
    go(target)
    recorded = profiler.finish(process)

    assert recorded.stats["lost_events"] > 0
    assert held(recorded, "frees_later") == 0
    assert set_apart(recorded, "frees_later") == {"free-may-be-missed": 8 * MB}
    assert "Not counted as held: 8.0 MiB" in recorded.stderr
    run(EBPFPROF, "replay", tmp_path / "a.raw", "-o", tmp_path / "replayed.pb.gz")
    assert Recorded(tmp_path / "replayed.pb.gz").message == recorded.message


@only_libbpf
def test_blocks_are_in_doubt_once_the_main_thread_has_exited(profiler, build):
    """The kernel may drop the probes then, so a free would not be seen."""
    target = profiler.spawn_ready(build("late_heap.c"), "leaderless")
    process = profiler.start_recording("--mode", "heap", "--pid", target.pid)
    step(target)
    wait_until(lambda: process_state(target.pid) == "Z")
    time.sleep(0.3)  # for so long, it may be the start of an exec or of the process's exit
    process.terminate()
    recorded = profiler.finish(process)
    assert held(recorded, "frees_later") == 0
    assert set_apart(recorded, "frees_later") == {"free-may-be-missed": 8 * MB}
