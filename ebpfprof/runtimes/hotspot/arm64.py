"""Decodes the JVM's code on arm64."""

# Compiled with mypyc.

from collections.abc import Callable
from struct import unpack_from
from typing import Final

from ebpfprof.arch.arm64 import FP, LR, SP, adr_target, branch_target
from ebpfprof.runtimes.hotspot import cpu
from ebpfprof.runtimes.hotspot.cpu import FrameDepth, InterpreterRange, JvmCpu, Prologue
from ebpfprof.runtimes.hotspot.memory import unsigned
from ebpfprof.runtimes.hotspot.rules import CallerGuess, register, via_frame_pointer
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor

_EXPRESSION_STACK: Final = 20
_BYTECODE: Final = 22

_RETURN: Final = 0xD65F03C0
_PUSH_RECORD: Final = 0xA9BF7BFD  # stp x29, x30, [sp, #-16]!
_POP_RECORD: Final = 0xA8C17BFD  # ldp x29, x30, [sp], #16
_SET_FP: Final = 0x910003FD  # mov x29, sp
_RESET_SP: Final = 0x910003BF  # mov sp, x29
_COPY_SP: Final = 0x910003E0  # mov REG, sp
_COPY_LINK: Final = 0xAA1E03E0  # mov REG, x30
_TRAMPOLINE: Final = 0xD61F0100_58000048  # ldr x8, 8; br x8. The target follows.

# Instructions without their offset, and for pairs the mask that removes it.
_PAIR_MASK: Final = 0xFFC07FFF
_STORE_RECORD: Final = 0xA9007BFD  # stp x29, x30, [sp, #N]
_LOAD_RECORD: Final = 0xA9407BFD
_MAX_EXIT_INSTRUCTIONS: Final = 48


