"""An object read from a JVM is used only for samples taken while it existed."""

import pytest

from ebpfprof.events import CLOCK_PID, gather_singly
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.hotspot.memory import (
    CachedObject,
    CacheValidator,
    Fingerprint,
    JvmMemory,
)

FREES, POPULATION, OBJECT = 0x10, 0x20, 0x30


class FakeJvm:
    def __init__(self):
        self.time, self.reads = 100, 0
        self.words = {FREES: 0, POPULATION: 9, OBJECT: 1}
        self.context = RuntimeContext(self, None, with_lines=True)
        memory = JvmMemory(self.context, 1)
        self.validator = CacheValidator(memory, FREES, [POPULATION], [])
        self.validator.begin_sample(90)

    def read(self, pid, address, size):
        self.reads += 1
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

    def is_valid(self, cached, sampled_at, read_at):
        self.time = read_at
        self.validator.begin_sample(sampled_at)
        return self.validator.is_valid(cached)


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
