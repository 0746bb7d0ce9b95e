"""A store's file is a row of gzip members, which pprof's readers take for one message.

    member:  [ header, in a field that pprof skips | definitions | losses, if any | samples, times ]

The definitions are the strings, functions, mappings and locations that the file lacks so far.
"""

import zlib
from collections.abc import Iterator
from struct import Struct
from typing import BinaryIO, NamedTuple

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.schema import ProfileMessage

_HEADER = Struct("<3s6q")
_HEADER_TAG = b"\xc2\x3e\x30"  # field 1000, of 48 bytes
_LOSSES = Struct("<3s4q")
_LOSSES_TAG = b"\xca\x3e\x20"  # field 1001, of 32 bytes
_GZIP_FRAMING = 31
_FASTEST = 1
_CHUNK_BYTES = 1 << 15
_MAX_BATCH_BYTES = 256 << 20
_LONGEST_NS = (1 << 63) - 1


class DamagedError(Exception):
    pass


class Times(NamedTuple):
    """Of one window, or of several."""

    first_start_ns: int
    last_start_ns: int
    end_ns: int
    covered_ns: int  # the sum of their lengths
    period: int  # the last one's
    losses: Losses = Losses()

    def joined(self, earlier: "Times | None") -> "Times":
        if earlier is None:
            return self
        return Times(
            min(self.first_start_ns, earlier.first_start_ns),
            max(self.last_start_ns, earlier.last_start_ns),
            max(self.end_ns, earlier.end_ns),
            min(max(self.covered_ns + earlier.covered_ns, 0), _LONGEST_NS),
            self.period,
            Losses(*(min(max(n, 0), _LONGEST_NS) for n in self.losses.plus(earlier.losses))),
        )


class Batch(NamedTuple):
    times: Times
    definitions: bytes
    rows: bytes


def pack(batch: Batch, earlier: Times | None) -> bytes:
    """`earlier` is what the file holds already."""
    # Of a repeated number pprof takes the last, but it refuses a second start time.
    for_pprof = ProfileMessage(
        time_nanos=0 if earlier else batch.times.first_start_ns,
        duration_nanos=batch.times.joined(earlier).covered_ns,
        period=batch.times.period,
    )
    header = _HEADER.pack(_HEADER_TAG, *batch.times[:-1], len(batch.definitions))
    counts = batch.times.losses[:4]  # the others are of probes, which the agent does not use
    losses = _LOSSES.pack(_LOSSES_TAG, *counts) if any(counts) else b""
    parts = (header, batch.definitions, losses, batch.rows, for_pprof.SerializeToString())
    compressor = zlib.compressobj(_FASTEST, wbits=_GZIP_FRAMING)
    return b"".join([*map(compressor.compress, parts), compressor.flush()])


def read(file: BinaryIO) -> Iterator[Batch]:
    """Yields the batches that come before any damage, and then raises DamagedError."""
    data = file.read(_CHUNK_BYTES)
    while True:
        member, data = _inflate(data, file)
        if len(member) < _HEADER.size or not member.startswith(_HEADER_TAG):
            raise DamagedError
        _, *times, length = _HEADER.unpack_from(member)
        rows_start = _HEADER.size + length
        definitions, rows = member[_HEADER.size : rows_start], member[rows_start:]
        losses = Losses()
        if rows.startswith(_LOSSES_TAG) and len(rows) >= _LOSSES.size:
            losses, rows = Losses(*_LOSSES.unpack_from(rows)[1:]), rows[_LOSSES.size :]
        yield Batch(Times(*times)._replace(losses=losses), definitions, rows)
        if not (data := data or file.read(_CHUNK_BYTES)):
            return


def _inflate(data: bytes, file: BinaryIO) -> tuple[bytes, bytes]:
    """The member that starts in `data`, and what has been read beyond it."""
    inflater = zlib.decompressobj(_GZIP_FRAMING)
    pieces, size = [], 0
    while data and size <= _MAX_BATCH_BYTES:
        try:
            pieces.append(inflater.decompress(data))
        except zlib.error:
            break
        if inflater.eof:
            return b"".join(pieces), inflater.unused_data
        size += len(pieces[-1])
        data = file.read(_CHUNK_BYTES)
    raise DamagedError
