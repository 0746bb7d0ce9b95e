"""The stacks of a blocked thread of Go's, found as bpf/go.h finds those of a running one."""

from collections.abc import Callable, Iterator
from struct import Struct, iter_unpack, unpack_from
from typing import NamedTuple

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import Sample

Read = Callable[[int, int], bytes]

RECORD = Struct("<7Q")  # struct goroutine

_G = Struct("<QQ32xQQQ")
_M_GOROUTINE = 184  # a word further before Go 1.25
_THREAD_LOCAL_BYTES = 2048
_MAX_CANDIDATES = 16


class _Stack(NamedTuple):
    """The start of a g."""

    low: int = 0
    high: int = 0
    m: int = 0
    sp: int = 0
    pc: int = 0


class GoThread(NamedTuple):
    system: _Stack
    goroutine: _Stack
    address: int  # of the goroutine, or 0

    def record(self) -> bytes:
        """Nothing blocks below morestack with a goroutine, so the link register is not needed."""
        g = self.goroutine
        return RECORD.pack(self.address, g.low, g.high, g.sp, g.pc, 0, self.system.sp)

    def stacks(self, sp: int, native_top: Callable[[int], int]) -> list[tuple[int, int]]:
        """What is in use, from where the thread is. A callback's callers are on the other."""
        g, system = self.goroutine, self.system
        is_gos_own = system.low % 2048 == 0 and (system.high - system.low).bit_count() == 1
        top = system.high if is_gos_own else native_top(system.sp)
        if g.low <= sp < g.high:
            return [(sp, g.high), (system.sp, top)]
        return [(sp, top), (g.sp, g.high)] if g.low <= g.sp < g.high else [(sp, top)]


def find_go_thread(read: Read, sample: Sample, sp: int, thread_pointer: int) -> GoThread | None:
    arch = BY_ELF_MACHINE.get(sample.machine)
    if arch is None or not arch.go_keeps_frame_pointers:
        return None
    (register,) = unpack_from("<Q", sample.registers, 8 * arch.calling.goroutine)
    for address in _candidates(read, register, thread_pointer):
        thread = _thread_of(read, _g_at(read, address).m)
        if thread and any(g.low <= sp < g.high for g in (thread.system, thread.goroutine)):
            return thread
    return None


def _candidates(read: Read, register: int, thread_pointer: int) -> Iterator[int]:
    """Nobody has yet told us where among the thread's own data Go keeps it. It is near."""
    yield register
    data = read(thread_pointer - _THREAD_LOCAL_BYTES, 2 * _THREAD_LOCAL_BYTES)
    found = [
        (abs(8 * index - _THREAD_LOCAL_BYTES), word)
        for index, (word,) in enumerate(iter_unpack("<Q", data[: len(data) & ~7]))
        if word and _may_be_address(word)
    ]
    yield from list(dict.fromkeys(word for _, word in sorted(found)))[:_MAX_CANDIDATES]


def _thread_of(read: Read, m: int) -> GoThread | None:
    data = read(m, _M_GOROUTINE + 16) if _may_be_address(m) else b""
    if len(data) < _M_GOROUTINE + 16:
        return None
    system = _g_at(read, unpack_from("<Q", data)[0])
    if system.m != m:
        return None
    newer, older = unpack_from("<QQ", data, _M_GOROUTINE)
    goroutine = _g_at(read, older or newer)
    if goroutine.m != m:
        return GoThread(system, _Stack(), 0)
    return GoThread(system, goroutine, older or newer)


def _g_at(read: Read, address: int) -> _Stack:
    data = read(address, _G.size) if _may_be_address(address) else b""
    g = _Stack(*_G.unpack(data)) if len(data) == _G.size else _Stack()
    return g if g.low < g.high < 1 << 48 else _Stack()


def _may_be_address(word: int) -> bool:
    return 1 << 16 <= word < 1 << 48 and word % 8 == 0
