"""The attacher has to see the fork of a child that is not a target, to remove its breakpoints."""

from mmap import mmap
from struct import pack

from ebpfprof.capture.bpf.pid_filter import SAMPLE, PidFilter
from ebpfprof.capture.rings.sideband import SidebandDecoder
from ebpfprof.events import Forked

PARENT, CHILD = 100, 101
EXIT, FORK = 4, 7


def task_record(kind, time):
    return pack("<IHHiiiiQ", kind, 0, 32, CHILD, PARENT, CHILD, PARENT, time)


def test_a_fork_that_is_read_after_a_record_of_the_child():
    targets = PidFilter(mmap(-1, 4096))
    targets.set(PARENT, SAMPLE)
    decoder = SidebandDecoder(targets, None, has_all_forks=True)
    records = task_record(EXIT, 2) + task_record(FORK, 1)
    assert decoder.decode(records) == [Forked(1, CHILD, CHILD, PARENT)]
