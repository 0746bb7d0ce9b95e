"""What is read of a JVM is trusted only for samples that must have met it."""

import pytest

from ebpfprof.events import CLOCK_PID, gather_singly
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.hotspot.memory import Evidence, Learned, Memory, Signals, Watch

FREES, POPULATION, THING = 0x10, 0x20, 0x30


class Vm:
    def __init__(self):
        self.time, self.reads = 100, 0
        self.words = {FREES: 0, POPULATION: 9, THING: 1}
        self.host = RuntimeContext(self, None, with_lines=True)
        memory = Memory(self.host, 1)
        self.watch = Watch(memory, Signals(FREES, [POPULATION], []))
        self.watch.turn_to(90)

    def read(self, pid, address, size):
        self.reads += 1
        return (self.time if pid == CLOCK_PID else self.words[address]).to_bytes(size, "little")

    def gather(self, pid, spans):
        return gather_singly(self, pid, spans)

    def learn(self):
        learned = Learned(Evidence())
        learned.evidence.add(THING, self.words[THING].to_bytes(4, "little"))
        self.watch.adopt(learned)
        return learned

    def holds(self, learned, sampled_at, read_at):
        self.time = read_at
        self.watch.turn_to(sampled_at)
        return self.watch.holds(learned)


def test_a_quiet_vm_is_looked_at_once_for_a_batch():
    vm = Vm()
    learned, vm.reads = vm.learn(), 0
    assert all(vm.holds(learned, time, read_at=200) for time in range(101, 200))
    assert (learned.since, vm.reads, vm.host.is_unsettled) == (0, 3, False)


@pytest.mark.parametrize("change", [{FREES: 1}, {POPULATION: 8}])
def test_what_is_first_read_after_a_free_holds_only_from_then_on(change):
    vm = Vm()
    vm.time, vm.words = 110, vm.words | change
    assert (vm.learn().since, vm.host.is_unsettled) == (110, True)


def test_a_replaced_thing_still_holds_for_earlier_samples():
    vm = Vm()
    learned = vm.learn()
    vm.words |= {FREES: 1, THING: 2}
    assert vm.holds(learned, sampled_at=95, read_at=200)
    assert not vm.holds(learned, sampled_at=150, read_at=200)


def test_a_freed_thing_that_looks_unchanged_is_read_again():
    vm = Vm()
    learned = vm.learn()
    vm.words[FREES] = 1
    assert vm.holds(learned, sampled_at=150, read_at=200)
    vm.words[THING] = 2
    assert not vm.holds(learned, sampled_at=250, read_at=300)
