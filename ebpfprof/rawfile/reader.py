"""Reads a raw capture."""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from ebpfprof.capture.metadata import CaptureMetadata, StopReason
from ebpfprof.errors import ProfilerError
from ebpfprof.events import (
    CgroupChanged,
    Event,
    Executed,
    Exited,
    FilePiece,
    Forked,
    Mapped,
    MappingsLost,
    ProbeEvent,
)
from ebpfprof.native import fast_zlib, inflate_stream
from ebpfprof.rawfile import layout
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.layout import Fingerprint, RecordKind
from ebpfprof.rawfile.reads import SavedJitFiles, SavedMemory
from ebpfprof.rawfile.records import SampleReader, split

MAX_HELD_BYTES = 2 << 30  # of memory, JIT files and vDSOs, which may inflate a thousandfold

_READ_BYTES = 64 << 10
_ADDRESS_LIMIT = 1 << 60
_DAMAGE = (
    fast_zlib.error,
    struct.error,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    RecursionError,
)


class RawReader:
    def __init__(
        self, file: BinaryIO, name: str, files: SavedFiles, max_held_bytes: int = MAX_HELD_BYTES
    ) -> None:
        self._max_held_bytes = max_held_bytes
        self.memory = SavedMemory()  # as it was read for the latest event
        self.jit_files = SavedJitFiles()
        self._file = file
        self._name = name
        self._files = files
        self._metadata: CaptureMetadata | None = None
        self._is_whole = False
        self._samples = SampleReader()
        self._check_head()
        self._unread = split(self._bounded_pieces())
        # The first record names the mode, which the caller needs before the events.
        with suppress(*_DAMAGE):
            kind, payload = next(self._unread, (0, b""))
            if kind == RecordKind.METADATA:
                self._decode(kind, payload)

    def events(self) -> Iterator[Event]:
        """They end where the file is cut or damaged, which `metadata` then reports."""
        try:
            for kind, payload in self._unread:
                if (event := self._decode(kind, payload)) is not None:
                    yield event
                    self.memory.end_event()
                    if isinstance(event, Exited) and event.tid == event.pid:
                        self.memory.forget(event.pid)
            self._is_whole = True
        except _DAMAGE:
            pass

    def metadata(self) -> CaptureMetadata:
        """Until the events have been read, only its options are valid."""
        metadata = self._metadata
        if metadata is None:
            raise ProfilerError(
                f"{self._name} is cut or damaged at its very start: record it again"
            )
        if self._is_whole:
            return metadata
        counts = metadata.counts._replace(taken=self._samples.count + metadata.counts.lost)
        return metadata._replace(counts=counts, stopped_by=StopReason.CUT)

    def _check_head(self) -> None:
        magic, field = (
            self._file.read(len(layout.MAGIC)),
            self._file.read(layout.VERSION_FIELD.size),
        )
        if magic != layout.MAGIC or len(field) < layout.VERSION_FIELD.size:
            what = "is not a raw capture" if magic else "is empty"
            raise ProfilerError(
                f"{self._name} {what}: give a file that ebpfprof --raw wrote, as it is"
            )
        (version,) = layout.VERSION_FIELD.unpack(field)
        if version != layout.VERSION:
            raise ProfilerError(
                f"{self._name} has format version {version}: it needs a newer ebpfprof"
            )

    def _pieces(self) -> Iterator[bytes]:
        inflater, size = fast_zlib.decompressobj(), 0
        compressed = iter(partial(self._file.read, _READ_BYTES), b"")
        try:
            for piece in inflate_stream(inflater, compressed, _READ_BYTES):
                size += len(piece)
                yield piece
        except fast_zlib.error:
            if self._file.seekable():
                yield from self._pieces_before_damage(size)
            raise
        if not inflater.eof:
            raise EOFError

    def _pieces_before_damage(self, skipped: int) -> Iterator[bytes]:
        """A call that fails returns nothing, so this starts again, and ends a byte at a time."""
        end = self._file.tell()
        self._file.seek(len(layout.MAGIC) + layout.VERSION_FIELD.size)

        def read() -> bytes:
            return self._file.read(_READ_BYTES if end - self._file.tell() > 2 * _READ_BYTES else 1)

        for piece in inflate_stream(fast_zlib.decompressobj(), iter(read, b""), _READ_BYTES):
            if len(piece) > skipped:
                yield piece[skipped:]
            skipped = max(skipped - len(piece), 0)

    def _bounded_pieces(self) -> Iterator[bytes]:
        for piece in self._pieces():
            if len(piece) == _READ_BYTES and self._held_bytes() > self._max_held_bytes:
                raise ValueError("too much saved memory")
            yield piece

    def _held_bytes(self) -> int:
        return self.memory.footprint() + self.jit_files.footprint() + self._files.vdso_bytes

    def _decode(self, kind: int, payload: bytes) -> Event | None:
        match kind:
            case RecordKind.SAMPLE:
                return self._samples.decode(payload)
            case RecordKind.LOST:
                return self._samples.decode_lost(payload)
            case RecordKind.MAPPINGS_LOST:
                return MappingsLost(*layout.MAPPINGS_LOST.unpack(payload))
            case RecordKind.PROBE_EVENT:
                time, pid, tid, event_kind, detail, value, token = layout.PROBE_EVENT.unpack_from(
                    payload
                )
                data = payload[layout.PROBE_EVENT.size :]
                if min(pid, tid) < 0:
                    raise ValueError("invalid thread id")
                return ProbeEvent(time, pid, tid, event_kind, detail, value, token, data)
            case RecordKind.MAPPED:
                return self._decode_mapped(payload)
            case RecordKind.FORKED:
                return Forked(*layout.TASK.unpack(payload))
            case RecordKind.EXECUTED:
                return Executed(*layout.TASK.unpack(payload)[:2])
            case RecordKind.EXITED:
                return Exited(*layout.TASK.unpack(payload)[:3])
            case RecordKind.CGROUP:
                time, pid = layout.CGROUP.unpack_from(payload)
                return CgroupChanged(time, pid, os.fsdecode(payload[layout.CGROUP.size :]))
            case RecordKind.MEMORY:
                pid, address, size = layout.MEMORY.unpack_from(payload)
                if len(data := payload[layout.MEMORY.size :]) not in (0, size):
                    raise ValueError("partial read")
                self.memory.add(pid, address, size, data)
            case RecordKind.JIT_FILE:
                pid, time, changed, offset, size, length = layout.JIT_FILE.unpack_from(payload)
                rest = payload[layout.JIT_FILE.size :]
                piece = FilePiece(time, size, rest[length:], changed)
                self.jit_files.add(pid, os.fsdecode(rest[:length]), offset, piece)
            case RecordKind.METADATA:
                self._metadata = layout.decode_metadata(payload)
            case RecordKind.FILE:
                fields = json.loads(payload)
                build_id = bytes.fromhex(fields["build_id"]).hex()
                self._files.add(Fingerprint(build_id, int(fields["size"]), int(fields["checksum"])))
            case RecordKind.VDSO:
                self._files.add(payload)
            case RecordKind.KERNEL_SYMBOLS:
                self._files.set_kernel_symbols(payload)
            case RecordKind.KERNEL_BUILD_ID:
                self._files.set_kernel_build_id(payload.decode())
            case _:
                raise ValueError("unknown kind of record")
        return None

    def _decode_mapped(self, payload: bytes) -> Mapped:
        time, pid, start, end, offset, number = layout.MAPPED.unpack_from(payload)
        path = payload[layout.MAPPED.size :]
        if not start < end < _ADDRESS_LIMIT or offset >= _ADDRESS_LIMIT or 0 in path:
            raise ValueError("invalid mapping")
        return Mapped(time, pid, start, end, offset, number, os.fsdecode(path))