class Arm64Cpu(JvmCpu):
    def __init__(self) -> None:
        super().__init__(SP, FP, LR, 0)
        self.method_register, self.bytecode_register, self.exception_register = 12, _BYTECODE, 3
        self.call_bytes = 20
        # The call stub's native caller also needs x19 to x28.
        self.call_stub_rule = self.record_rule(
            [n for r in range(10) for n in (19 + r, -88 - 8 * r)]
        )

    def prologue(self, entry: int, code: bytes) -> Prologue:
        """A small frame lowers SP and then stores its record. Any other pushes that first."""
        words = _words(code)
        for index, word in enumerate(words):
            past = 4 * index + 4
            if word & _PAIR_MASK == _STORE_RECORD:
                return Prologue(entry, past - 4, past, True)
            if word == _PUSH_RECORD:
                lowers = [_writes_sp(each) for each in words[index + 1 : index + 5]]
                rest = 4 * lowers.index(True) + 4 if any(lowers) else 0
                return Prologue(entry, past, past + rest, False)
        return Prologue(entry, 0, 0, False)

    def depth_from_code_ahead(self, code: bytes, frame_bytes: int) -> FrameDepth:
        words, popped = _words(code), 0
        for word in words:
            if word & _PAIR_MASK == _LOAD_RECORD:
                return (popped + 8 * _signed_field(word, 15, 7) + 8, True)
            if word == _POP_RECORD:
                return (popped + 8, True)
            if word == _RETURN:
                return (popped - 8, False)
            change = _sp_change(word)
            if _never_continues(word) or (not change and _writes_sp(word)):
                break
            popped += change
        if words and 0 < _sp_change(words[0]) == frame_bytes:  # an epilogue that ends in a jump
            return (frame_bytes - 8, False)
        return (frame_bytes - 8 + max(popped, 0), True)

    def extra_bytes_in_call(self, read: Callable[[int, int], bytes], return_address: int) -> int:
        """A call of a native function pushes one pair."""
        return 16 if _sp_change(unsigned(read(return_address, 4), 0, 4)) == 16 else 0

    def call_target(self, before: bytes, return_address: int) -> int:
        words = _words(before)
        if len(before) < self.call_bytes:
            return -1
        call = words.pop()
        if call >> 26 == 0x25:  # bl
            return branch_target(return_address - 4, call)
        if call & 0xFFFFFC1F != 0xD63F0000:  # blr
            return -1
        number, target = call >> 5 & 31, 0
        for index, word in enumerate(words):
            if word & 31 != number or _sp_change(word):
                continue
            if word & 0x9F000000 == 0x90000000:  # adrp
                target = adr_target(return_address - len(before) + 4 * index, word)
            elif word & 0xFFC003E0 == 0x91000000 | number << 5 and target:  # add
                target += word >> 10 & 0xFFF
            elif word & 0xDF800000 == 0xD2800000:  # movz, movk
                target = (target if word >> 29 & 1 else 0) | (word >> 5 & 0xFFFF) << 16 * (
                    word >> 21 & 3
                )
            else:
                target = 0
        return target

    def trampoline_target(self, read: Callable[[int, int], bytes], address: int) -> int:
        code = read(address, 16)
        return unsigned(code, 8, 8) if unsigned(code, 0, 8) == _TRAMPOLINE else address

    def is_poll(self, code: bytes, at: int) -> bool:
        """ldr wzr, [REG]"""
        return at >= 0 and unsigned(code, at, 4) & 0xFFFFFC1F == 0xB940001F

    def branches(self, code: bytes, is_trap: Callable[[int], bool]) -> dict[int, list[int]]:
        branches: dict[int, list[int]] = {}
        has_trap_request, past = False, 0
        for word in _words(code):
            at, past = past, past + 4
            targets: list[int] | None = None
            if word >> 26 == 0x05:  # b
                targets = [branch_target(at, word)]
            elif word >> 24 == 0x54 or word >> 25 & 0x3F == 0x1A:  # b.cond, cbz, cbnz
                targets = [past, at + 4 * _signed_field(word, 5, 19)]
            elif word >> 25 & 0x3F == 0x1B:  # tbz, tbnz
                targets = [past, at + 4 * _signed_field(word, 5, 14)]
            elif _never_continues(word):
                targets = []
            elif word & 0xFF80001F == 0x12800001 or word & 0xFF8003FF == 0x320003E1:  # mov w1, #-N
                has_trap_request = True
            elif word >> 26 == 0x25 and has_trap_request:
                has_trap_request = False
                if is_trap(branch_target(at, word)):
                    targets = []
            if targets is not None:
                branches[past] = [target for target in targets if 0 <= target < len(code)]
                has_trap_request = False
        branches.setdefault(past, [])
        return branches

    def entry_ranges(self, code: bytes, start: int, end: int) -> list[InterpreterRange]:
        """The frame is filled before FP is set. Last is stp xzr, CALLERS_SP, [sp, #N]."""
        linked, frameless = 0, [InterpreterRange(start, end, cpu.FRAMELESS, SP, LR)]
        for index, word in enumerate(_words(code[start:end])):
            past = start + 4 * index + 4
            if word & 0xFFC003FF == _SET_FP and word != _SET_FP:  # add x29, sp, #N
                linked = linked or past
            elif word & ~31 == _COPY_LINK:  # an intrinsic keeps it there while it calls a stub
                frameless = [
                    InterpreterRange(start, past, cpu.FRAMELESS, SP, LR),
                    InterpreterRange(past, end, cpu.FRAMELESS, SP, word & 31),
                ]
            elif linked and word & 0xFFC003FF == 0xA90003FF:
                kept = word >> 10 & 31
                return [
                    InterpreterRange(start, linked, cpu.PUSHING_LOCALS, kept, LR),
                    InterpreterRange(linked, past, cpu.LINKED, kept, LR),
                ]
        return frameless

    def exit_ranges(self, code: bytes) -> list[InterpreterRange]:
        """mov sp, x29; the pop of the record; the caller's SP is moved to SP ... ret or br"""
        ranges: list[InterpreterRange] = []
        leave, at = (_POP_RECORD << 32 | _RESET_SP).to_bytes(8, "little"), 0
        while (at := code.find(leave, at) + 8) >= 8:
            words = _words(code[at : at + 4 * _MAX_EXIT_INSTRUCTIONS])
            ends = [_never_continues(word) for word in words]
            words = words[: ends.index(True) + 1] if any(ends) else words
            sources = [
                word >> 5 & 31 for word in words if _writes_sp(word) and not _sp_change(word)
            ]
            if sources and sources[0] != FP:
                ranges.append(InterpreterRange(at - 4, at, cpu.LEAVING, sources[0], LR))
                ranges.append(
                    InterpreterRange(at, at + 4 * len(words), cpu.RETURNING, sources[0], LR)
                )
        return ranges

    def saved_bytecode_slots(self, code: bytes) -> list[int]:
        store = 0xF8000000 | FP << 5 | _BYTECODE  # stur x22, [x29, #N]
        return [_signed_field(word, 12, 9) for word in _words(code) if word & 0xFFE00FFF == store]

    def adapter_caller(self, ahead: bytes, cursor: FrameCursor) -> CallerGuess:
        """The way into the interpreter keeps the caller's SP in a register, and then lowers SP."""
        sp = int(cursor.sp)
        if not cursor.is_interrupted:  # it is calling the VM to patch its caller
            return via_frame_pointer(register(cursor, FP))
        enters_interpreter = False
        for word in _words(ahead):
            if word in (_SET_FP, _POP_RECORD):
                return via_frame_pointer(sp)
            if word == _RESET_SP:
                return via_frame_pointer(register(cursor, FP))
            if word in (_PUSH_RECORD, _COPY_SP | 13, _COPY_SP | 19) or _never_continues(word):
                break
            enters_interpreter |= word == _COPY_SP | _EXPRESSION_STACK
        # The register is x13 up to JDK 19, and x19 from then on. The nearer one above SP is it.
        kept = [each for each in (register(cursor, 13), register(cursor, 19)) if each >= sp]
        return CallerGuess(min(kept) if enters_interpreter and kept else sp, 0, LR)

    def upcall_stub_rule(self, ahead: bytes) -> Rule:
        word = unsigned(ahead, 0, 4)
        if word in (_PUSH_RECORD, _RETURN):
            return self.sized_rule(0, False)
        return self.sized_rule(16, True) if word == _SET_FP else self.record_rule([])


