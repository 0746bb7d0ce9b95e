"""What `ebpfprof report` reads, and what it refuses."""

import gzip
import subprocess
import sys
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.errors import ProfilerError
from ebpfprof.profile import folded, pprof
from ebpfprof.profile.readers import common, folded_reader, gperftools
from ebpfprof.profile.readers.common import MalformedError
from ebpfprof.profile.schema import ProfileMessage

from support.reports import go_top
from support.windows import NOON, sample, window

CLEAN = "main;operator new;Größe 2 30\nmain;work 12\nmain 1\n"
TOP = (43, [("Größe 2", 30, 30), ("work", 12, 12), ("main", 1, 43), ("operator new", 0, 30)])
VARIANTS = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined, each with a bom": CLEAN.replace("main", "\ufeffmain").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "blank lines": ("\n\n" + CLEAN.replace("\n", "\n \t\n")).encode(),
    "no last newline": CLEAN[:-1].encode(),
    "padded": CLEAN.replace(";", " ; ").replace(" 12", ";\t12 ").encode(),
    "comments": f"# recorded in 2026\n#\n{CLEAN}".encode(),
    "repeated": CLEAN.replace(" 12", " 5\nmain;work 7.0").encode(),
    "gzipped": gzip.compress(CLEAN.encode()),
    "a gzip member for each byte": b"".join(gzip.compress(bytes([n])) for n in CLEAN.encode()),
    "gzipped, and padded": gzip.compress(CLEAN.encode()) + bytes(20_000),
}
PACKED = b"".join(pprof.encode(window(NOON, sample("main;a;malloc;grow", 3)).profile))
PLAIN = gzip.decompress(PACKED)


def inlining_bomb():
    location = {"id": 99, "line": [{"function_id": 1}] * 1000}
    stack = {"location_id": [99] * 300_000, "value": [1, 1]}
    return PLAIN + ProfileMessage(location=[location], sample=[stack]).SerializeToString()


REFUSALS = {
    "is empty": b"\xef\xbb\xbf\r\n\r\n",
    "has no count at the end of line 2": CLEAN.encode()[:38],
    "is cut short or damaged": VARIANTS["gzipped"][:-9],
    "or damaged": VARIANTS["gzipped"] + b"and then some text",
    "in another format": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "is JSON": gzip.compress(b'{"nodes": []}'),
    "is a page": b"<!DOCTYPE html>",
    "is a program": b"\x7fELF\2\1\1\0",
    "is perf's own file": b"PERFILE2h\0\0\0",
    "ebpfprof replay": b"ebpfprof raw\n\1",
    "without debug=1": b"heap profile: 1: 8 [1: 8] @ heap/1048576\n1: 8 [1: 8] @ 0x10\n",
    "over 200 times its size": gzip.compress(b"a 1\n" * (1 << 18)) * 20,
    "frames, which is past the limit": inlining_bomb(),
    "more than 63 bits": b"a 999999999999999999\n" * 10,
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_folded_variants(report, tmp_path, variant):
    (tmp_path / "stacks").write_bytes(VARIANTS[variant])
    assert report.top("stacks") == TOP


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_file(report, tmp_path, message):
    (tmp_path / "good").write_text(CLEAN)
    (tmp_path / "bad").write_bytes(REFUSALS[message])
    refusal = report("good", "bad", "-o", "out.pb.gz", status=1)
    assert refusal.startswith("bad ")
    assert message in refusal
    assert not (tmp_path / "out.pb.gz").exists()


def test_every_cut_of_a_pprof_file_is_refused(report, tmp_path):
    for whole in (PACKED, PLAIN):
        for length in range(0, len(whole), 3):
            (tmp_path / "cut").write_bytes(whole[:length])
            assert report("cut", status=1).startswith("cut ")


def python(*words, data=b""):
    done = subprocess.run(
        [sys.executable, "-P", *words], input=data, capture_output=True, check=True
    )
    return done.stdout, done.stderr


def test_pipes():
    command = ("-m", "ebpfprof", "report", "-", "-o", "-")
    packed, table = python(*command, data=VARIANTS["crlf"])
    assert table.startswith(b"43 samples from standard input.")
    stacks, _ = python(*command, "--format", "folded", data=packed)
    assert sorted(stacks.decode().splitlines()) == sorted(CLEAN.splitlines())


def test_help_is_light():
    text, imports = python("-X", "importtime", "-m", "ebpfprof", "report", "--help")
    assert b"examples:" in text
    for heavy in (b"protobuf", b"ebpfprof.binary", b"ebpfprof.pipeline", b"difflib"):
        assert heavy not in imports


def test_frames_that_the_producer_excludes_are_dropped(report, tmp_path):
    index = len(ProfileMessage.FromString(PLAIN).string_table)
    patterns = ProfileMessage(string_table=["(tc_)?malloc|ma.*", "main"]).SerializeToString()
    (tmp_path / "heap").write_bytes(PLAIN + patterns + bytes([7 << 3, index, 8 << 3, index + 1]))
    assert report.top("heap") == go_top("heap")
    assert [name for name, *_ in report.top("heap")[1]] == ["a", "main"]


@pytest.mark.parametrize("pattern", ["(a+)+b", ".*.*.*.*b", "(a|a)" * 30 + "b", "("])
def test_patterns_that_could_run_for_ever_are_not_used(pattern):
    assert common.drop_rule(pattern, "") is None


NAME = st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters=";#"), min_size=1)


@given(
    st.dictionaries(st.lists(NAME, min_size=1).map(";".join), st.integers(1, 10**15), min_size=1)
)
def test_folded_round_trip(counts):
    lines = [f"{stack} {count}\n".encode() for stack, count in counts.items()]
    profile = folded_reader.decode(b"".join(lines).decode())
    assert sorted(folded.encode(profile)) == sorted(lines)


@given(st.lists(st.sampled_from([0, 1, 2, 0x1010, (1 << 64) - 1]), max_size=20))
def test_any_words_give_a_cpu_profile_or_a_refusal(words):
    body = b"".join(word.to_bytes(8, "little") for word in [0, 3, 0, 1000, 0, *words, 0, 1, 0])
    try:
        profile = gperftools.decode_cpu(body + b"\n1000-2000 r-xp 0 00:00 1 /app\n", 0)
    except MalformedError:
        return
    assert all(each.stack and each.values[1] == each.values[0] * 10**6 for each in profile.samples)


def test_figures_beyond_64_bits():
    words = array("Q", [0, 3, 0, 10_000, 0, 1 << 62, 1, 0x1000, 0, 1, 0])
    with pytest.raises(MalformedError, match="63 bits"):
        gperftools.decode_cpu(bytes(words) + b"1000-2000 r-xp 0 0:0 1 /a\n", 0)
    with pytest.raises(ProfilerError, match="too large for pprof"):
        list(pprof.encode(folded_reader.decode("main 1")._replace(duration_ns=1 << 64)))
