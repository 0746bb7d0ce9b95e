"""The content of a store's file: gzip members, called blocks, which pprof reads as one message.

    block:  [ header, in a field that pprof skips | definitions | losses, if any | rows, times ]

The definitions are the strings, functions, mappings and locations that are new to the file. A row
is a pprof sample with its fields in a fixed order: values, stack, labels. Rows with the same
definitions can therefore be summed as bytes, without decoding their frames.
"""

import io
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from struct import Struct
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from ebpfprof.profile.losses import Losses
from ebpfprof.profile.schema import ProfileMessage, SampleMessage, message_class
from ebpfprof.profile.wire import encode_varint

_HEADER = Struct("<3s6q")
_HEADER_TAG = b"\xc2\x3e\x30"  # field 1000, of 48 bytes
_LOSSES = Struct("<3s4q")
_LOSSES_TAG = b"\xca\x3e\x20"  # field 1001, of 32 bytes
_GZIP_FRAMING = 31
_FASTEST = 1
_CHUNK_BYTES = 1 << 15
_MAX_BLOCK_BYTES = 256 << 20
_INT64_MAX = (1 << 63) - 1
# Raised by rows that have a valid checksum but were not written by an agent.
FOREIGN_ROW_ERRORS = (DecodeError, IndexError)
_ROW_TAG = b"\x12"
_STACK_TAG = b"\x0a"
_LANE_BITS = 96  # a row's values lie side by side in one integer, with room for their carries
_VALUE_MASK = (1 << 64) - 1
_SIGN = 1 << 63
_CACHED_VALUES = 4096
_Rows = message_class("profile", "pprof.Rows")
_length = lru_cache(1024)(encode_varint)


class DamagedBlockError(Exception):
    pass


class WindowTimes(NamedTuple):
    """The times and losses of one window, or of several."""

    first_start_ns: int
    last_start_ns: int
    end_ns: int
    covered_ns: int  # the sum of their lengths
    period: int  # the last one's
    losses: Losses = Losses()

    def joined(self, earlier: "WindowTimes | None") -> "WindowTimes":
        if earlier is None:
            return self
        return WindowTimes(
            min(self.first_start_ns, earlier.first_start_ns),
            max(self.last_start_ns, earlier.last_start_ns),
            max(self.end_ns, earlier.end_ns),
            min(max(self.covered_ns + earlier.covered_ns, 0), _INT64_MAX),
            self.period,
            Losses(*(min(max(n, 0), _INT64_MAX) for n in self.losses.plus(earlier.losses))),
        )


class Block(NamedTuple):
    times: WindowTimes
    definitions: bytes
    rows: bytes


def pack_block(block: Block, earlier: WindowTimes | None) -> bytes:
    """`earlier` describes the blocks that are already in the file."""
    # pprof takes the last value of a repeated field, but refuses a second start time.
    for_pprof = ProfileMessage(
        time_nanos=0 if earlier else block.times.first_start_ns,
        duration_nanos=block.times.joined(earlier).covered_ns,
        period=block.times.period,
    )
    header = _HEADER.pack(_HEADER_TAG, *block.times[:-1], len(block.definitions))
    counts = block.times.losses[:4]  # the others are of probes, which the agent does not use
    losses = _LOSSES.pack(_LOSSES_TAG, *counts) if any(counts) else b""
    parts = (header, block.definitions, losses, block.rows, for_pprof.SerializeToString())
    compressor = zlib.compressobj(_FASTEST, wbits=_GZIP_FRAMING)
    return b"".join([*map(compressor.compress, parts), compressor.flush()])


def read_blocks(file: BinaryIO) -> Iterator[Block]:
    """Yields the blocks before any damage, and then raises DamagedBlockError."""
    data = file.read(_CHUNK_BYTES)
    while True:
        member, data = _inflate(data, file)
        if len(member) < _HEADER.size or not member.startswith(_HEADER_TAG):
            raise DamagedBlockError
        _, *times, length = _HEADER.unpack_from(member)
        rows_start = _HEADER.size + length
        definitions, rows = member[_HEADER.size : rows_start], member[rows_start:]
        losses = Losses()
        if rows.startswith(_LOSSES_TAG) and len(rows) >= _LOSSES.size:
            losses, rows = Losses(*_LOSSES.unpack_from(rows)[1:]), rows[_LOSSES.size :]
        yield Block(WindowTimes(*times)._replace(losses=losses), definitions, rows)
        if not (data := data or file.read(_CHUNK_BYTES)):
            return


