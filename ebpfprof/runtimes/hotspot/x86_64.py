"""Decodes the JVM's code on x86_64."""

# Compiled with mypyc.

import re
from collections.abc import Callable
from typing import Final

from ebpfprof.arch.x86_64 import BY_ENCODING
from ebpfprof.native import i64
from ebpfprof.runtimes.hotspot import cpu
from ebpfprof.runtimes.hotspot.cpu import FrameDepth, InterpreterRange, JvmCpu, Prologue
from ebpfprof.runtimes.hotspot.memory import signed, unsigned
from ebpfprof.runtimes.hotspot.rules import CallerGuess, register, via_return_slot
from ebpfprof.runtimes.hotspot.x86_lengths import instruction_end
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor

_RAX: Final = 0
_RDX: Final = 1
_RBX: Final = 3
_RBP: Final = 6
_RSP: Final = 7
_R13: Final = 13
_RIP: Final = 16

_LONGEST_CALL: Final = 13

# push %rbp; maybe mov %rsp, %rbp; sub $N, %rsp
# Or sub $N, %rsp, whose start a jump may have replaced; mov %rbp, N-8(%rsp)
_PROLOGUE: Final = re.compile(
    rb"(?P<push>\x55)(?:\x48\x8b\xec)?(?P<rest>\x48\x83\xec.|\x48\x81\xec..\0\0)"
    rb"|(?P<all>(?:\x48\x81\xec..|\xe9....)\0\0)(?P<save>\x48\x89(?:\x6c\x24.|\xac\x24..\0\0))"
    rb"|(?P<only>\x55)\x48\x8b\xec",
    re.DOTALL,
)

# In the interpreter:
# pop %rax; lea -8(%rsp,%rcx,8), %r14 ... push %rax; push %rbp; mov %rsp, %rbp; push %r13 ...
# Then come, among others, a collector's barriers. Last is
# push $0; mov %rsp, (%rsp), or from JDK 22 on push $-9.
_ENTRY: Final = re.compile(
    rb"\x58(?P<locals>\x4c\x8d\x74\xcc\xf8.{,96}?\x50)\x55(?P<link>\x48\x8b\xec)\x41\x55"
    rb".{,2048}?(?:\x48\x89\x24\x24|\x6a\xf7|\x68\xf7\xff\xff\xff)",
    re.DOTALL,
)
# leave; maybe clear a flag; pop the return address; mov the caller's SP to %rsp ... jmp *
_EXIT: Final = re.compile(
    rb"\xc9(?:\x41\xc6\x87..\0\0\0)?(?P<pop>\x41?[\x58-\x5f])(?P<move>[\x48\x49]\x8b[\xe0-\xe7])"
    rb".{,160}?\xff[\xe0-\xe7\xa0-\xa7]",
    re.DOTALL,
)
_SAVES_BYTECODE: Final = re.compile(rb"\x4c\x89\x6d(.)", re.DOTALL)  # mov %r13, N(%rbp)

# In adapters:
# mov %rsp, %r13; sub $N, %rsp; and $-16, %rsp; and then push %rax, or mov %rax, (%rsp)
_MOVES_RETURN_ADDRESS: Final = re.compile(
    rb"(?P<keep>\x4c\x8b\xec)?(?:\x48\x83\xec.|\x48\x81\xec..\0\0)?(?:\x48\x83\xe4\xf0)?"
    rb"(?:\x50|\x48\x89\x04\x24)",
    re.DOTALL,
)
# mov %rsp, %r13, or lea 8(%rsp), %r13; mov %r13, %rsp; the jump into either kind of code
_NEXT_STEP: Final = re.compile(
    rb"\x4c\x8b\xec|\x4c\x8d\x6c\x24\x08|(?P<back>\x49\x8b\xe5)|(?P<interpret>\xff\xe1)|\x41\xff\xe3"
)


