"""The readers of the kernel's rings, on rings that the tests write."""

import mmap
import os
from struct import pack

import pytest

from ebpfprof.capture.bpf.pid_filter import FAMILY, PidFilter
from ebpfprof.capture.bpf.programs import sample_ring_bytes
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.rings.perf_events import sideband_ring_bytes
from ebpfprof.capture.rings.ring import BpfRing, PerfRing
from ebpfprof.capture.rings.sideband import SidebandDecoder, SidebandGaps


class RingWriter:
    """Writes a BPF ring as the kernel does: a page for each position, and then the data."""

    SIZE = 4096

    def __init__(self):
        self.fd = os.memfd_create("ring")
        os.ftruncate(self.fd, 2 * mmap.PAGESIZE + self.SIZE)
        self.memory = mmap.mmap(self.fd, 0)
        self.position = 0

    def write(self, record, busy=False):
        for n, byte in enumerate(pack("<II", len(record) | busy << 31, 0) + record):
            self.memory[2 * mmap.PAGESIZE + (self.position + n) % self.SIZE] = byte
        self.position += 8 + len(record) + -len(record) % 8
        self.memory[mmap.PAGESIZE : mmap.PAGESIZE + 8] = pack("<Q", self.position)


def test_bpf_records_wrap_around_and_wait_while_busy():
    writer = RingWriter()
    ring = BpfRing(writer.fd, writer.SIZE)
    for size in range(1, 3000, 97):
        record = bytes(n % 251 for n in range(size))
        writer.write(record)
        assert not ring.advance(), "not in this batch"
        assert list(ring.records()) == [record]
        assert writer.memory[:8] == pack("<Q", writer.position)
    writer.write(b"half", busy=True)
    assert (list(ring.records()), ring.has_ended_batch()) == ([], False)
    ring.close()


def perf_ring(head, tail, data):
    memory = mmap.mmap(-1, mmap.PAGESIZE + len(data))
    memory[1024:1040] = pack("<QQ", head, tail)
    memory[mmap.PAGESIZE :] = data
    return PerfRing(memory)


def test_perfs_head_wraps_on_a_32_bit_kernel():
    ring = perf_ring(8, 2**32 - 8, b" and on." + bytes(65536 - 16) + b"up to 4G")
    assert [ring.take_records(), ring.take_records()] == [b"up to 4G and on.", b""]
    assert ring.full_since is None
    ring.close()


def test_a_nearly_full_perf_ring_gives_the_time_from_which_records_may_be_lost():
    records = b"".join(pack("<IHH4080xQ", 10, 0, 4096, time) for time in range(1, 17))
    ring = perf_ring(15 * 4096, 0, records)
    assert ring.take_records() == records[:-4096]
    assert ring.full_since == 14  # after that, a record of 8 KiB would not have fitted
    ring.close()


@pytest.mark.parametrize(
    ("cpus", "samples_mib", "sideband_kib"),
    [(1, 8, 512), (64, 16, 512), (96, 32, 256), (192, 64, 128), (256, 64, 128), (384, 128, 128)],
)
def test_ring_sizes_follow_the_number_of_cpus(cpus, samples_mib, sideband_kib):
    assert sample_ring_bytes(CaptureOptions(), cpus) == samples_mib << 20
    assert sideband_ring_bytes(cpus) == sideband_kib << 10


@pytest.mark.parametrize(
    ("requested", "is_slow", "mib"), [(0, True, 32), (3 << 20, True, 4), (64 << 10, False, 2)]
)
def test_ring_size_on_a_slow_machine_or_on_request(requested, is_slow, mib):
    assert sample_ring_bytes(CaptureOptions(ring_size=requested), 2, is_slow=is_slow) == mib << 20


def test_overlapping_gaps_merge_and_are_passed_in_order():
    gaps = SidebandGaps()
    for start, end in [(10, 20), (15, 30), (40, 50)]:
        gaps.add(start, end)
    found = [(gaps.advance_to(time), gaps.passed_end) for time in (9, 10, 25, 30, 45, 50)]
    assert found == [(False, 0), (True, 0), (True, 0), (False, 30), (True, 30), (False, 50)]


def test_only_the_exit_inside_an_exec_is_dropped():
    def executed(time):
        return pack("<IHHII8sQ", 3, 1 << 13, 32, 7, 7, b"su", time)

    def exited(time):
        return pack("<IHHIIIIQQ", 4, 0, 40, 7, 1, 7, 1, time, time)

    def mapped(time):
        return pack("<IHHIIQQ40x8sQ", 10, 0, 88, 7, 7, 4096, 4096, b"//anon", time)

    targets = PidFilter(mmap.mmap(-1, 8))
    targets.set(7, FAMILY)
    decoder = SidebandDecoder(targets, None)
    # Each CPU's records come together, and a read may end anywhere.
    reads = [mapped(3) + executed(1) + exited(2) + executed(4), exited(5), mapped(6) + exited(7)]
    assert [event.time for each in reads for event in decoder.decode(each)] == [1, 3, 4, 6, 7]
