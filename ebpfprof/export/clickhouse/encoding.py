"""Encodes a window as rows of the ClickHouse tables, and decodes stacks and labels.

Stacks and frames are identified by the hash of their body. A stack's body is the hashes of its
frames, leaf first. A frame's body is JSON:

    [path, build id, [name, system name, file, start line, line], ...]     innermost first

It has no address: kernel addresses differ between hosts, and the others would separate stacks that
look the same.

A set of labels is one string, which is much cheaper to group by than an array. Each label is
NAME=VALUE with a newline on either side, so a matcher is a substring search.
"""

import json
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from hashlib import blake2b
from struct import Struct
from typing import NamedTuple

from ebpfprof.export.clickhouse import rowbinary
from ebpfprof.export.clickhouse.schema import DAY_NS, LOSS_SUFFIX, VERSION
from ebpfprof.export.exporter import RejectedError, grouped
from ebpfprof.profile.memo import Memo
from ebpfprof.profile.model import Function, Line, Location, Mapping, Sample
from ebpfprof.profile.wire import encode_varint
from ebpfprof.store.window import ProfileWindow

_HEADER = Struct("<H6sI")  # the version, the row prefix, and the size of the sample rows
_SPAN = Struct("<qq")
_FASTEST = 1
HASH_BYTES = 8
_MAX_CACHED_FRAMES = 8192
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode
_MISSING = Function("[missing from the database]", "")
Fetch = Callable[[Collection[int]], Iterable[tuple[int, bytes]]]  # bodies, by their hashes
_ESCAPED = re.compile(rb"\\(.)")


class StackDefinitions:
    def __init__(self) -> None:
        self.bodies: dict[bytes, bytes] = {}
        self._frame_hashes: dict[Location, bytes] = {}

    def define(self, stack: list[Location]) -> bytes:
        """Records the stack and its frames, and returns its hash."""
        known = self._frame_hashes
        body = b"".join([known.get(location) or self._define_frame(location) for location in stack])
        digest = hash_of(body)
        self.bodies[digest] = body
        return digest

    def _define_frame(self, location: Location) -> bytes:
        mapping = location.mapping
        digest, body = _frame(
            mapping.path if mapping else "",
            mapping.build_id if mapping else "",
            *[(*line.function, line.number) for line in location.inlined],
            (*location.function, location.line),
        )
        self._frame_hashes[location], self.bodies[digest] = digest, body
        return digest


class WindowRows(NamedTuple):
    prefix: bytes  # the first columns of both tables: the day, and the route to a shard
    sample_rows: bytes
    definitions: dict[int, bytes]


