"""Raw captures, damaged a record at a time and compressed anew, as `replay` reads them."""

import io
import json
import random
import struct
import zlib
from contextlib import suppress

from ebpfprof.capture.metadata import CaptureCounts, CaptureMetadata, StopReason
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import (
    CgroupChanged,
    Diagnostics,
    Exited,
    FilePiece,
    Forked,
    MappingsLost,
    OpenFile,
    ProbeEvent,
    lost_samples,
)
from ebpfprof.fs import open_regular
from ebpfprof.modes.registry import RECORD_MODES
from ebpfprof.modes.waits import records as waits
from ebpfprof.rawfile import layout
from ebpfprof.rawfile.layout import MAGIC, RECORD, VERSION_FIELD, RecordKind
from ebpfprof.rawfile.records import SAMPLE
from ebpfprof.rawfile.writer import RawWriter
from ebpfprof.uprobes import specs
from fuzz.entries import command, started
from fuzz.mutations import (
    mutate_bytes,
    mutate_json,
    mutate_records,
    mutate_text,
    mutation_count,
    number,
    overwrite_fields,
    word,
)
from fuzz.programs import shapes
from fuzz.samples import TIME, addresses_in, sample

from support.synthetic import mapped

_HEAD_BYTES = len(MAGIC) + VERSION_FIELD.size
_FIELDS = {
    RecordKind.SAMPLE: SAMPLE,
    RecordKind.MAPPED: layout.MAPPED,
    RecordKind.PROBE_EVENT: layout.PROBE_EVENT,
    RecordKind.JIT_FILE: layout.JIT_FILE,
    RecordKind.LOST: layout.LOST,
    RecordKind.MAPPINGS_LOST: layout.MAPPINGS_LOST,
}
_KERNEL = 0xFFFFFFFF81000000
_JIT_CODE = 0x6000_0000
_OUTPUTS = ("out.pb.gz", "out.pb.gz", "out.folded", "out.html", "out.svg", "out.speedscope.json")


class _Files:
    def __init__(self, sysroot):
        self._sysroot = sysroot

    def open_mapped(self, mapped, pid):
        fd = open_regular(f"{self._sysroot}{mapped.path}")
        return None if fd is None else OpenFile(fd)

    def kernel_symbols(self, addresses=()):
        names = (b"_stext", b"__schedule", b"read\t[ext4]")
        return [[b"%x T %s\n" % (_KERNEL + 64 * n, name) for n, name in enumerate(names)]]

    def kernel_build_id(self):
        return "feed"


def raw(scratch):
    return _replayed(
        scratch, [_capture(scratch, mode) for mode in RECORD_MODES], "--sysroot", scratch
    )


def recorded(path, scratch):
    """A real one brings a runtime's memory with it."""
    return _replayed(scratch, [path.read_bytes()], "--no-inline")


