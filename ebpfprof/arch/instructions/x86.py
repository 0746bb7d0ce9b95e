"""Decodes x86_64 and i386, from capstone's Intel syntax."""

# Compiled with mypyc.

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from ebpfprof.arch import i386, x86_64
from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions import libcapstone
from ebpfprof.arch.instructions.disassembler import KNOWN_ENCODINGS, Disassembler, branch_target
from ebpfprof.arch.instructions.effects import (
    OTHER,
    ZERO,
    Assign,
    Combine,
    Convention,
    Decoder,
    Effect,
    Flow,
    Instruction,
    Load,
    Store,
    clobber,
    matches_backward,
)

_I386 = Convention(i386.I386, (i386.EBX, i386.EBP, i386.ESI, i386.EDI), call_sizes=(5, 7))
_X86_64 = Convention(x86_64.X86_64, (x86_64.RBX, x86_64.RBP, 12, 13, 14, 15), call_sizes=(5,))

_LONGEST_INSTRUCTION = 15
_COMMON_SIZES = (3, 2, 4, 1, 5, 7, 6, 8)
_MEMORY = re.compile(r"(?:\w+ ptr )?\[(\w+)(?: ([+-]) (\d\w*))?\]")
_READS_ONLY = re.compile(r"cmp|test|bt|i?div|mul|nop|out|wr\w+")
_TRAPS = frozenset(("hlt", "ud0", "ud1", "ud2", "int3", "retf", "iretd", "iretq", "ljmp"))
_PC_THUNK = re.compile(rb"\x8b([\x04\x0c\x14\x1c\x2c\x34\x3c])\x24\xc3")  # mov (%esp), REG; ret
_DIRECT_TRANSFER = re.compile(r"(j\w+|call|loop\w*|xbegin) \d\w*")
_VSYSCALL = "dword ptr gs:[0x10]"
_SELF_ASSIGNMENT = re.compile(r"(\w+), (\1|\[\1( \+ eiz)?\])")
_THROUGH_GOT = re.compile(r"\w+ ptr \[(rip [+-] |ebx [+-] )?\d\w*\]")

# Arguments are pushed too, so a prologue must also follow the end of a function.
_AFTER_AN_ENDING = (
    rb"(?:(?<=[\xc3\x90\xcc\x00\xf4])|(?<=[\xe8\xe9]....)|(?<=[\xeb\x70-\x7f].)|(?<=\x0f\x0b)"
    rb"|(?<=\xff[\xe0-\xe7]))"
)
# endbr; a push of a callee-saved register, or of rax to align; sub $N, SP; a call for the PC
_OPENING = (
    rb"(?=\xf3\x0f\x1e[\xfa\xfb]|[\x50\x53\x55-\x57]|[\x81\x83]\xec"
    rb"|\xe8....[\x05\x81])"
)
# gcc's realignment in both widths; sub $N, %rsp; a push of r12 to r15
_DISTINCTIVE_OPENING = (
    rb"(?=\x8d\x4c\x24\x04\x83\xe4|\x4c\x8d\x54\x24\x08\x48\x83\xe4|\x48[\x81\x83]\xec"
    rb"|\x41[\x54-\x57])"
)
_PROLOGUE = re.compile(_OPENING + _AFTER_AN_ENDING + b"|" + _DISTINCTIVE_OPENING, re.DOTALL)


def _parts_of(name: str) -> list[str]:
    """The names under which all or some of a register is written."""
    if name[1].isdigit():
        return [name, f"{name}d", f"{name}w", f"{name}b"]
    short = name[1:]
    return [name, f"e{short}", short, f"{short.rstrip('x')}l", f"{short[0]}h"]


