"""The content of a store's file: gzip members, called blocks, which pprof reads as one message.

    block:  [ header, in a field that pprof skips | definitions | losses, if any | rows, times ]

The definitions are the strings, functions, mappings and locations that are new to the file. rows.py
describes the rows.
"""

from collections.abc import Iterator
from struct import Struct
from typing import BinaryIO, NamedTuple

from ebpfprof.native import fast_zlib
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.wire import Message
from ebpfprof.store.rows import RowWriter

_HEADER = Struct("<3s6q")
_HEADER_TAG = b"\xc2\x3e\x30"  # field 1000, of 48 bytes
_LOSSES = Struct("<3s4q")
_LOSSES_TAG = b"\xca\x3e\x20"  # field 1001, of 32 bytes
_GZIP_FRAMING = 31
_FASTEST = 1
_CHUNK_BYTES = 1 << 15
_MAX_BLOCK_BYTES = 256 << 20
_INT64_MAX = (1 << 63) - 1
_TIME, _DURATION, _PERIOD = 9, 10, 12  # fields of a pprof profile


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
    for_pprof = Message()
    for_pprof.number(_TIME, 0 if earlier else block.times.first_start_ns)
    for_pprof.number(_DURATION, block.times.joined(earlier).covered_ns)
    for_pprof.number(_PERIOD, block.times.period)
    header = _HEADER.pack(_HEADER_TAG, *block.times[:-1], len(block.definitions))
    counts = block.times.losses[:4]  # the others are of probes, which the agent does not use
    losses = _LOSSES.pack(_LOSSES_TAG, *counts) if any(counts) else b""
    parts = (header, block.definitions, losses, block.rows, for_pprof.take())
    compressor = fast_zlib.compressobj(_FASTEST, wbits=_GZIP_FRAMING)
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
    inflater = fast_zlib.decompressobj(_GZIP_FRAMING)
    pieces, size = [], 0
    while data and size <= _MAX_BLOCK_BYTES:
        try:
            pieces.append(inflater.decompress(data))
        except fast_zlib.error:
            break
        if inflater.eof:
            return b"".join(pieces), inflater.unused_data
        size += len(pieces[-1])
        data = file.read(_CHUNK_BYTES)
    raise DamagedBlockError


def row_of(values: tuple[int, ...], location_ids: bytes, labels: bytes) -> bytes:
    row = RowWriter()
    row.add(values, location_ids, labels)
    return row.take()
