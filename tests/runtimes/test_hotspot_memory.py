"""An object read from a JVM is used only for samples taken while it existed."""

import struct

import pytest

from ebpfprof.events import CLOCK_PID, gather_singly
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.hotspot.memory import (
    CachedObject,
    CacheValidator,
    Fingerprint,
    JvmMemory,
)
from ebpfprof.runtimes.hotspot.vm import heaps_may_have_freed

FREES, POPULATION, OBJECT, UNMAPPED = 0x10, 0x20, 0x30, 0x40
SECOND = 10**9


class FakeJvm:
    def __init__(self):
        self.time, self.reads = 100, 0
        self.words = {FREES: 0, POPULATION: 9, OBJECT: 1}
        self.context = RuntimeContext(self, None, with_lines=True)
        memory = JvmMemory(self.context, 1)
        self.memory = memory
        self.validator = CacheValidator(memory, FREES, [POPULATION], [])
        self.validator.begin_sample(90)

    def read(self, pid, address, size):
        self.reads += 1
        if address == UNMAPPED:
            return b""
        return (self.time if pid == CLOCK_PID else self.words[address]).to_bytes(size, "little")

    def gather(self, pid, spans):
        return gather_singly(self, pid, spans)

    def read_object(self):
        cached = CachedObject(Fingerprint())
        cached.fingerprint.add(OBJECT, self.words[OBJECT].to_bytes(4, "little"))
        self.validator.track(cached)
        return cached

    def has_reported_change(self):
        return self.context.take_activity()[0]

    def is_valid(self, cached, sampled_at, read_at, is_confirmed=False):
        self.time = read_at
        self.validator.begin_sample(sampled_at)
        return self.validator.is_valid(cached, is_confirmed)


def test_an_unchanged_jvm_is_checked_once_for_a_batch():
    vm = FakeJvm()
    cached, vm.reads = vm.read_object(), 0
    assert all(vm.is_valid(cached, time, read_at=200) for time in range(101, 200))
    assert (cached.valid_since, vm.reads, vm.has_reported_change()) == (0, 3, False)


@pytest.mark.parametrize("change", [{FREES: 1}, {POPULATION: 8}])
def test_an_object_read_after_a_free_is_valid_only_from_then(change):
    vm = FakeJvm()
    vm.time, vm.words = 110, vm.words | change
    assert (vm.read_object().valid_since, vm.has_reported_change()) == (110, True)


def test_a_replaced_object_is_still_valid_for_earlier_samples():
    vm = FakeJvm()
    cached = vm.read_object()
    vm.words |= {FREES: 1, OBJECT: 2}
    assert vm.is_valid(cached, sampled_at=95, read_at=200)
    assert not vm.is_valid(cached, sampled_at=150, read_at=200)


def test_a_freed_object_that_looks_unchanged_is_checked_again():
    vm = FakeJvm()
    cached = vm.read_object()
    vm.words[FREES] = 1
    assert vm.is_valid(cached, sampled_at=150, read_at=200)
    vm.words[OBJECT] = 2
    assert not vm.is_valid(cached, sampled_at=250, read_at=300)


@pytest.mark.parametrize(("is_confirmed", "seconds"), [(False, 5), (True, 30)])
def test_a_free_that_no_signal_shows_is_found_in_time(is_confirmed, seconds):
    vm = FakeJvm()
    cached = vm.read_object()
    vm.words[OBJECT] = 2
    early, late = (seconds - 1) * SECOND, (seconds + 1) * SECOND
    assert vm.is_valid(cached, early, early + 1, is_confirmed)
    assert not vm.is_valid(cached, late, late + 1, is_confirmed)


def test_a_confirmed_use_does_not_delay_the_check_for_other_uses():
    vm = FakeJvm()
    cached = vm.read_object()
    vm.words[OBJECT] = 2
    assert vm.is_valid(cached, 6 * SECOND, 7 * SECOND, is_confirmed=True)
    assert not vm.is_valid(cached, 6 * SECOND + 1, 7 * SECOND)
    assert not vm.is_valid(cached, 6 * SECOND + 2, 7 * SECOND, is_confirmed=True)


def test_the_last_reads_of_an_object_also_show_a_free():
    vm = FakeJvm()
    vm.time, vm.words[FREES] = 110, 1
    assert vm.validator.read_last([(OBJECT, 2)]) == [b"\1\0"]
    cached, vm.reads = CachedObject(Fingerprint()), 0
    vm.validator.track(cached)
    assert (cached.valid_since, vm.reads) == (110, 0)


@pytest.mark.parametrize("unreadable", [(UNMAPPED, 1), (0, 1), (OBJECT, 0), (OBJECT, -1)])
def test_an_unreadable_range_does_not_affect_the_others(unreadable):
    ranges = [(OBJECT, 1), unreadable, (POPULATION, 2)]
    assert FakeJvm().memory.read_each(ranges) == [b"\1", b"", b"\x09\0"]


def heap(first=0x100, inserted_after=0x500, segments=50, blocks=3, methods=70):
    return struct.pack("<QQQii", first, inserted_after, segments, blocks, methods)


@pytest.mark.parametrize(
    ("after", "may_have_freed"),
    [
        (heap(methods=71), False),
        (heap(segments=40, methods=71), False),
        (heap(first=0x200, segments=40, blocks=2, methods=71), False),
        (heap(first=0, segments=0, blocks=0, methods=73), False),
        (heap(segments=40), True),
        (heap(segments=60, methods=71), True),
        (heap(segments=40, blocks=4, methods=71), True),
        (heap(first=0x80, segments=40, methods=71), True),
        (heap(inserted_after=0x100, segments=40, methods=71), True),
        (b"", True),
    ],
)
def test_only_taking_free_blocks_is_not_a_free(after, may_have_freed):
    assert heaps_may_have_freed(heap() + heap(), heap() + after) == may_have_freed
