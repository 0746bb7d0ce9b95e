"""Splits a capture into records, and encodes and decodes samples. Damage raises ValueError."""

# Compiled with mypyc.

from collections.abc import Iterable, Iterator
from struct import Struct
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import (
    SECTION_GOROUTINE,
    SECTION_HIDDEN_RETURNS,
    SECTION_MEMORY,
    SECTION_STACK,
    MemoryChunk,
    Sample,
    Section,
    Thread,
    lost_samples,
)
from ebpfprof.native import i64, read_i32_le, read_i64_le, read_u16_le
from ebpfprof.rawfile import layout

_RECORD_SIZE: Final = 1  # in layout.RECORD
_RECORD_BYTES: Final = 5

# A sample is this head, the four parts whose sizes end it, and runs of bytes. The decoder reads
# fields by their offsets, which is faster than unpacking them all.
SAMPLE: Final = Struct("<qqIIqqHBBHH")
_TIME: Final = 0
_WEIGHT: Final = 8
_PID: Final = 16
_TID: Final = 20
_INITIAL_SP: Final = 24
_CUT_AT: Final = 32
_MACHINE: Final = 40
_NAME_SIZES: Final = 42  # of the process and the thread
_REGISTERS_SIZE: Final = 44
_KERNEL_STACK_SIZE: Final = 46
_SAMPLE_BYTES: Final = 48

_RUN: Final = Struct("<qI")  # an address or a section's tag, and a size
_TAGS_BEFORE_STACK: Final = (SECTION_HIDDEN_RETURNS, SECTION_GOROUTINE)
_RUN_SIZE: Final = 8
_RUN_BYTES: Final = 12

_ADDRESS_MASK: Final = (1 << 60) - 1
_WEIGHT_LIMIT: Final = 1 << 40
_MAX_REMEMBERED_THREADS: Final = 1 << 12
_REGISTER_BYTES: Final = {n: 8 * arch.register_count for n, arch in BY_ELF_MACHINE.items()}
_INVALID: Final = "invalid sample"


def split(pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields each record's kind and content."""
    largest: i64 = layout.MAX_RECORD_BYTES
    pending: list[bytes] = []
    missing: i64 = _RECORD_BYTES  # of the next record, as far as its size is known
    for piece in pieces:
        pending.append(piece)
        missing -= len(piece)
        if missing > 0:
            continue
        data = b"".join(pending)
        at: i64 = 0
        while (missing := at + _RECORD_BYTES - i64(len(data))) <= 0:
            size = _u32(data, at + _RECORD_SIZE)
            if size > largest:
                raise ValueError("record too large")
            missing += size
            if missing > 0:
                break
            yield data[at], data[at + _RECORD_BYTES : at + _RECORD_BYTES + size]
            at += _RECORD_BYTES + size
        pending = [data[at:]]


def encode_sample(sample: Sample) -> bytes:
    thread, arch = sample.thread, BY_ELF_MACHINE.get(sample.machine)
    # The slots after this CPU's registers hold data of an earlier sample.
    registers = sample.registers[: 8 * arch.register_count] if arch else b""
    parts = [thread.process_name.encode(), thread.name.encode(), registers, sample.kernel_stack]
    head = SAMPLE.pack(
        *(sample.time, sample.weight, thread.pid, thread.tid),
        *(sample.initial_sp, sample.cut_at, sample.machine, *map(len, parts)),
    )
    before: list[tuple[int, bytes]] = []
    after: list[tuple[int, bytes]] = []
    for section in sample.sections:
        assert section.tag < SECTION_STACK or section.tag == SECTION_MEMORY, "tags end at 255"
        address = section.address if section.tag == SECTION_MEMORY else section.tag
        (before if address in _TAGS_BEFORE_STACK else after).append((address, section.data))
    stack = [(run.address, run.content()) for run in sample.stack if run.address >= SECTION_STACK]
    for address, data in (*before, *stack, *after):
        parts += [_RUN.pack(address, len(data)), data]
    return b"".join([head, *parts])


class SampleReader:
    def __init__(self) -> None:
        self.count = 0
        self._threads: dict[bytes, Thread] = {}

    def decode(self, data: bytes) -> Sample:
        sample = self._decode(data)
        self.count += 1
        return sample

    def decode_lost(self, data: bytes) -> Sample:
        sample, count = self._decode(data[layout.LOST.size :]), read_i64_le(data, 0)
        if not 0 < count < _WEIGHT_LIMIT:
            raise ValueError(_INVALID)
        return lost_samples(sample.time, sample.thread, count, sample.weight)

    def _decode(self, data: bytes) -> Sample:
        if len(data) < _SAMPLE_BYTES:
            raise ValueError(_INVALID)
        registers_at = _SAMPLE_BYTES + i64(data[_NAME_SIZES]) + i64(data[_NAME_SIZES + 1])
        kernel_stack_at = registers_at + i64(read_u16_le(data, _REGISTERS_SIZE))
        runs_at = kernel_stack_at + i64(read_u16_le(data, _KERNEL_STACK_SIZE))
        machine, weight = i64(read_u16_le(data, _MACHINE)), read_i64_le(data, _WEIGHT)
        has_registers = kernel_stack_at - registers_at >= _REGISTER_BYTES.get(machine, 0)
        has_whole_frames = (runs_at - kernel_stack_at) % 8 == 0
        if not (has_registers and has_whole_frames and 0 <= weight < _WEIGHT_LIMIT):
            raise ValueError(_INVALID)
        stack, sections = _split_runs(data, runs_at)
        return Sample(
            time=read_i64_le(data, _TIME),
            weight=weight,
            stack=stack,
            sections=sections,
            thread=self._thread(data, registers_at),
            kernel_stack=data[kernel_stack_at:runs_at],
            machine=machine,
            registers=data[registers_at:kernel_stack_at],
            initial_sp=read_i64_le(data, _INITIAL_SP) & _ADDRESS_MASK,
            cut_at=read_i64_le(data, _CUT_AT) & _ADDRESS_MASK,
        )

    def _thread(self, data: bytes, names_end: i64) -> Thread:
        identity = data[_PID:_INITIAL_SP] + data[_NAME_SIZES:names_end]
        thread = self._threads.get(identity)
        if thread is None:
            if len(self._threads) == _MAX_REMEMBERED_THREADS:
                self._threads.clear()
            between = _SAMPLE_BYTES + i64(data[_NAME_SIZES])
            names = data[_SAMPLE_BYTES:between].decode(), data[between:names_end].decode()
            thread = self._threads[identity] = Thread(_u32(data, _PID), _u32(data, _TID), *names)
        return thread


def _split_runs(data: bytes, at: i64) -> tuple[list[MemoryChunk], list[Section]]:
    """A run at a low address is a section with that tag. Its objects follow such a section."""
    stack, sections, is_stack = [], [], True
    while at + _RUN_BYTES <= len(data):
        address, start = read_i64_le(data, at) & _ADDRESS_MASK, at + _RUN_BYTES
        at = start + _u32(data, at + _RUN_SIZE)
        if address < SECTION_STACK:
            sections.append(Section(address, data[start:at]))
            is_stack = is_stack and address in _TAGS_BEFORE_STACK
        elif is_stack:
            stack.append(MemoryChunk(address, data, start, at - start))
        else:
            sections.append(Section(SECTION_MEMORY, data[start:at], address))
    if at != len(data):
        raise ValueError(_INVALID)
    return stack, sections


def _u32(data: bytes, at: i64) -> i64:
    return i64(read_i32_le(data, at)) & 0xFFFFFFFF