def pack_window(window: ProfileWindow) -> bytes:
    """Returns a batch for the spool. It defines all its stacks, and so depends on no other."""
    profile, definitions = window.profile, StackDefinitions()
    # An agent always writes to one shard, so that duplicates merge and stacks stay with their
    # samples.
    route = hash_of(encode_labels(window.labels))[: rowbinary.UINT32.size]
    prefix = rowbinary.UINT16.pack(profile.time_ns // DAY_NS & 0xFFFF) + route
    by_labels = grouped(profile.samples, lambda sample: sample.labels)
    rows = b"".join(
        prefix + _sample_row(window, number, samples, definitions)
        for number, samples in enumerate(list(by_labels.values()) or [[]])  # idle time counts too
    )
    no_arrays = 3 * encode_varint(0)
    for name, count in profile.losses._asdict().items():
        if count:
            kind = window.kind + LOSS_SUFFIX
            rows += prefix + _scalars(window, kind, name, name, window.labels, count) + no_arrays
    defined = b"".join(
        digest + rowbinary.string(body) for digest, body in definitions.bodies.items()
    )
    return _HEADER.pack(VERSION, prefix, len(rows)) + zlib.compress(rows + defined, _FASTEST)


def _sample_row(
    window: ProfileWindow, number: int, samples: list[Sample], definitions: StackDefinitions
) -> bytes:
    profile = window.profile
    counts: dict[bytes, int] = defaultdict(int)
    weights: dict[bytes, int] = defaultdict(int)
    for sample in samples:
        stack = definitions.define(sample.stack)
        # If the weight is not the first value, the first is a count of samples.
        counts[stack] += sample.values[0] if profile.default_type else 0
        weights[stack] += max(sample.values[profile.default_type], 0)
    own_labels = samples[0].labels if samples else ()
    labels = window.labels | {name: str(value) for name, value in own_labels}
    service, total = labels.get("service", ""), sum(weights.values())
    return (
        _scalars(window, window.kind, service, str(number), labels, total)
        + encode_varint(len(weights))
        + b"".join(weights)
        + rowbinary.array("I", list(counts.values()))
        + rowbinary.array("Q", list(weights.values()))
    )


def _scalars(
    window: ProfileWindow, kind: str, service: str, key: str, labels: dict[str, str], weight: int
) -> bytes:
    """Encodes the columns from `kind` to `weight`. `key` is unique among a window's rows."""
    return (
        rowbinary.string(kind.encode())
        + rowbinary.string(label_bytes(service))
        + rowbinary.INT64.pack(window.profile.time_ns)
        + hash_of(f"{window.id} {key}".encode())
        + _SPAN.pack(window.profile.duration_ns, window.profile.period)
        + rowbinary.string(encode_labels(labels))
        + rowbinary.UINT64.pack(weight)
    )


def unpack_window(packed: bytes) -> WindowRows:
    try:
        version, prefix, size = _HEADER.unpack_from(packed)
        if version != VERSION:
            raise RejectedError(f"the batch has format {version}, not {VERSION}")
        content = zlib.decompress(packed[_HEADER.size :])
        return WindowRows(prefix, content[:size], dict(rowbinary.numbered_strings(content[size:])))
    except (struct.error, zlib.error, ValueError) as cause:
        raise RejectedError(f"the batch is damaged: {cause}") from None


def hash_of(body: bytes) -> bytes:
    return blake2b(body, digest_size=HASH_BYTES).digest()


@lru_cache(_MAX_CACHED_FRAMES)
def _frame(*fields: object) -> tuple[bytes, bytes]:
    body = _to_json(fields).encode()
    return hash_of(body), body


def stacks_of(hashes: list[int], fetch: Fetch) -> tuple[dict[int, list[Location]], list[Mapping]]:
    """Fetches and decodes the stacks with these hashes. Also returns their mappings."""
    # There are millions of frames to look up, so one pass both finds and links them.
    frames: dict[int, Location] = defaultdict(lambda: Location(_MISSING, None, 0))
    stacks = {
        key: list(map(frames.__getitem__, struct.unpack(f"<{len(body) // HASH_BYTES}Q", body)))
        for key, body in fetch(hashes)
    }
    mappings = Memo[tuple[str, str], Mapping](lambda file: Mapping(file[0], 0, 0, 0, file[1]))
    for key, body in fetch(frames):
        frame = frames[key]
        path, build_id, *inlined, outer = _from_json(body.decode())[0]
        frame.function, frame.line = Function(*outer[:4]), outer[4]
        if inlined:
            frame.inlined = tuple(Line(Function(*call[:4]), call[4]) for call in inlined)
        if path or build_id:
            frame.mapping = mappings[path, build_id]
    missing = [Location(_MISSING, None, 0)]
    return {key: stacks.get(key, missing) for key in hashes}, list(mappings.values())


def encode_labels(labels: dict[str, str]) -> bytes:
    lines = [label_line(name, value) for name, value in sorted(labels.items()) if value]
    return b"\n".join([b"", *lines, b""])


def label_line(name: str, value: str) -> bytes:
    return label_bytes(f"{name}={value}").replace(b"\\", b"\\\\").replace(b"\n", b"\\n")


def parse_label_line(text: bytes) -> tuple[str, str]:
    text = _ESCAPED.sub(lambda match: b"\n" if match[1] == b"n" else match[1], text)
    name, _, value = text.decode(errors="surrogateescape").partition("=")
    return name, value


def label_bytes(text: str) -> bytes:
    """Restores the bytes that surrogateescape replaced, and escapes any other surrogate."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")
