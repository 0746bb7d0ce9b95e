"""Version 1 of the raw capture, spelled out byte by byte, since every release has to read it."""

import gzip
import io
import json
import random
import zlib
from struct import pack

import pytest

from ebpfprof.capture.metadata import StopReason
from ebpfprof.cli.summary import summary
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Sample
from ebpfprof.pipeline.options import UnwindOptions
from ebpfprof.profile import folded
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.session.replay import replay

from support.synthetic import BASE, SP, words
from support.tools import assemble, symbols_of

HEAD = b"ebpfprof raw\n\x01\x00"
KERNEL = 0xFFFFFFFF81000000
SAMPLES = 20
LIBRARY = """
root: .cfi_startproc; .cfi_undefined rip; call leaf; nop; .cfi_endproc; .size root, . - root
leaf: .cfi_startproc; ret; .cfi_endproc; .size leaf, . - leaf
"""


def record(kind, payload):
    return pack("<BI", kind, len(payload)) + payload


def metadata(stopped_by):
    options = {"trigger": "cpu-clock", "frequency": 100, "stack_limit": 4096}
    counts = {"taken": SAMPLES + 2, "lost": 2, "lost_records": 0, "throttled": 0, "stack_bytes": 8}
    counts["lost_events"] = 0
    options |= {"mode": "cpu", "sample_bytes": 1, "jit_maps": "auto", "ask_dotnet": False}
    document = {
        "options": options | {"follow_children": True, "loader": "bcc"},
        "started_at_ns": 5,
        "duration_ns": 7,
        "counts": counts,
        "stopped_by": stopped_by,
        "clock_start": 0,
        "account": {"lines": [], "figures": {}},
        "pauses": 0,
        "paused_ns": 0,
        "has_runtimes": True,
    }
    return record(1, json.dumps(document).encode())


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    library = assemble(LIBRARY, tmp_path_factory.mktemp("raw") / "a.so", "-Wl,--build-id=0xabcd")
    at = {name: BASE + address for name, (address, _) in symbols_of(library).items()}
    registers = words(*[0] * 7, SP, *[0] * 8, at["leaf"])
    sample = pack("<qqIIqqHBBHH", 3, 10**7, 42, 43, 0, 0, 62, 4, 6, len(registers), 8)
    sample += b"nameworker" + registers + words(KERNEL + 5) + pack("<qIQ", SP, 8, at["root"] + 5)
    return b"".join(
        [
            metadata("cut"),
            record(5, pack("<qIII", 1, 41, 0, 0)),
            record(7, b'{"build_id": "abcd", "size": 0, "checksum": 0}'),
            record(3, pack("<qIQQQI", 1, 41, BASE, BASE + 0x9000, 0, 1) + bytes(library)),
            record(4, pack("<qIII", 2, 42, 42, 41)),
            record(6, pack("<qIII", 2, 41, 41, 0)),
            record(11, pack("<qI", 3, 42) + b"/system.slice/a.service"),
            *[record(2, sample)] * SAMPLES,
            record(9, b"%x T schedule\n" % KERNEL),
            record(10, b"feed"),
            metadata("duration"),
        ]
    )


def replayed(folder, content):
    (folder / "a.raw").write_bytes(content)
    return replay(str(folder / "a.raw"), [], UnwindOptions())


def test_version_1(tmp_path, records):
    metadata, (profile, *_), missing = replayed(tmp_path, HEAD + zlib.compress(records))
    assert list(folded.encode(profile)) == [b"root;leaf;schedule %d\n" % SAMPLES]
    [sample] = profile.samples
    assert sample.values == (SAMPLES, SAMPLES * 10**7)
    labels = {"pid": 42, "tid": 43, "comm": "name", "thread": "worker", "unwind": "complete"}
    labels |= {"cgroup": "/system.slice/a.service", "systemd_unit": "a.service"}
    assert dict(sample.labels) == labels | {"executable": profile.mappings[0].path}
    assert [mapping.build_id for mapping in profile.mappings] == ["abcd", "feed"]
    assert (profile.time_ns, profile.duration_ns, profile.period) == (5, 7, 10**7)
    assert (metadata.stopped_by, metadata.counts.lost, missing) == (StopReason.DURATION, 2, {})