def _words(code: bytes) -> list[int]:
    return list(unpack_from(f"<{len(code) // 4}I", code))


def _signed_field(word: int, lowest: int, bits: int) -> int:
    value = word >> lowest & (1 << bits) - 1
    return value - (value >> bits - 1 << bits)


def _never_continues(word: int) -> bool:
    """b, br, ret, or a stop: brk, hlt, dcps."""
    is_stop = word >> 24 == 0xD4 and word >> 21 & 7 != 0
    return word >> 26 == 0x05 or word & 0xFFBFFC1F == 0xD61F0000 or is_stop


def _writes_sp(word: int) -> bool:
    """add or sub, of an immediate or an extended register, or `and` with an immediate."""
    is_sum = word & 0xBF800000 == 0x91000000 or word & 0xBFE00000 == 0x8B200000
    return word & 31 == SP and (is_sum or word & 0xFF800000 == 0x92000000)


def _sp_change(word: int) -> int:
    """The constant that an instruction adds to SP."""
    if word >> 5 & 31 != SP:
        return 0
    if word & 0xBF80001F == 0x9100001F:  # add, sub
        size = (word >> 10 & 0xFFF) << 12 * (word >> 22 & 1)
        return -size if word >> 30 & 1 else size
    if word & 0x3A800000 == 0x28800000:  # ldp, stp, with write-back
        scale = 2 + (word >> 30 if word >> 26 & 1 else word >> 31)
        return _signed_field(word, 15, 7) << scale
    if word & 0x3B200400 == 0x38000400:  # ldr, str, with write-back
        return _signed_field(word, 12, 9)
    if word & 0xBFBF2000 == 0x0C9F2000:  # ld1, st1, with write-back
        count = {0x2: 4, 0x6: 3, 0xA: 2, 0x7: 1}.get(word >> 12 & 15, 0)
        return count * (16 if word >> 30 else 8)
    return 0
