"""Stacks that are numbers until someone asks for their locations."""

import gzip

from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.profile import pprof
from ebpfprof.profile.model import Function, Location, PackedStack, Sample, label_runs, pack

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
