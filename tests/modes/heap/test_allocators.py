"""`--mode heap`, on programs whose allocations are known by construction."""

import signal

import pytest

from support.probing import full, run_step
from support.profiler import EBPFPROF
from support.profiles import MAIN, Recorded
from support.tools import go_pprof, run, system_library

pytestmark = pytest.mark.live

EVERY = ("--mode", "heap", "--sample-bytes", "1")
PAGE, MEGABYTE = 4096, 1 << 20

# Objects and bytes allocated, and objects and bytes still held.
KINDS = {
    "keeps_100": (1, 100, 1, 100),
    "frees_100": (1, 100, 0, 0),
    "keeps_zeroed_3_by_50": (1, 150, 1, 150),
    "keeps_grown_10_to_5000": (2, 5010, 1, 5000),
    "keeps_resized_from_nothing_70": (1, 70, 1, 70),
    "keeps_array_4_by_25": (1, 100, 1, 100),
    "keeps_aligned_256": (1, 256, 1, 256),
    "frees_aligned_300": (1, 300, 0, 0),
    "keeps_4_megabytes": (1, 4 * MEGABYTE, 1, 4 * MEGABYTE),
    "frees_4_megabytes": (1, 4 * MEGABYTE, 0, 0),
    "gets_nothing": (0, 0, 0, 0),
    "keeps_30_it_cannot_grow": (1, 30, 1, 30),
    "keeps_one_of_two_posix_200": (2, 400, 1, 200),
    "keeps_3_of_4_pages": (1, 4 * PAGE, 1, 3 * PAGE),
    "keeps_remapped_1_to_8_pages": (2, 9 * PAGE, 1, 8 * PAGE),
    "allocates_elsewhere": (1, 900, 0, 0),
}
CPP_KINDS = {
    "keeps_deeper_120": (1, 120, 1, 120),
    "deletes_120": (1, 120, 0, 0),
    "keeps_array_500": (1, 500, 1, 500),
    "deletes_array_500": (1, 500, 0, 0),
    "keeps_nothrow_120": (1, 120, 1, 120),
    "deletes_aligned_384": (1, 384, 0, 0),
}
PRELOADED = {"jemalloc": "libjemalloc.so.2", "tcmalloc": "libtcmalloc_minimal.so.4"}


def assert_ten_of_each(recorded, kinds):
    expected = {name: tuple(10 * value for value in values) for name, values in kinds.items()}
    assert {name: recorded.sums(name) for name in kinds} == expected
    assert (recorded.stats["gap_count"], recorded.stats["untracked_bytes"]) == (0, 0)


def linked_with(allocator):
    library = [system_library(PRELOADED[allocator])] if allocator in PRELOADED else []
    return ("-Wl,--no-as-needed", *library, *([f"-{allocator}"] if "static" in allocator else []))


def test_every_allocation(profiler, build):
    recorded = profiler.record(*EVERY, "--", build("heap.c"), "kinds", 10)
    assert_ten_of_each(recorded, KINDS)
    assert {stack.user for stack in recorded.through("keeps_100")} == {
        (*MAIN, "all_kinds", "keeps_100", "malloc")
    }
    assert list(recorded.stacks[0].values) == [
        *("alloc_objects", "alloc_space", "inuse_objects", "inuse_space")
    ]
    assert "40.0 MiB    40.0 MiB  keeps_4_megabytes" in recorded.stderr
    assert "keeps_4_megabytes" in go_pprof("-top", profiler.output)


@pytest.mark.parametrize(
    ("allocator", "compiler"),
    [
        ("jemalloc", None),
        ("static", "musl-gcc"),
        full("tcmalloc", None),
        full("static", None),
        full("static-pie", None),
        full("static", "i686-linux-gnu-gcc"),
        full("musl", "musl-gcc"),
    ],
)
def test_other_allocators(any_loader, build, allocator, compiler):
    program = build("heap.c", *linked_with(allocator), compiler=compiler)
    recorded = any_loader.record(*EVERY, "--", program, "kinds", 10)
    assert_ten_of_each(recorded, KINDS)
    assert any(allocator in path or "static" in allocator for path in recorded.stats["allocators"])


@pytest.mark.parametrize("allocator", ["glibc", *map(full, ("static", "jemalloc", "tcmalloc"))])
def test_new_and_delete(any_loader, build, allocator):
    recorded = any_loader.record(*EVERY, "--", build("heap.cc", *linked_with(allocator)))
    assert_ten_of_each(recorded, CPP_KINDS)
    assert recorded.sums("is_refused")[1] < 100_000  # the exceptions, and not what was asked for


def test_estimates(profiler, build):
    """The smaller share under the wrapper has 1,250 samples, give or take 25. All fit the ring."""
    count = 40_000
    options = ("--mode", "heap", "--sample-bytes", "128K")
    recorded = profiler.record(*options, "--", build("heap.c"), "steady", count)
    for name, size, kept in (
        ("leaks_4096", 4096, 1),
        ("churns_12288", 12288, 0),
        ("leaks_20000", 20000, 1),
    ):
        truth = (count, count * size, kept * count, kept * count * size)
        assert recorded.sums(name) == pytest.approx(truth, rel=0.1)


def test_large_blocks_are_exact_at_the_default_rate(any_loader, build):
    recorded = any_loader.record("--mode", "heap", "--", build("heap.c"), "kinds", 10)
    assert_ten_of_each(recorded, {name: KINDS[name] for name in KINDS if "megabytes" in name})
    assert recorded.message.period == 512 << 10


def test_running_process_as_of_the_end(profiler, build):
    target = profiler.spawn_ready(build("heap.c"), "attached", 10)
    process = profiler.start_recording(*EVERY, "--pid", target.pid)
    run_step(target)
    process.send_signal(signal.SIGINT)
    recorded = profiler.finish(process)
    assert_ten_of_each(recorded, {name: KINDS[name] for name in ("keeps_100", "frees_100")})


def test_replay(any_loader, build, tmp_path):
    raw, output = tmp_path / "heap.raw", tmp_path / "replayed.pb.gz"
    recorded = any_loader.record(*EVERY, "--raw", raw, "--", build("heap.c"), "kinds", 10)
    run(EBPFPROF, "replay", raw, "-o", output)
    assert_ten_of_each(recorded, KINDS)
    assert Recorded(output).message == recorded.message