class X86Cpu(JvmCpu):
    def __init__(self) -> None:
        super().__init__(_RSP, _RBP, _RIP, 8)
        self.method_register, self.bytecode_register, self.exception_register = _RBX, _R13, _RDX
        self.call_bytes = _LONGEST_CALL
        # The call stub's native caller also needs RBX and R12 to R15.
        self.call_stub_rule = self.record_rule([_RBX, -72, 12, -80, _R13, -88, 14, -96, 15, -104])

    def prologue(self, entry: int, code: bytes) -> Prologue:
        match = _PROLOGUE.search(code)
        if match is None:
            return Prologue(entry, 0, 0, False)
        if match["all"] is not None:
            return Prologue(entry, match.end("all"), match.end(), True)
        return Prologue(entry, match.start() + 1, match.end(), False)

    def depth_from_code_ahead(self, code: bytes, frame_bytes: int) -> FrameDepth:
        popped: i64 = 0
        at: i64 = 0
        while end := instruction_end(code, at):
            if code[at] == 0x5D:  # pop %rbp
                return (popped + 8, True)
            if code[at] == 0xC3:  # ret
                return (popped, False)
            rex: i64 = 0
            if code[at] & 0xF0 == 0x40:
                rex, at = code[at], at + 1
            opcode, modrm = code[at], code[at + 1] if at + 1 < end else 0
            if _stops_scan(rex, opcode, modrm):
                break
            if (
                rex == 0x48 and opcode in (0x81, 0x83) and modrm in (0xC4, 0xEC)
            ):  # add, sub $N, %rsp
                size = signed(code, at + 2, end - at - 2)
                popped += size if modrm == 0xC4 else -size
            else:
                popped += 8 * _words_popped(opcode, modrm)
            at = end
        # `popped` is negative after the arguments of a call that does not return here.
        return (frame_bytes - 8 + max(popped, 0), True)

    def call_target(self, before: bytes, return_address: int) -> int:
        if len(before) < _LONGEST_CALL:
            return -1
        if before.startswith(b"\x49\xba") and before.endswith(b"\x41\xff\xd2"):  # through %r10
            return unsigned(before, 2, 8)
        if before[-5] == 0xE8:
            return return_address + signed(before, _LONGEST_CALL - 4, 4)
        is_indirect = (
            (before[-2] == 0xFF and before[-1] >> 3 in (0x02, 0x1A))
            or (before[-3] == 0xFF and before[-2] >> 3 == 0x0A)
            or (before[-6] == 0xFF and before[-5] >> 3 == 0x12)
        )
        return 0 if is_indirect else -1

    def is_poll(self, code: bytes, at: int) -> bool:
        """test %eax, (REG)"""
        if not 0 <= at < len(code) - 2:
            return False
        if code[at] == 0x41:
            at += 1
        return code[at] == 0x85 and code[at + 1] & 0xB8 == 0

    def branches(self, code: bytes, is_trap: Callable[[int], bool]) -> dict[int, list[int]]:
        branches: dict[int, list[int]] = {}
        has_trap_request = False
        at: i64 = 0
        while end := instruction_end(code, at):
            opcode, past = code[at], int(end)
            targets: list[int] | None = None
            if opcode & 0xF0 == 0x70:
                targets = [past, past + signed(code, past - 1, 1)]
            elif opcode == 0x0F and code[at + 1] & 0xF0 == 0x80:
                targets = [past, past + signed(code, past - 4, 4)]
            elif opcode in (0xE9, 0xEB):
                targets = [past + signed(code, at + 1, end - at - 1)]
            elif opcode in (0xC3, 0xCC, 0xF4) or _is_indirect_jump(code, at):  # ret, int3, hlt
                targets = []
            elif opcode == 0xBE:  # mov $N, %esi
                has_trap_request = True
            elif opcode == 0xE8 and has_trap_request:
                has_trap_request = False
                if is_trap(past + signed(code, past - 4, 4)):
                    targets = []
            if targets is not None:
                branches[past] = [target for target in targets if 0 <= target < len(code)]
                has_trap_request = False
            at = end
        branches.setdefault(int(at), [])
        return branches

    def entry_ranges(self, code: bytes, start: int, end: int) -> list[InterpreterRange]:
        match = _ENTRY.search(code, start, end)
        if match is None:
            return [InterpreterRange(start, end, cpu.FRAMELESS, _R13, _RAX)]
        bounds = [start, *match.span("locals"), *match.span("link"), match.end()]
        states = (cpu.CALLED, cpu.PUSHING_LOCALS, cpu.CALLED, cpu.LINKING, cpu.FILLING)
        return [
            InterpreterRange(bounds[index], bounds[index + 1], state, _R13, _RAX)
            for index, state in enumerate(states)
        ]

    def exit_ranges(self, code: bytes) -> list[InterpreterRange]:
        ranges: list[InterpreterRange] = []
        for match in _EXIT.finditer(code):
            popped, registers = (
                match.end("pop"),
                (_register_in(match["move"]), _register_in(match["pop"])),
            )
            ranges.append(InterpreterRange(match.start() + 1, popped, cpu.LEFT, *registers))
            ranges.append(InterpreterRange(popped, match.end(), cpu.RETURNING, *registers))
        return ranges

    def saved_bytecode_slots(self, code: bytes) -> list[int]:
        return [signed(offset, 0, 1) for offset in _SAVES_BYTECODE.findall(code)]

    def adapter_caller(self, ahead: bytes, cursor: FrameCursor) -> CallerGuess:
        """It moves the return address through RAX, and keeps the caller's SP in R13."""
        sp, kept = int(cursor.sp), register(cursor, _R13)
        step = _NEXT_STEP.search(ahead)
        if step is not None and step["back"]:  # it is calling the VM to patch its caller
            return via_return_slot(kept)
        if moving := _MOVES_RETURN_ADDRESS.match(ahead):
            return CallerGuess(sp if moving["keep"] else kept, 0, _RAX)
        # An interpreted caller is found by RBP, so its moved SP does not matter.
        return (
            CallerGuess(kept, sp) if step is not None and step["interpret"] else via_return_slot(sp)
        )

    def upcall_stub_rule(self, ahead: bytes) -> Rule:
        if ahead.startswith((b"\x55\x48\x8b\xec", b"\xc3")):  # push %rbp; mov %rsp, %rbp. Or ret
            return self.sized_rule(8, False)
        return (
            self.sized_rule(16, True) if ahead.startswith(b"\x48\x8b\xec") else self.record_rule([])
        )


