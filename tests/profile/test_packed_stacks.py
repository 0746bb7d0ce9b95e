"""Stacks that are numbers until someone asks for their locations."""

import gzip

from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Thread
from ebpfprof.modes.cpu import Cpu
from ebpfprof.pipeline.builder import ProfileBuilder
from ebpfprof.pipeline.counts import StackTrace
from ebpfprof.pipeline.kernel_locations import KernelSource
from ebpfprof.pipeline.site_names import SiteNames
from ebpfprof.process.images import Images
from ebpfprof.profile import pprof
from ebpfprof.profile.model import Function, Location, PackedStack, Sample, label_runs, pack
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.unwinder import Unwinder

from support.synthetic import FilesByPath
from support.windows import NOON, sample, window

EMPTY = window(NOON, sample("main", 1)).profile._replace(samples=[])
NUMBERINGS = [[Location(Function(f"{side}{n}", ""), None, n) for n in range(300)] for side in "ab"]
STACKS = st.tuples(st.sampled_from(NUMBERINGS), st.lists(st.integers(0, 299), max_size=20))


def encoded(stacks):
    samples = [Sample(stack, (1,) * len(EMPTY.sample_types), ()) for stack in stacks]
    return gzip.decompress(b"".join(pprof.encode(EMPTY._replace(samples=samples))))


@given(st.lists(STACKS, max_size=20))
def test_packed_and_plain_stacks_read_and_write_alike(stacks):
    packed = [PackedStack(pack(numbers), locations) for locations, numbers in stacks]
    plain = [[locations[number] for number in numbers] for locations, numbers in stacks]
    assert encoded(packed) == encoded(plain)
    for stack, locations in zip(packed, plain, strict=True):
        assert Sample(stack, (), ()).leaf() is next(iter(locations), None)
        assert Sample(stack, (), ()).stack == locations


def test_runs_end_where_the_labels_change():
    one, two = (("tid", 1),), (("tid", 2),)
    samples = [Sample([], (), labels) for labels in (one, one, two, one)]
    assert list(label_runs(samples)) == [samples[:2], samples[2:3], samples[3:]]
    assert not list(label_runs([]))


def test_threads_share_the_stacks_that_they_have_in_common():
    mode = Cpu(CaptureOptions())
    for tid in range(3):
        for numbers in ([0, 1], [2, 1]):
            owner = (Thread(1, tid, "pool", "worker"), "/pool", "")
            mode.stack_counts.count_of(
                StackTrace(owner, b"", pack(numbers), Outcome.COMPLETE, 0)
            ).samples += 1
    no_kernel = KernelSource(lambda _: [], str)
    names = SiteNames(Images(FilesByPath()), Unwinder(), with_lines=False)
    names.by_site_number = NUMBERINGS[0]
    samples = ProfileBuilder(
        mode.stack_counts.take_packed_counts(), mode, names, [], no_kernel
    ).samples
    assert len(samples) == 6
    assert len({id(each.stack) for each in samples}) == 2
