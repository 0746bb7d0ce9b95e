"""Finds the stacks of a blocked Go thread, as bpf/go.h does for a running thread."""

from collections.abc import Callable, Iterator
from struct import Struct, iter_unpack, unpack_from
from typing import NamedTuple

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import SECTION_GOROUTINE, Sample, Section
from ebpfprof.runtimes.go.abi import GO_ABIS

Read = Callable[[int, int], bytes]

RECORD = Struct("<7Q")  # struct goroutine

_G = Struct("<QQ32xQQQ")
_M_GOROUTINE = 184  # the offset of m.curg, which is one word further before Go 1.25
_THREAD_LOCAL_BYTES = 2048
_MAX_CANDIDATES = 16


class _GHeader(NamedTuple):
    """The first fields of a `runtime.g`, which describes a goroutine or a system stack."""

    low: int = 0
    high: int = 0
    m: int = 0
    sp: int = 0
    pc: int = 0


class GoThread(NamedTuple):
    system: _GHeader
    goroutine: _GHeader
    address: int  # of the goroutine, or 0

    def record(self) -> bytes:
        """The link register is left out: only morestack needs it, and that does not block."""
        g = self.goroutine
        return RECORD.pack(self.address, g.low, g.high, g.sp, g.pc, 0, self.system.sp)

    def stacks(self, sp: int, native_top: Callable[[int], int]) -> list[tuple[int, int]]:
        """The used part of the current stack, and then of the other, where the callers go on."""
        g, system = self.goroutine, self.system
        is_made_by_go = system.low % 2048 == 0 and (system.high - system.low).bit_count() == 1
        top = system.high if is_made_by_go else native_top(system.sp)
        if g.low <= sp < g.high:
            return [(sp, g.high), (system.sp, top)]
        return [(sp, top), (g.sp, g.high)] if g.low <= g.sp < g.high else [(sp, top)]


def find_stacks(
    read: Read, sample: Sample, sp: int, thread_pointer: int, native_top: Callable[[int], int]
) -> list[tuple[int, int]] | None:
    """Also adds the goroutine's section to the sample. None if it is not a Go thread."""
    thread = find_go_thread(read, sample, sp, thread_pointer)
    if thread is None:
        return None
    sample.sections = [*sample.sections, Section(SECTION_GOROUTINE, thread.record())]
    return thread.stacks(sp, native_top)


def find_go_thread(read: Read, sample: Sample, sp: int, thread_pointer: int) -> GoThread | None:
    if sample.machine not in GO_ABIS:
        return None
    number = BY_ELF_MACHINE[sample.machine].calling.goroutine
    (register,) = unpack_from("<Q", sample.registers, 8 * number)
    for address in _candidates(read, register, thread_pointer):
        thread = _read_thread(read, _read_g(read, address).m)
        if thread and any(g.low <= sp < g.high for g in (thread.system, thread.goroutine)):
            return thread
    return None


def _candidates(read: Read, register: int, thread_pointer: int) -> Iterator[int]:
    """Possible addresses of the running g. Its thread-local offset is unknown here, but small."""
    yield register
    data = read(thread_pointer - _THREAD_LOCAL_BYTES, 2 * _THREAD_LOCAL_BYTES)
    found = [
        (abs(8 * index - _THREAD_LOCAL_BYTES), word)
        for index, (word,) in enumerate(iter_unpack("<Q", data[: len(data) & ~7]))
        if word and _may_be_address(word)
    ]
    yield from list(dict.fromkeys(word for _, word in sorted(found)))[:_MAX_CANDIDATES]


def _read_thread(read: Read, m: int) -> GoThread | None:
    data = read(m, _M_GOROUTINE + 16) if _may_be_address(m) else b""
    if len(data) < _M_GOROUTINE + 16:
        return None
    system = _read_g(read, unpack_from("<Q", data)[0])
    if system.m != m:
        return None
    newer, older = unpack_from("<QQ", data, _M_GOROUTINE)
    goroutine = _read_g(read, older or newer)
    if goroutine.m != m:
        return GoThread(system, _GHeader(), 0)
    return GoThread(system, goroutine, older or newer)


def _read_g(read: Read, address: int) -> _GHeader:
    data = read(address, _G.size) if _may_be_address(address) else b""
    g = _GHeader(*_G.unpack(data)) if len(data) == _G.size else _GHeader()
    return g if g.low < g.high < 1 << 48 else _GHeader()


def _may_be_address(word: int) -> bool:
    return 1 << 16 <= word < 1 << 48 and word % 8 == 0