def _stops_scan(rex: i64, opcode: i64, modrm: i64) -> bool:
    if opcode == 0xFF:
        return rex in (0, 0x41) and modrm & 0xF8 == 0xE0  # jmp *REG
    if opcode == 0x8B:
        return rex in (0x48, 0x49) and modrm & 0x38 == 0x20  # mov to %rsp
    return not rex and opcode in (0xE9, 0xEB, 0xC9, 0xCC, 0xF4)  # jmp, leave, int3, hlt


def _words_popped(opcode: i64, modrm: i64) -> i64:
    if opcode & 0xF8 == 0x58 or opcode in (0x8F, 0x9D):
        return 1
    if opcode == 0xFF:
        return -1 if modrm & 0x38 == 0x30 and modrm < 0xC0 else 0
    return -1 if opcode & 0xF8 == 0x50 or opcode in (0x68, 0x6A, 0x9C) else 0


def _is_indirect_jump(code: bytes, at: i64) -> bool:
    if code[at] & 0xF0 == 0x40:
        at += 1
    return code[at] == 0xFF and code[at + 1] & 0x38 == 0x20


def _register_in(instruction: bytes) -> int:
    is_high = len(instruction) > 1 and instruction[0] & 1
    return BY_ENCODING[(instruction[-1] & 7) + (8 if is_high else 0)]
