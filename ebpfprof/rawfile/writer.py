"""Writes a raw capture: the events, and all else that a replay needs from this host."""

import json
import os
from contextlib import ExitStack, suppress
from typing import BinaryIO

from ebpfprof import fs
from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.events import (
    CgroupChanged,
    Event,
    Executed,
    Exited,
    FilePiece,
    FileSource,
    Forked,
    Mapped,
    ProbeEvent,
    Sample,
)
from ebpfprof.fs.stalls import StalledError
from ebpfprof.native import fast_zlib
from ebpfprof.pipeline.options import PipelineInputs
from ebpfprof.rawfile import layout
from ebpfprof.rawfile.layout import Fingerprint, RecordKind
from ebpfprof.rawfile.reads import RecordingJitFiles, RecordingMemory
from ebpfprof.rawfile.records import encode_sample
from ebpfprof.symbolize import kernel

_FASTEST = 1
_MAX_FINGERPRINTS = 4096


class RawWriter:
    """A failed write ends the file and is kept in `failure`, so that the recording goes on."""

    def __init__(self, files: FileSource) -> None:
        self.failure: OSError | None = None
        self._file: BinaryIO | None = None
        self._files = files
        self._compressor = fast_zlib.compressobj(_FASTEST)
        self._file_numbers: dict[Fingerprint | bytes, int] = {}
        self._fingerprints: dict[tuple[int, ...], Fingerprint] = {}
        self._kernel_stacks: set[bytes] = set()

    def recording(self, inputs: PipelineInputs) -> PipelineInputs:
        """The same inputs, but what is read from them is also saved."""
        assert inputs.memory is not None
        assert inputs.jit_files is not None
        return inputs._replace(
            memory=RecordingMemory(inputs.memory, self.save_memory),
            jit_files=RecordingJitFiles(inputs.jit_files, self.save_jit_file),
        )

    def open(self, file: BinaryIO) -> None:
        """Nothing is saved before this."""
        self._file = file
        self._write(layout.MAGIC + layout.VERSION_FIELD.pack(layout.VERSION))

    def save_memory(self, pid: int, address: int, size: int, data: bytes) -> None:
        """The record comes before that of the event that caused the read."""
        self._record(RecordKind.MEMORY, layout.MEMORY.pack(pid, address, size) + data)

    def save_jit_file(self, pid: int, path: str, offset: int, piece: FilePiece) -> None:
        name = os.fsencode(path)
        head = layout.JIT_FILE.pack(
            pid, piece.time, piece.written_at, offset, piece.size, len(name)
        )
        self._record(RecordKind.JIT_FILE, head + name + piece.data)

    def checkpoint(self, metadata: CaptureMetadata) -> None:
        """Flushes, so that a file that is cut later still holds everything up to here."""
        self._record(RecordKind.METADATA, layout.encode_metadata(metadata))
        self._write(self._compressor.flush(fast_zlib.Z_SYNC_FLUSH))

    def finish(self, metadata: CaptureMetadata) -> None:
        addresses = [a for stack in self._kernel_stacks for a in kernel.instructions(stack)]
        if addresses:
            lines = kernel.lines_for(self._files.kernel_symbols(addresses), addresses)
            self._record(RecordKind.KERNEL_SYMBOLS, b"".join(lines))
        self._record(RecordKind.KERNEL_BUILD_ID, self._files.kernel_build_id().encode())
        self._record(RecordKind.METADATA, layout.encode_metadata(metadata))
        self._write(self._compressor.flush())

    def save(self, event: Event) -> None:
        if isinstance(event, Sample) and event.lost:
            self._record(RecordKind.LOST, layout.LOST.pack(event.lost) + encode_sample(event))
        elif isinstance(event, Sample):
            self._kernel_stacks.add(event.kernel_stack)
            self._record(RecordKind.SAMPLE, encode_sample(event))
        elif isinstance(event, ProbeEvent):
            fields = (event.kind, event.detail, event.value, event.token)
            head = layout.PROBE_EVENT.pack(event.time, event.pid, event.tid, *fields)
            self._record(RecordKind.PROBE_EVENT, head + event.data)
        elif isinstance(event, Mapped):
            place = (event.start, event.end, event.file_offset, self._file_number(event))
            head = layout.MAPPED.pack(event.time, event.pid, *place)
            self._record(RecordKind.MAPPED, head + os.fsencode(event.path))
        elif isinstance(event, Forked):
            self._record(RecordKind.FORKED, layout.TASK.pack(*event))
        elif isinstance(event, CgroupChanged):
            head = layout.CGROUP.pack(event.time, event.pid)
            self._record(RecordKind.CGROUP, head + os.fsencode(event.cgroup))
        elif isinstance(event, Executed):
            self._record(RecordKind.EXECUTED, layout.TASK.pack(*event, 0, 0))
        elif isinstance(event, Exited):
            self._record(RecordKind.EXITED, layout.TASK.pack(*event, 0))
        else:
            self._record(RecordKind.MAPPINGS_LOST, layout.MAPPINGS_LOST.pack(*event))

    def _file_number(self, mapped: Mapped) -> int:
        """Files count from 1, in the order of their records. Anonymous memory has 0."""
        content: Fingerprint | bytes = Fingerprint()
        with suppress(StalledError), ExitStack() as cleanup:
            if file := self._files.open_mapped(mapped, mapped.pid):
                fd, size = file.fd, mapped.end - mapped.start
                cleanup.callback(fs.close, fd)
                content = self._fingerprint(fd) if mapped.inode else os.pread(fd, size, 0)
            elif not mapped.inode:
                return 0
        if content not in self._file_numbers:
            self._file_numbers[content] = len(self._file_numbers) + 1
            if isinstance(content, bytes):
                self._record(RecordKind.VDSO, content)
            else:
                self._record(RecordKind.FILE, json.dumps(content._asdict()).encode())
        return self._file_numbers[content]

    def _fingerprint(self, fd: int) -> Fingerprint:
        """Cached, since every process maps the same few files."""
        status = fs.status_of(fd)
        if status is None:
            return Fingerprint()
        version = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if version not in self._fingerprints:
            if len(self._fingerprints) == _MAX_FINGERPRINTS:
                self._fingerprints.clear()
            self._fingerprints[version] = layout.fingerprint(fd)
        return self._fingerprints[version]

    def _record(self, kind: RecordKind, payload: bytes) -> None:
        if self._file:
            self._write(self._compressor.compress(layout.RECORD.pack(kind, len(payload)) + payload))

    def _write(self, data: bytes) -> None:
        if data and self._file and self.failure is None:
            try:
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                self.failure = error