def _inflate(data: bytes, file: BinaryIO) -> tuple[bytes, bytes]:
    """Returns the gzip member that starts in `data`, and the bytes read beyond it."""
    inflater = zlib.decompressobj(_GZIP_FRAMING)
    pieces, size = [], 0
    while data and size <= _MAX_BLOCK_BYTES:
        try:
            pieces.append(inflater.decompress(data))
        except zlib.error:
            break
        if inflater.eof:
            return b"".join(pieces), inflater.unused_data
        size += len(pieces[-1])
        data = file.read(_CHUNK_BYTES)
    raise DamagedBlockError


def row_of(values: tuple[int, ...], location_ids: bytes, labels: bytes) -> bytes:
    stack = _STACK_TAG + _length(len(location_ids)) + location_ids
    return _framed(_values_field(values) + stack + labels)


class RowSums:
    """Sums the values of rows. Each `add` method groups them by a different part of the row."""

    def __init__(self) -> None:
        self._sums: dict[bytes, int] = {}
        self._width = 0

    def __len__(self) -> int:
        return len(self._sums)

    def add(self, rows: bytes) -> None:
        sums = self._sums
        for row in self._split(rows):
            stack_start = 2 + row[1]
            key = row[stack_start:]
            sums[key] = sums.get(key, 0) + _lanes(row[:stack_start])

    def add_by_labels(self, rows: bytes) -> None:
        sums = self._sums
        for row in self._split(rows):
            stack_start = 2 + row[1]
            key = row[_field_end(row, stack_start) :]
            sums[key] = sums.get(key, 0) + _lanes(row[:stack_start])

    def add_by_stack(self, rows: bytes, is_wanted: Callable[[bytes], bool] | None) -> None:
        """`is_wanted` filters rows by their encoded labels."""
        sums = self._sums
        for row in self._split(rows):
            stack_start = 2 + row[1]
            labels_start = _field_end(row, stack_start)
            if is_wanted is None or is_wanted(row[labels_start:]):
                key = row[stack_start:labels_start]
                sums[key] = sums.get(key, 0) + _lanes(row[:stack_start])

    def take(self) -> bytes:
        """Returns the sums as rows. Removes them one by one, so that none is in memory twice."""
        rows = io.BytesIO()
        while self._sums:
            key, lanes = self._sums.popitem()
            rows.write(_framed(_field_of_lanes(lanes, self._width) + key))
        self._sums = {}
        return rows.getvalue()

    def _split(self, rows: bytes) -> list[bytes]:
        split: list[bytes] = _Rows.FromString(rows).row[:]
        if split:
            self._width = len(SampleMessage.FromString(split[0]).value)
        return split


def _framed(row: bytes) -> bytes:
    return _ROW_TAG + _length(len(row)) + row


def _field_end(row: bytes, start: int) -> int:
    """Runs once for each row of a query, so it decodes the length in place."""
    length = row[start + 1]
    if length <= 0x7F:
        return start + 2 + length
    length, at = length & 0x7F, start + 1
    while row[at] > 0x7F:
        length |= (row[at + 1] & 0x7F) << 7 * (at - start)
        at += 1
    return at + 1 + length


@lru_cache(_CACHED_VALUES)
def _values_field(values: tuple[int, ...]) -> bytes:
    field: bytes = SampleMessage(value=values).SerializeToString()
    return field


@lru_cache(_CACHED_VALUES)
def _lanes(field: bytes) -> int:
    values = SampleMessage.FromString(field).value
    return sum((value & _VALUE_MASK) << _LANE_BITS * n for n, value in enumerate(values))


@lru_cache(_CACHED_VALUES)
def _field_of_lanes(lanes: int, width: int) -> bytes:
    unsigned = [lanes >> _LANE_BITS * n & _VALUE_MASK for n in range(width)]
    return _values_field(tuple((value ^ _SIGN) - _SIGN for value in unsigned))
