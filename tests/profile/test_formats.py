import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.errors import ProfilerError
from ebpfprof.output import check_writable, write_whole
from ebpfprof.profile import folded, pprof, wire
from ebpfprof.profile.model import Function, Line, Location, Mapping, Profile, Sample, ValueType
from ebpfprof.profile.schema import ProfileMessage

from support.profiles import Recorded
from support.tools import go_pprof

CPU = ValueType("cpu", "nanoseconds")
PROGRAM = Mapping("/bin/caf\udce9", 0x1000, 0x9000, 0, "abcd")


def profile_of(stacks, measure=CPU, labels=()):
    """Stacks are given root first, each with one sample that weighs 10."""
    names = dict.fromkeys(name for stack in stacks for name in stack)
    at = {name: Location(Function(name, ""), PROGRAM, 0x1000 + n) for n, name in enumerate(names)}
    samples = [Sample([at[name] for name in reversed(stack)], (1, 10), labels) for stack in stacks]
    return Profile(
        (ValueType("samples", "count"), measure), 1, measure, 10, 1, 1, [PROGRAM], samples
    )


def test_pprof_written_in_many_pieces_reads_as_one(tmp_path):
    stacks = [("main", f"f{n % 50}", f"g{n}") for n in range(5000)]
    path = tmp_path / "many.pb.gz"
    write_whole(str(path), pprof.encode(profile_of(stacks, labels=(("tid", 0), ("comm", "é")))))
    recorded = Recorded(path)
    assert [stack.user for stack in recorded.stacks] == stacks
    assert recorded.strings[0] == ""
    for table in (recorded.message.mapping, recorded.message.location, recorded.message.function):
        assert [entry.id for entry in table] == list(range(1, len(table) + 1))

    raw = go_pprof("-raw", path)
    assert "samples/count cpu/nanoseconds[dflt]" in raw
    assert raw.count("tid:[0 tid]") == raw.count("comm:[é]") == 5000
    assert "0x1000/0x9000/0x0 /bin/caf\\xe9 abcd [FN]" in raw


@given(st.integers(0, 64), st.integers(-2, 2), st.integers(-(1 << 63), (1 << 63) - 1))
def test_numbers_are_written_as_protobuf_writes_them(bits, step, signed):
    unsigned = ((1 << bits) + step) % (1 << 64)
    function = ProfileMessage().function.add(id=unsigned, name=signed)
    assert wire.of_numbers(unsigned, signed) == function.SerializeToString()


def test_inlined_frames_and_overlapping_files(tmp_path):
    program = Mapping("/bin/program", 0x1000, 0x9000, 0x1000, "aa", is_linked=True)
    library = Mapping("/lib/one.so", 0x2000, 0x3000, 0x2000, "bb", is_linked=True)
    apart = Mapping("/lib/two.so", 0x9000, 0xA000, 0x9000, "cc", is_linked=True)
    inlined = (Line(Function("c", "", "c.h", 5), 6), Line(Function("b", "", "a.c", 3), 4))
    stack = [
        Location(Function("two", ""), apart, 0x9010),
        Location(Function("one", ""), library, 0x2010),
        Location(Function("a", "", "a.c", 1), program, 0x2010, 2, inlined),
    ]
    profile = profile_of([])._replace(
        mappings=[program, library, apart], samples=[Sample(stack, (1, 10), ())]
    )
    assert list(folded.encode(profile)) == [b"a;b;c;one;two 1\n"]

    write_whole(str(tmp_path / "a.pb.gz"), pprof.encode(profile))
    raw = go_pprof("-raw", tmp_path / "a.pb.gz")
    assert re.search(r"0x2010 M=1 c c.h:6 s=5\(\)\n +b a.c:4 s=3\(\)\n +a a.c:2 s=1", raw)
    assert "0x1000/0x9000/0x1000 /bin/program aa [FN][FL][LN][IN]\n" in raw
    assert "0x2000002000/0x2000003000/0x2000 /lib/one.so bb [FN]\n" in raw
    assert re.search(r"0x2000002010 M=. one", raw)
    assert re.search(r"0x9010 M=. two", raw)


def test_folded_names_cannot_break_the_format():
    stacks = [("main", "f<[u8; 4]>"), ("main", "a\nb\x1b[0m"), ("main", "f<[u8; 4]>")]
    text = b"".join(folded.encode(profile_of(stacks)))
    assert text == b"main;a\\nb\\x1b[0m 1\nmain;f<[u8: 4]> 2\n"


def test_folded_counts_events_rather_than_their_samples():
    faults = profile_of([("main",)], ValueType("page_faults", "count"))
    assert list(folded.encode(faults)) == [b"main 10\n"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def chunks():
        yield b"new"
        raise OSError(28, "No space left on device")

    path = tmp_path / "old.folded"
    path.write_text("old")
    check_writable(str(path))
    with pytest.raises(ProfilerError, match="no space left"):
        write_whole(str(path), chunks())
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("old.folded", "old")]


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_whole(str(tmp_path / "link"), [b"data"])
    assert (tmp_path / "real").read_text() == "data"

    reader, writer = os.pipe()
    write_whole(f"/dev/fd/{writer}", [b"piped"])
    assert os.read(reader, 10) == b"piped"


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "private").touch(0o600)
    write_whole(str(tmp_path / "private"), [b"data"])
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_a_pipe_that_nobody_reads_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ProfilerError, match="nothing reads it"):
        write_whole(str(tmp_path / "pipe"), [b"data"])
