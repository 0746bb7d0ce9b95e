"""A window, as it waits in the spool. It defines all its stacks, so it depends on no other."""

import zlib
from collections import defaultdict
from struct import Struct, error
from typing import NamedTuple

from ebpfprof.export.clickhouse import labels, rowbinary
from ebpfprof.export.clickhouse.definitions import Definer, hash_of
from ebpfprof.export.clickhouse.schema import DAY_NS, LOSS_SUFFIX, VERSION
from ebpfprof.export.dialect import RejectedError
from ebpfprof.profile.model import Labels, Sample
from ebpfprof.store.varint import varint
from ebpfprof.store.window import ProfileWindow

_HEADER = Struct("<H6sI")  # the version, the place, and the size of the samples' rows
_SPAN = Struct("<qq")
_FASTEST = 1


class Parcel(NamedTuple):
    place: bytes  # the columns that both tables begin with: the day, and the route to a shard
    sample_rows: bytes
    definitions: dict[int, bytes]


def pack(window: ProfileWindow) -> bytes:
    profile, definer = window.profile, Definer()
    # One agent keeps to one shard, where a repeated row meets its twin, and a sample its stack.
    route = hash_of(labels.encode(window.labels))[: rowbinary.UINT32.size]
    place = rowbinary.UINT16.pack(profile.time_ns // DAY_NS & 0xFFFF) + route
    by_labels: dict[Labels, list[Sample]] = defaultdict(list)
    for sample in profile.samples:
        by_labels[sample.labels].append(sample)
    rows = b"".join(
        place + _row(window, number, samples, definer)
        for number, samples in enumerate(list(by_labels.values()) or [[]])  # idle time counts too
    )
    losses = profile.losses._asdict().items()
    rows += b"".join(place + _loss_row(window, name, count) for name, count in losses if count)
    defined = b"".join(digest + rowbinary.string(body) for digest, body in definer.bodies.items())
    return _HEADER.pack(VERSION, place, len(rows)) + zlib.compress(rows + defined, _FASTEST)


def _row(window: ProfileWindow, number: int, samples: list[Sample], definer: Definer) -> bytes:
    profile = window.profile
    counts: dict[bytes, int] = defaultdict(int)
    weights: dict[bytes, int] = defaultdict(int)
    for sample in samples:
        stack = definer.define(sample.stack)
        # Where the weight is not the first value, that is a count of samples.
        counts[stack] += sample.values[0] if profile.default_type else 0
        weights[stack] += max(sample.values[profile.default_type], 0)
    own_labels = samples[0].labels if samples else ()
    its_labels = window.labels | {name: str(value) for name, value in own_labels}
    return b"".join(
        (
            rowbinary.string(window.kind.encode()),
            rowbinary.string(labels.raw(its_labels.get("service", ""))),
            rowbinary.INT64.pack(profile.time_ns),
            hash_of(f"{window.id} {number}".encode()),
            _SPAN.pack(profile.duration_ns, profile.period),
            rowbinary.string(labels.encode(its_labels)),
            rowbinary.UINT64.pack(sum(weights.values())),
            varint(len(weights)) + b"".join(weights),
            rowbinary.array("I", list(counts.values())),
            rowbinary.array("Q", list(weights.values())),
        )
    )


def _loss_row(window: ProfileWindow, name: str, count: int) -> bytes:
    profile = window.profile
    return b"".join(
        (
            rowbinary.string((window.kind + LOSS_SUFFIX).encode()),
            rowbinary.string(name.encode()),
            rowbinary.INT64.pack(profile.time_ns),
            hash_of(f"{window.id} {name}".encode()),
            _SPAN.pack(profile.duration_ns, profile.period),
            rowbinary.string(labels.encode(window.labels)),
            rowbinary.UINT64.pack(count),
            3 * varint(0),  # the arrays
        )
    )


def unpack(packed: bytes) -> Parcel:
    try:
        version, place, size = _HEADER.unpack_from(packed)
        if version != VERSION:
            raise RejectedError(f"the parcel has format {version}, not {VERSION}")
        content = zlib.decompress(packed[_HEADER.size :])
        return Parcel(place, content[:size], dict(rowbinary.numbered_strings(content[size:])))
    except (error, zlib.error, ValueError) as damage:
        raise RejectedError(f"the parcel is damaged: {damage}") from None