def _replayed(scratch, captures, *options):
    head, sound = captures[0][:_HEAD_BYTES], [_records(capture) for capture in captures]

    def attempt(dice):
        records, path = list(dice.choice(sound)), scratch / "damaged.raw"
        kinds = [kind for kind, _ in records]
        # Sums go wrong only if all records of a kind are damaged in the same way.
        for kind in dice.choices(
            [*sorted(set(kinds)), *kinds[:: len(kinds) // 8]], k=min(mutation_count(dice), 3)
        ):
            places = [index for index, each in enumerate(kinds) if each == kind]
            count, seed = dice.choice((1, 1 + len(places) // 16, len(places))), dice.random()
            for index in dice.sample(places, count):
                alike = random.Random(seed) if count == len(places) else dice
                records[index] = kind, _damaged(alike, *records[index])
        framed = [
            RECORD.pack(kind, len(data)) + data for kind, data in mutate_records(dice, records)
        ]
        content = head + zlib.compress(b"".join(framed), 1)
        path.write_bytes(mutate_bytes(dice, content) if dice.random() < 0.05 else content)
        outputs = ("-o", scratch / dice.choice(_OUTPUTS), "--stats", scratch / "stats.json")
        return command("replay", path, *outputs, *options, "--unwind", "go,dwarf,fp")

    return attempt


def _damaged(dice, kind, payload):
    if (
        kind in (RecordKind.METADATA, RecordKind.FILE)
        and payload.endswith(b"}")
        and dice.random() < 0.8
    ):
        try:
            return json.dumps(mutate_json(dice, json.loads(payload))).encode()
        except (ValueError, RecursionError):  # it has been damaged before
            return payload
    if kind in (
        RecordKind.METADATA,
        RecordKind.FILE,
        RecordKind.KERNEL_SYMBOLS,
        RecordKind.KERNEL_BUILD_ID,
    ):
        return mutate_text(dice, payload)
    if kind in _FIELDS and len(payload) >= _FIELDS[kind].size and dice.random() < 0.5:
        return _with_other_field(dice, _FIELDS[kind], payload)
    return dice.choice((overwrite_fields, overwrite_fields, mutate_bytes))(dice, payload)


def _with_other_field(dice, fields, payload):
    values = list(fields.unpack_from(payload))
    while True:
        index = dice.randrange(len(values))
        with suppress(struct.error):  # the number does not fit
            head = fields.pack(*values[:index], number(dice), *values[index + 1 :])
            return head + payload[fields.size :]


def _records(capture):
    content, records, at = zlib.decompress(capture[_HEAD_BYTES:]), [], 0
    while at < len(content):
        kind, size = RECORD.unpack_from(content, at)
        at += RECORD.size + size
        records.append((kind, content[at - size : at]))
    return records


def _capture(scratch, mode):
    program, dice, file = shapes(scratch, "x86_64"), random.Random(0), io.BytesIO()
    addresses = [*addresses_in(dice, program, 4), _JIT_CODE + 5]
    diagnostics = Diagnostics(["A line."], {"stacks_from_outside": 1})
    counts = CaptureCounts(taken=9, lost=1)
    metadata = CaptureMetadata(
        CaptureOptions(mode=mode), 10**18, 10**9, counts, StopReason.DURATION, TIME, diagnostics
    )
    writer, listing = RawWriter(_Files(scratch)), b"%x 20 compiled\n" % _JIT_CODE

    def save(events):
        for event in events:
            writer.save(event)

    writer.open(file)
    writer.checkpoint(metadata)
    save([*started(f"/{program.path.name}"), mapped(_JIT_CODE, _JIT_CODE + 4096)])
    save([Forked(0, 2, 2, 1), CgroupChanged(0, 1, "/system.slice/shop.service")])
    writer.save_jit_file(1, "/tmp/perf-{pid}.map", 0, FilePiece(TIME, len(listing), listing))
    writer.save_memory(1, _JIT_CODE, 32, b"\x90" * 32)
    for turn in range(3):
        taken = sample(dice, program.arch, addresses)
        taken.kernel_stack = word(_KERNEL + 70) + word(_KERNEL + 130)
        taken.weight *= mode == "cpu" or (mode == "wall" and turn == 0)
        save([taken, *_notes(mode, taken.time, turn)])
    save([lost_samples(TIME, taken.thread, 1, taken.weight), MappingsLost(TIME, 1, 2 * TIME)])
    save([sample(dice, program.arch, addresses)] if mode == "cpu" else [])
    save([Exited(2 * TIME, 1, 1)])
    writer.finish(metadata)
    return file.getvalue()


def _notes(mode, time, turn):
    if mode == "heap":
        detail = specs.ALLOC_WITH_STACK | specs.ALLOC_IS_MAPPING * (turn == 1)
        return [
            ProbeEvent(time, 1, 1, specs.EVENT_ALLOC, detail, 8192, 8192),
            ProbeEvent(time, 1, 1, specs.EVENT_ALLOC_RETURN, 1, turn + 1 << 20),
            ProbeEvent(time, 1, 1, specs.EVENT_UNMAP, 0, 2 << 20, 4096),
            ProbeEvent(time, 1, 1, specs.EVENT_FREE, 0, 1 << 20),
        ]
    wait = ProbeEvent(
        time, 1, 1, waits.EVENT_WAIT, 0, 0, time, waits.WAIT.pack(900, 100, 5000 * turn)
    )
    totals = ProbeEvent(
        time, 1, 1, waits.EVENT_TOTALS, 0, 0, 1, waits.TOTALS.pack(*[10**5] * 4, *[9000] * 4)
    )
    return [] if mode == "cpu" else [wait, totals][: 1 + (turn == 2)]
