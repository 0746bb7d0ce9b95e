"""The layout of a raw capture, which docs/formats.md describes. Every later release reads it."""

import json
import zlib
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.capture.facts import Counts, Facts, Stop
from ebpfprof.capture.options import MODES, TRIGGERS, CaptureOptions
from ebpfprof.events import Account

MAGIC = b"ebpfprof raw\n"
VERSION = 1
MAX_RECORD_BYTES = 64 << 20

VERSION_FIELD = Struct("<H")
RECORD = Struct("<BI")  # kind, size
# time, weight, pid, tid, initial SP, cut at, machine, and the sizes of what follows:
# process name, thread name, registers, kernel stack. Then come the windows.
SAMPLE = Struct("<qqIIqqHBBHH")
WINDOW = Struct("<qI")  # address, size
MAPPED = Struct("<qIQQQI")  # time, pid, start, end, file offset, file number; then the path
TASK = Struct("<qIII")  # time, pid, tid, parent
PLACED = Struct("<qI")  # time, pid; then the path
DOUBTED = Struct("<qIq")  # time, pid, until
LOST = Struct("<q")  # how many; then a sample with their weight
NOTE = Struct("<qiiiiqq")  # time, pid, tid, kind, detail, value, token; then the data
MEMORY = Struct("<IQI")  # pid, address, size; then the bytes, unless they could not be read
# pid, time, last change, offset, the file's size or -1, the path's size; then path and bytes
JIT_FILE = Struct("<IqqQqH")

_CHECKED_BYTES = 64 << 10


class Kind(IntEnum):
    FACTS = 1
    SAMPLE = 2
    MAPPED = 3
    FORKED = 4
    EXECUTED = 5
    EXITED = 6
    FILE = 7
    VDSO = 8
    KERNEL_SYMBOLS = 9
    KERNEL_BUILD_ID = 10
    PLACED = 11
    NOTE = 12
    MEMORY = 13
    JIT_FILE = 14
    LOST = 15
    DOUBTED = 16


class Fingerprint(NamedTuple):
    """Tells a file from its other versions. All is empty for one that could not be read."""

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


def encode_facts(facts: Facts) -> bytes:
    options = facts.options._asdict() | {"trigger": facts.options.trigger.name}
    account = {"lines": facts.account.lines, "figures": dict(facts.account.figures)}
    parts = {"options": options, "counts": facts.counts._asdict(), "account": account}
    return json.dumps(facts._asdict() | parts).encode()


def decode_facts(payload: bytes) -> Facts:
    facts = json.loads(payload)
    options, account = facts["options"], facts.get("account", {"lines": [], "figures": {}})
    counts = {"lost_events": 0} | facts["counts"]
    return Facts(
        CaptureOptions(
            trigger=TRIGGERS[options["trigger"]],
            frequency=max(int(options["frequency"]), 1),
            stack_limit=int(options["stack_limit"]),
            follow_children=bool(options["follow_children"]),
            loader=str(options["loader"]),
            mode=MODES[MODES.index(options.get("mode", "cpu"))],
            sample_bytes=max(int(options.get("sample_bytes", 1)), 1),
        ),
        _nanoseconds(facts["started_at_ns"]),
        _nanoseconds(facts["duration_ns"]),
        Counts(*(int(counts[name]) for name in Counts._fields)),
        Stop(facts["stopped_by"]),
        _nanoseconds(facts.get("clock_start", 0)),
        Account([str(line) for line in account["lines"]], dict(account["figures"])),
        int(facts.get("pauses", 0)),
        _nanoseconds(facts.get("paused_ns", 0)),
        has_runtimes="jit_maps" in options,
    )


def _nanoseconds(value: int) -> int:
    if not 0 <= value < 1 << 63:
        raise ValueError("no time looks like this")
    return int(value)