class _X86Decoder:
    def __init__(self, convention: Convention, names: tuple[str, ...], mode: int) -> None:
        self.convention = convention
        self._disassembler = Disassembler(libcapstone.X86, mode, _COMMON_SIZES)
        self._effects_of = lru_cache(KNOWN_ENCODINGS)(self._effects)
        self._whole = {name: number for number, name in enumerate(names)}
        self._parts = {part: self._whole[name] for name in names for part in _parts_of(name)}

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        return matches_backward(_PROLOGUE, read, start, end, 1)

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        code = read(address, _LONGEST_INSTRUCTION)
        if (found := self._disassembler.first_in(code)) is None:
            return None
        size, prefixed, text = found
        name = prefixed.rpartition(" ")[2]
        is_direct = text[:1].isdigit() and _DIRECT_TRANSFER.fullmatch(f"{name} {text}")
        targets = (branch_target(text, address),) if is_direct else ()
        return self._classify(read, address + size, name, text, targets)

    def _classify(
        self, read: ReadCode, end: int, name: str, text: str, targets: tuple[int, ...]
    ) -> Instruction:
        if name == "call" and text == _VSYSCALL:
            return Instruction(end, (clobber(0),), Flow.HELPER_CALL)
        if name == "call":
            return self._call(read, end, targets)
        if name == "ret":
            instruction = Instruction(end, flow=Flow.RETURN)
            instruction.popped_arguments = int(text or "0", 0)
            return instruction
        if targets:
            return Instruction(end, (), Flow.JUMP, targets, None if name == "jmp" else end)
        if name == "jmp":
            is_tail_call = _THROUGH_GOT.fullmatch(text) is not None
            return Instruction(end, flow=Flow.TAIL_CALL if is_tail_call else Flow.COMPUTED_JUMP)
        if name in _TRAPS:
            return Instruction(end, flow=Flow.TRAP)
        if name == "nop" or (name == "lea" and _SELF_ASSIGNMENT.fullmatch(text)):
            return Instruction(end, flow=Flow.PADDING)
        return Instruction(end, self._effects_of(name, text))

    def _call(self, read: ReadCode, end: int, targets: tuple[int, ...]) -> Instruction:
        # i386 has two ways to read its PC, and neither is a real call.
        if targets == (end,):
            return Instruction(end, self._push(OTHER))
        if targets and self.convention is _I386 and (thunk := _PC_THUNK.match(read(targets[0], 4))):
            return Instruction(end, (clobber(thunk[1][0] >> 3),), Flow.HELPER_CALL)
        return Instruction(end, (), Flow.CALL, targets)

    def _effects(self, name: str, text: str) -> tuple[Effect, ...]:
        operands = text.split(", ")
        first = operands[0]
        scratch = self.convention.return_register  # unused until a return
        if name in ("push", "pushfd", "pushfq"):
            if slot := self._memory(first):
                return (Load(scratch, *slot), *self._push(scratch))
            return self._push(self._whole.get(first, OTHER))
        if name in ("pop", "popfd", "popfq"):
            if slot := self._memory(first):
                return (*self._pop(scratch), Store(scratch, *slot))
            return self._pop(self._whole.get(first, OTHER))
        if name == "leave":
            [frame_pointer] = self.convention.frame_pointers
            return (Assign(self.convention.sp, frame_pointer), *self._pop(frame_pointer))
        if name in ("enter", "pushal", "popal"):
            return (clobber(self.convention.sp),)
        if name in ("syscall", "int"):
            return (clobber(0),)
        if name == "xchg" and all(each in self._whole for each in operands):
            left, right = (self._whole[each] for each in operands)
            return Assign(scratch, left), Assign(left, right), Assign(right, scratch)
        if len(operands) == 2 and (effect := self._move_or_add(name, *operands)):
            return (effect,)
        written = operands if name in ("xchg", "xadd") else operands[:1]
        if _READS_ONLY.fullmatch(name) or (name == "imul" and len(operands) == 1):
            return ()
        return tuple(clobber(self._parts[each]) for each in written if each in self._parts)

    def _move_or_add(self, name: str, first: str, second: str) -> Effect | None:
        target, source = self._whole.get(first), self._whole.get(second)
        if target is None:
            slot = self._memory(first) if name == "mov" and source is not None else None
            return Store(source, *slot) if slot and source is not None else None
        number = int(second, 0) if second[0] in "-0123456789" else None
        if name in ("add", "sub"):
            sign = 1 if name == "add" else -1
            if number is not None:
                return Assign(target, target, sign * number)
            return None if source is None else Combine(target, target, source, sign)
        if name in ("mov", "lea") and (slot := self._memory(second)):
            return Load(target, *slot) if name == "mov" else Assign(target, *slot)
        if name == "mov" and number is not None:
            return Assign(target, ZERO, number)
        return Assign(target, source) if name == "mov" and source is not None else None

    def _memory(self, operand: str) -> tuple[int, int] | None:
        match = _MEMORY.fullmatch(operand)
        if match is None or match[1] not in self._whole:
            return None
        return self._whole[match[1]], int(match[2] + match[3], 0) if match[2] else 0

    def _push(self, register: int) -> tuple[Effect, ...]:
        sp, word = self.convention.sp, self.convention.word_size
        return Store(register, sp, -word), Assign(sp, sp, -word)

    def _pop(self, register: int) -> tuple[Effect, ...]:
        sp, word = self.convention.sp, self.convention.word_size
        return Load(register, sp, 0), Assign(sp, sp, word)


@cache
def decoder(word_size: int) -> Decoder:
    if word_size == 4:
        return _X86Decoder(_I386, i386.I386.register_names[: i386.EIP], libcapstone.MODE_32)
    return _X86Decoder(_X86_64, x86_64.X86_64.register_names[: x86_64.RIP], libcapstone.MODE_64)
