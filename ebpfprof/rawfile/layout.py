"""The layout of a raw capture, which docs/formats.md describes. Every later release reads it."""

import json
import zlib
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.capture.metadata import CaptureCounts, CaptureMetadata, StopReason
from ebpfprof.capture.options import PERF_EVENTS, CaptureOptions
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.modes.registry import RECORD_MODES
from ebpfprof.text import printable

MAGIC = b"ebpfprof raw\n"
VERSION = 1
MAX_RECORD_BYTES = 64 << 20

VERSION_FIELD = Struct("<H")
RECORD = Struct("<BI")  # kind, size
MAPPED = Struct("<qIQQQI")  # time, pid, start, end, file offset, file number; then the path
TASK = Struct("<qIII")  # time, pid, tid, parent
CGROUP = Struct("<qI")  # time, pid; then the path
MAPPINGS_LOST = Struct("<qIq")  # time, pid, until
LOST = Struct("<q")  # the number of samples; then a sample with their weight
PROBE_EVENT = Struct("<qiiiiqq")  # time, pid, tid, kind, detail, value, token; then the data
MEMORY = Struct("<IQI")  # pid, address, size; then the bytes, unless they could not be read
# pid, time, last change, offset, the file's size or -1, the path's size; then path and bytes
JIT_FILE = Struct("<IqqQqH")

_CHECKED_BYTES = 64 << 10


class RecordKind(IntEnum):
    METADATA = 1
    SAMPLE = 2
    MAPPED = 3
    FORKED = 4
    EXECUTED = 5
    EXITED = 6
    FILE = 7
    VDSO = 8
    KERNEL_SYMBOLS = 9
    KERNEL_BUILD_ID = 10
    CGROUP = 11
    PROBE_EVENT = 12
    MEMORY = 13
    JIT_FILE = 14
    LOST = 15
    MAPPINGS_LOST = 16


class Fingerprint(NamedTuple):
    """Identifies one version of a file. It is empty for a file that could not be read."""

    build_id: str = ""
    size: int = 0  # these two serve where there is no build id
    checksum: int = 0


def fingerprint(fd: int) -> Fingerprint:
    try:
        elf = Elf(fd)
    except BadFileError:
        return Fingerprint(size=-1)
    if elf.build_id:
        return Fingerprint(elf.build_id)
    return Fingerprint("", elf.size, zlib.crc32(elf.read(0, _CHECKED_BYTES)))


def encode_metadata(metadata: CaptureMetadata) -> bytes:
    options, diagnostics = metadata.options._asdict(), metadata.diagnostics
    options["trigger"] = options.pop("perf_event").name
    fields = metadata._asdict() | {"options": options, "counts": metadata.counts._asdict()}
    del fields["diagnostics"]
    fields["account"] = {"lines": diagnostics.lines, "figures": dict(diagnostics.figures)}
    return json.dumps(fields).encode()


def decode_metadata(payload: bytes) -> CaptureMetadata:
    fields = json.loads(payload)
    options, diagnostics = fields["options"], fields["account"]
    if options["mode"] not in RECORD_MODES:
        mode = printable(str(options["mode"]))[:20]
        raise ProfilerError(f"the capture is of the mode {mode}: it needs a newer ebpfprof")
    return CaptureMetadata(
        CaptureOptions(
            perf_event=PERF_EVENTS[options["trigger"]],
            frequency=max(int(options["frequency"]), 1),
            stack_limit=int(options["stack_limit"]),
            follow_children=bool(options["follow_children"]),
            loader=str(options["loader"]),
            mode=options["mode"],
            sample_bytes=max(int(options["sample_bytes"]), 1),
        ),
        _nanoseconds(fields["started_at_ns"]),
        _nanoseconds(fields["duration_ns"]),
        CaptureCounts(*(int(fields["counts"][name]) for name in CaptureCounts._fields)),
        StopReason(fields["stopped_by"]),
        _nanoseconds(fields["clock_start"]),
        Diagnostics([str(line) for line in diagnostics["lines"]], dict(diagnostics["figures"])),
        int(fields["pauses"]),
        _nanoseconds(fields["paused_ns"]),
    )


def _nanoseconds(value: int) -> int:
    if not 0 <= value < 1 << 63:
        raise ValueError("invalid time")
    return int(value)
