"""A heap profile counts as held only what was allocated during the recording, and not freed."""

import signal
import time
from collections import Counter

import pytest

from support.probing import full, release, run_step
from support.profiler import EBPFPROF, process_state, wait_until
from support.profiles import Recorded
from support.tools import run

pytestmark = pytest.mark.live

KB, MB = 1 << 10, 1 << 20


def held(recorded, function):
    return recorded.sums(function)[3]


def set_apart(recorded, function):
    sizes = Counter()
    for stack in recorded.through(function):
        if reason := stack.labels.get("set_apart"):
            sizes[reason] += stack.values["alloc_space"]
    return sizes


@pytest.mark.parametrize(
    ("profiler", "mean"),
    [full("libbpf", "1"), ("libbpf", "64K"), full("bcc", "64K")],
    indirect=["profiler"],
)
def test_blocks_from_before_the_start_do_not_count_as_growth(profiler, build, mean):
    target = profiler.spawn_ready(build("late_heap.c"), "resize")
    recorded = profiler.record_after_go(target, "--mode", "heap", "--sample-bytes", mean)

    # The first resize gives a known size, so the next two are known to add a megabyte each.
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


def test_a_block_whose_free_was_lost_is_not_held(any_loader, build, tmp_path):
    target = any_loader.spawn_ready(build("late_heap.c"), "flood", 200_000)
    process = any_loader.start_recording("--mode", "heap", "--raw", "a.raw", "--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: process_state(process.pid) == "T")
    run_step(target)
    process.send_signal(signal.SIGCONT)
    release(target)
    recorded = any_loader.finish(process)

    assert recorded.stats["lost_events"] > 0
    assert held(recorded, "frees_later") == 0
    assert set_apart(recorded, "frees_later") == {"free-may-be-missed": 8 * MB}
    assert "Not counted as held: 8.0 MiB" in recorded.stderr
    run(EBPFPROF, "replay", tmp_path / "a.raw", "-o", tmp_path / "replayed.pb.gz")
    assert Recorded(tmp_path / "replayed.pb.gz").message == recorded.message


def test_blocks_are_set_apart_once_the_main_thread_has_exited(any_loader, build):
    """The kernel may drop the probes then, so a free would not be seen."""
    target = any_loader.spawn_ready(build("late_heap.c"), "leaderless")
    process = any_loader.start_recording("--mode", "heap", "--pid", target.pid)
    run_step(target)
    wait_until(lambda: process_state(target.pid) == "Z")
    time.sleep(0.3)  # an earlier exit could still be part of an exec, or of the process's exit
    process.terminate()
    recorded = any_loader.finish(process)
    assert held(recorded, "frees_later") == 0
    assert set_apart(recorded, "frees_later") == {"free-may-be-missed": 8 * MB}
