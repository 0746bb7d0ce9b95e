"""Reading and merging pprof files, ours and Go's."""

import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.errors import ProfilerError
from ebpfprof.profile import pprof
from ebpfprof.profile.merge import merge
from ebpfprof.profile.readers import pprof_reader
from ebpfprof.profile.readers.load import load
from ebpfprof.profile.schema import ProfileMessage
from ebpfprof.report.diff import difference
from ebpfprof.report.weights import FunctionWeights

from support.tools import go_pprof
from support.windows import NOON, SECOND, TYPES, sample, seconds_by_stack, window

ONE = window(NOON, sample("main;a;b;a", 3, tid=0), sample("main;b", 2, "db")).profile
TWO = window(NOON + 10, sample("main;b", 4, "db"), sample("main;b", 1)).profile
PACKED = b"".join(pprof.encode(ONE))
PLAIN = gzip.decompress(PACKED)


@pytest.fixture
def read(tmp_path):
    def from_bytes(data):
        (tmp_path / "in.pb.gz").write_bytes(data)
        return load(str(tmp_path / "in.pb.gz"))

    return from_bytes


@pytest.mark.parametrize("data", [PACKED, PLAIN], ids=["gzipped", "plain"])
def test_round_trip(read, data):
    profile = read(data)
    assert profile[:6] == ONE[:6]
    assert profile.samples[0].labels == (("service", "web"), ("tid", 0))
    assert b"".join(pprof.encode(profile)) == PACKED


def test_merging_equals_go_pprof(tmp_path):
    files = [tmp_path / name for name in ("one", "two", "merged")]
    files[0].write_bytes(PACKED)
    files[1].write_bytes(b"".join(pprof.encode(TWO)))
    go_pprof("-proto", "-output", files[2], *files[:2])
    ours, theirs = merge([ONE, TWO]), load(str(files[2]))
    assert ours[:6] == theirs[:6]
    assert sorted(s.values for s in ours.samples) == sorted(s.values for s in theirs.samples)
    assert seconds_by_stack(theirs) == seconds_by_stack(ours) == {"main;a;b;a": 3, "main;b": 7}
    assert ONE.samples[1].values == (1, 2 * SECOND)

    weights = FunctionWeights(theirs)
    rows = re.findall(r"(\d+)s? +\S+% +\S+% +(\d+)s +\S+% +(\w+)", go_pprof("-top", files[2]))
    assert {name: (int(own) * SECOND, int(total) * SECOND) for own, total, name in rows} == {
        name: (weights.own[name], total) for name, total in weights.totals().items()
    }


def test_unlike_profiles_are_not_merged():
    with pytest.raises(ProfilerError, match="with one of cpu/nanoseconds"):
        merge([ONE, TWO._replace(sample_types=TYPES[1:])])


def test_a_scaled_base_keeps_its_count():
    base = window(NOON, *[sample(f"f{n}", 1) for n in range(100)]).profile
    negated = difference(base, ONE, 0.1).samples[len(ONE.samples) :]
    assert sum(each.values[0] for each in negated) == -10


def test_sparse_ids_and_bare_addresses(read):
    message = ProfileMessage(
        string_table=["", "objects", "space", "/lib/libc.so"],
        sample_type=[{"type": 1}, {"type": 2}],
        mapping=[{"id": 77, "memory_start": 0x7000, "file_offset": 0x100, "filename": 3}],
        location=[{"id": 1 << 60, "mapping_id": 77, "address": 0x7010}, {"id": 5, "address": 16}],
        sample=[{"location_id": [1 << 60, 5], "value": [1, SECOND]}],
    )
    assert seconds_by_stack(read(message.SerializeToString())) == {"<unknown>;[libc.so]": 1}


def extended(**fields):
    return PLAIN + ProfileMessage(**fields).SerializeToString()


REFUSALS = {
    "is empty": b"",
    "is cut short or damaged": PACKED[:-20],
    "in another format": b"some prose\n",
    "is cut short, or": PLAIN[:-3],
    "past the limit": gzip.compress(bytes(17 << 20)),
    "entries that it lacks": extended(sample=[{"location_id": [99], "value": [1, 1]}]),
    "refers to entries": extended(function=[{"id": 99, "name": -1}]),
    "do not fit its types": extended(sample=[{"value": [1]}]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_file(read, message):
    with pytest.raises(ProfilerError, match=f"in.pb.gz .*{message}"):
        read(REFUSALS[message])


@given(st.integers(0, len(PLAIN) - 1), st.binary(max_size=3))
def test_a_changed_byte_gives_a_sound_profile_or_a_refusal(offset, replacement):
    try:
        profile = pprof_reader.decode(PLAIN[:offset] + replacement + PLAIN[offset + 1 :])
    except pprof_reader.MalformedError:
        return
    assert all(len(each.values) > profile.default_type for each in profile.samples)
