"""Decodes `struct sample` and `struct probe_event` of bpf/records.h."""

# Compiled with mypyc.

from struct import Struct
from typing import Final

from ebpfprof.events import (
    NO_SECTIONS,
    SECTION_STACK,
    MemoryChunk,
    ProbeEvent,
    Sample,
    Section,
    Thread,
)
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le

# Offsets and sizes.
TIME: Final = 0
WEIGHT: Final = 8
PID: Final = 16
ARCH: Final = 56
FLAGS: Final = 58
KERNEL_FRAMES: Final = 60
INITIAL_SP: Final = 64
COPY_END: Final = 72
CGROUP: Final = 80
REGISTERS: Final = 88
SAMPLE_BYTES: Final = 352
SECTION_SIZE: Final = 8
SECTION_TAG: Final = 12
SECTION_BYTES: Final = 16
PROBE_EVENT_BYTES: Final = 40

SAMPLE_CUT: Final = 1
SAMPLE_HINTED: Final = 2

_THREAD: Final = Struct("<II16s16s")
_MAX_CACHED_THREADS: Final = 1 << 12


class SampleDecoder:
    """Decodes samples, and reuses one `Thread` for all samples of a thread."""

    def __init__(self) -> None:
        self.stack_bytes: i64 = 0
        self._threads: IntMap[_KnownThread] = IntMap()  # by thread id

    def decode(self, data: bytes, at: i64, limit: i64) -> Sample:
        """Decodes the record in data[at:limit]. Its stack is not copied."""
        position = at + SAMPLE_BYTES + 8 * i64(read_i32_le(data, at + KERNEL_FRAMES))
        kernel_stack = data[at + SAMPLE_BYTES : position]
        stack, sections = [], NO_SECTIONS
        while position < limit:
            address = read_i64_le(data, position)
            tag = i64(read_i32_le(data, position + SECTION_TAG))
            start = position + SECTION_BYTES
            position = start + i64(read_i32_le(data, position + SECTION_SIZE))
            self.stack_bytes += position - start
            if tag == SECTION_STACK:
                stack.append(MemoryChunk(address, data, start, position - start))
            else:
                if sections is NO_SECTIONS:
                    sections = []
                sections.append(Section(tag, data[start:position], address))
        flags = i64(read_u16_le(data, at + FLAGS))
        return Sample(
            time=read_i64_le(data, at + TIME),
            weight=read_i64_le(data, at + WEIGHT),
            thread=self._thread(data, at + PID),
            kernel_stack=kernel_stack,
            machine=i64(read_u16_le(data, at + ARCH)),
            registers=data[at + REGISTERS : at + SAMPLE_BYTES],
            stack=stack,
            sections=sections,
            initial_sp=read_i64_le(data, at + INITIAL_SP),
            cut_at=read_i64_le(data, at + COPY_END) if flags & SAMPLE_CUT else i64(0),
            top_was_learned=flags & SAMPLE_HINTED != 0,
            cgroup_id=read_i64_le(data, at + CGROUP),
        )

    def _thread(self, data: bytes, at: i64) -> Thread:
        tid = i64(read_i32_le(data, at + 4)) & 0xFFFFFFFF
        known = self._threads.get(tid)
        if known is None or not known.is_at(data, at):
            if self._threads.count == _MAX_CACHED_THREADS:
                self._threads = IntMap()
            known = _KnownThread(data[at : at + ARCH - PID])
            self._threads.put(tid, known)
        return known.thread


class _KnownThread:
    def __init__(self, identity: bytes) -> None:
        self.thread = decode_thread(identity)
        self._identity = identity

    def is_at(self, data: bytes, at: i64) -> bool:
        for offset in range(i64(0), ARCH - PID, 8):
            if read_i64_le(data, at + offset) != read_i64_le(self._identity, offset):
                return False
        return True


def decode_thread(identity: bytes) -> Thread:
    pid, tid, process_name, name = _THREAD.unpack(identity)
    return Thread(pid, tid, _text(process_name), _text(name))


def decode_probe_event(record: bytes) -> ProbeEvent:
    return ProbeEvent(
        time=read_i64_le(record, 0),
        value=read_i64_le(record, 8),
        pid=i64(read_i32_le(record, 16)),
        tid=i64(read_i32_le(record, 20)),
        kind=i64(read_i32_le(record, 24)),
        detail=i64(read_i32_le(record, 28)),
        token=read_i64_le(record, 32),
        data=record[PROBE_EVENT_BYTES:],
    )


def _text(name: bytes) -> str:
    return name.partition(b"\0")[0].decode(errors="backslashreplace")