def test_a_cut_file_gives_what_it_holds(tmp_path, records):
    content = HEAD + zlib.compress(records, level=0)
    counts = []
    for size in range(500, len(content), 97):
        metadata, (profile, *_), _ = replayed(tmp_path, content[:size])
        assert metadata.stopped_by is StopReason.CUT
        counts.append(sum(sample.values[0] for sample in profile.samples))
    assert counts == sorted(counts)
    assert set(counts) == set(range(SAMPLES + 1))


def test_damage_at_the_end_keeps_the_earlier_records(tmp_path, records):
    content = HEAD + zlib.compress(records)
    metadata, (profile, *_), _ = replayed(tmp_path, content[:-1] + bytes([content[-1] ^ 1]))
    assert (metadata.stopped_by, profile.samples[0].values[0]) == (StopReason.CUT, SAMPLES)


@pytest.mark.parametrize("filler_bytes", [0, 300_000])
@pytest.mark.parametrize("ending", [b"", b"\x07" * 100_000], ids=["cut", "invalid block"])
def test_all_that_was_flushed_is_read(records, filler_bytes, ending):
    filler = record(10, random.Random(1).randbytes(filler_bytes).hex().encode())
    packer = zlib.compressobj()
    flushed = packer.compress(records + filler + records) + packer.flush(zlib.Z_SYNC_FLUSH)
    reader = RawReader(io.BytesIO(HEAD + flushed + ending), "a.raw", SavedFiles([]))
    assert sum(isinstance(event, Sample) for event in reader.events()) == 2 * SAMPLES
    assert reader.metadata().stopped_by is StopReason.CUT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (gzip.compress(b"a profile"), "is not a raw capture"),
        (HEAD.replace(b"\n", b"\r\n"), "is not a raw capture"),
        (HEAD, "damaged at its very start"),
        (HEAD[:-2] + b"\x02\x00", "version 2: it needs a newer ebpfprof"),
        (HEAD + zlib.compress(pack("<BI", 2, 1 << 31) + bytes(1 << 24)), "damaged"),
        (HEAD + zlib.compress(bytes(1 << 24)), "damaged"),
        (
            HEAD + zlib.compress(metadata("cut").replace(b'"cpu"', b'"gpu"')),
            "mode gpu",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal(tmp_path, content, message):
    with pytest.raises(ProfilerError, match=message):
        replayed(tmp_path, content)


@pytest.mark.parametrize(
    "damaged",
    [
        record(12, pack("<qiiiiqq", 0, -1, 1, 2, 0, 0, 0)),
        record(1, b"[" * 100_000),
        record(8, bytes(1 << 20)) * 3,
        b"".join(record(13, pack("<IQIx", 1, n << 10, 1)) for n in range(25_000)),
        b"".join(record(14, pack("<IqqQqH", n, 0, 0, 0, 0, 0) + bytes(1 << 20)) for n in range(3)),
    ],
    ids=["negative pid", "nested metadata", "vDSOs", "scattered memory", "JIT files"],
)
def test_records_that_end_a_capture(records, damaged):
    file = io.BytesIO(HEAD + zlib.compress(records + damaged + records))
    reader = RawReader(file, "a.raw", SavedFiles([]), max_held_bytes=1 << 20)
    assert sum(isinstance(event, Sample) for event in reader.events()) == SAMPLES
    assert reader.metadata().stopped_by is StopReason.CUT


def test_a_summary_of_samples_that_weigh_nothing(tmp_path, records):
    weightless = records.replace(pack("<q", 10**7), bytes(8))
    metadata, result, _ = replayed(tmp_path, HEAD + zlib.compress(weightless))
    lines = list(summary(metadata, UnwindOutcomes(result.profile, result.method_stats)))
    assert lines[0].startswith(f"{SAMPLES} samples")
