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
    address: int = 0

    def contains(self, sp: int) -> bool:
        return self.low <= sp < self.high


def find_stacks(
    read: Read, sample: Sample, sp: int, thread_pointer: int, native_top: Callable[[int], int]
) -> list[tuple[int, int]] | None:
    """The used part of the current stack, and then of the other, where the callers continue.

    Also adds the goroutine's section to the sample. None if it is not a Go thread.
    """
    if sample.machine not in GO_ABIS:
        return None
    number = BY_ELF_MACHINE[sample.machine].calling.goroutine
    (register,) = unpack_from("<Q", sample.registers, 8 * number)
    for candidate in _candidates(read, register, thread_pointer):
        system, g = _read_thread(read, _read_g(read, candidate).m)
        if system.contains(sp) or g.contains(sp):
            break
    else:
        return None
    # The link register is left out: only morestack needs it, and that does not block.
    record = RECORD.pack(g.address, g.low, g.high, g.sp, g.pc, 0, system.sp)
    sample.sections = [*sample.sections, Section(SECTION_GOROUTINE, record)]
    is_made_by_go = system.low % 2048 == 0 and (system.high - system.low).bit_count() == 1
    top = system.high if is_made_by_go else native_top(system.sp)
    if g.contains(sp):
        return [(sp, g.high), (system.sp, top)]
    return [(sp, top), (g.sp, g.high)] if g.contains(g.sp) else [(sp, top)]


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


def _read_thread(read: Read, m: int) -> tuple[_GHeader, _GHeader]:
    """The system stack and the goroutine of a `runtime.m`. Each is empty if there is none."""
    data = read(m, _M_GOROUTINE + 16) if _may_be_address(m) else b""
    if (
        len(data) < _M_GOROUTINE + 16
        or (system := _read_g(read, unpack_from("<Q", data)[0])).m != m
    ):
        return _GHeader(), _GHeader()
    newer, older = unpack_from("<QQ", data, _M_GOROUTINE)
    goroutine = _read_g(read, older or newer)
    return system, goroutine if goroutine.m == m else _GHeader()


def _read_g(read: Read, address: int) -> _GHeader:
    data = read(address, _G.size) if _may_be_address(address) else b""
    g = _GHeader._make([*_G.unpack(data), address]) if len(data) == _G.size else _GHeader()
    return g if g.low < g.high < 1 << 48 else _GHeader()


def _may_be_address(word: int) -> bool:
    return 1 << 16 <= word < 1 << 48 and word % 8 == 0
