"""What the assembly code of Go's runtime does on x86_64 and arm64."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.arch import arm64, x86_64
from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.patterns import signed_number, word_at

Slots = tuple[tuple[int, int], ...]  # registers, and their offsets from the CFA


class ThreadLocal(NamedTuple):
    """Where a thread keeps the address of its running goroutine."""

    offset: int = 0  # from the thread pointer
    got_slot: int = 0  # or else the link address where the loader stores that offset


class GoAbi(NamedTuple):
    pushed_bytes: int  # by a call
    system_call: bytes
    # The instructions, and their target registers, that save SP before it is moved for C code.
    sp_saves: tuple[tuple[bytes, int], ...]
    # Likewise for the link register, in the stub that calls morestack.
    link_save: tuple[bytes, int] | None
    # How much of the frame is below the saved link register, at an instruction's address.
    bytes_below_link: Callable[[ReadCode, int], int]
    vfork_return_register: int  # has the return address while that is popped
    thread_local_bytes: int  # that Go itself uses
    thread_local: Callable[[ReadCode, int, int], ThreadLocal | None]  # given asmcgocall's bounds
    saved_by_crosscall: Callable[[int], Slots]  # given Go's version
    # Given asmcgocall's code: the offsets from its SP of the goroutine and of its stack depth.
    cgo_call_slots: Callable[[bytes], tuple[int, int]]
    callback_slot: int  # the offset from cgocallback's SP of the previous system stack SP


_MAX_FUNCTION_BYTES = 1024

# mov %fs:OFFSET, REG; or mov $OFFSET or SLOT(%rip), REG and then mov %fs:(REG), REG
_X86_64_LOADS = re.compile(
    rb"\x64[\x48\x4c]\x8b.\x25(....)|\x48\xc7.(....)\x64[\x48\x4c]\x8b|\x48\x8b.(....)\x64[\x48\x4c]\x8b",
    re.DOTALL,
)


def _x86_64_thread_local(read: ReadCode, start: int, end: int) -> ThreadLocal | None:
    found = _X86_64_LOADS.search(read(start, min(end - start, _MAX_FUNCTION_BYTES)))
    if found is None:
        return None
    number = signed_number(found[found.lastindex or 0])
    return ThreadLocal(got_slot=start + found.end(3) + number) if found[3] else ThreadLocal(number)


def _arm64_thread_local(read: ReadCode, start: int, end: int) -> ThreadLocal | None:
    """asmcgocall calls save_g, which has `mrs x0, tpidr_el0` and then loads the offset into x27."""
    for address in range(start, min(end, start + _MAX_FUNCTION_BYTES), 4):
        call = word_at(read, address)
        if call >> 26 == 0x25:
            callee = arm64.branch_target(address, call)
            if (position := read(callee, 32).find(b"\x40\xd0\x3b\xd5")) >= 0:
                return _arm64_offset(read, callee + position + 4)
    return None


def _arm64_offset(read: ReadCode, address: int) -> ThreadLocal:
    first, second = word_at(read, address), word_at(read, address + 4)
    if first & 0x9F000000 == 0x90000000:  # adrp, ldr
        return ThreadLocal(got_slot=arm64.loaded_slot(read, address))
    moves = [word for word in (first, second) if word & 0xDF80001F == 0xD280001B]  # movz, movk
    return ThreadLocal(sum((word >> 5 & 0xFFFF) << 16 * (word >> 21 & 3) for word in moves))


# sub sp, sp, #16; blr REG; add sp, sp, #16
_ARM64_C_CALL = re.compile(rb"\xff\x43\x00\xd1..\x3f\xd6\xff\x43\x00\x91", re.DOTALL)


def _arm64_bytes_below_link(read: ReadCode, address: int) -> int:
    """Assembly that calls C steps over the frame pointer, which Go saves below SP."""
    return 16 if _ARM64_C_CALL.search(read(address - 8, 16)) else 0


def _arm64_crosscall(version: int) -> Slots:
    record = -16 if version >= 19 else -80
    callee_saved = ((19 + n, -160 + 8 * n) for n in range(10))
    return (*callee_saved, (arm64.FP, record), (arm64.LR, record + 8))


_X86_64_PUSHED = (x86_64.RIP, x86_64.RBP, 15, 14, 13, 12, x86_64.RBX)

GO_ABIS = {
    x86_64.X86_64.elf_machine: GoAbi(
        pushed_bytes=8,
        system_call=b"\x0f\x05",
        sp_saves=(
            (b"\x49\x89\xe4", 12),
            (b"\x48\x89\xe3", x86_64.RBX),
            (b"\x48\x89\xe5", x86_64.RBP),
        ),
        link_save=None,
        bytes_below_link=lambda read, address: 0,
        vfork_return_register=12,
        thread_local_bytes=8,
        thread_local=_x86_64_thread_local,
        saved_by_crosscall=lambda _: tuple((r, -8 - 8 * n) for n, r in enumerate(_X86_64_PUSHED)),
        cgo_call_slots=lambda code: (48, 40) if b"\x48\x83\xec\x40" in code else (8, 0),
        callback_slot=0,
    ),
    arm64.ARM64.elf_machine: GoAbi(
        pushed_bytes=0,
        system_call=b"\x01\0\0\xd4",
        sp_saves=((b"\xf4\x03\x00\x91", 20),),
        link_save=(b"\xe3\x03\x1e\xaa", 3),
        bytes_below_link=_arm64_bytes_below_link,
        vfork_return_register=-1,
        thread_local_bytes=16,
        thread_local=_arm64_thread_local,
        saved_by_crosscall=_arm64_crosscall,
        cgo_call_slots=lambda _: (0, 8),
        callback_slot=16,
    ),
}
