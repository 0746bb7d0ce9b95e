"""riscv64, with compressed instructions."""

import re
from collections.abc import Iterator

import capstone

from ebpfprof.arch.descriptor import ReadCode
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
    aligned_matches,
    clobber,
)

_RA, _SP, _FP = 1, 2, 8
_NAMES = (
    "zero ra sp gp tp t0 t1 t2 s0 s1 a0 a1 a2 a3 a4 a5 a6 a7 "
    "s2 s3 s4 s5 s6 s7 s8 s9 s10 s11 t3 t4 t5 t6"
)
_REGISTERS = {name: number for number, name in enumerate(_NAMES.split())} | {"zero": ZERO}

_BRANCH = re.compile(r"b(eq|ne|lt|ge|gt|le)[uz]?")
_NARROW_STORE = re.compile(r"s[bhw](sp)?")
_ADD_IMMEDIATE = frozenset(("addi", "addiw", "addi16sp", "addi4spn"))
_AUIPC, _JALR = 0x17, 0x67
# Bit manipulation, vectors and their loads and stores, which capstone 5 does not know.
_OPCODES_THAT_WRITE_RD = frozenset((0x13, 0x1B, 0x33, 0x3B))
_VECTOR_OPCODES = frozenset((0x07, 0x27, 0x57))

# c.addi sp, -N; c.addi16sp sp, -N; addi sp, sp, -N; and for large frames c.lui or lui t0, -N
_PROLOGUE = re.compile(
    rb"(?=[\x01-\x7d][\x11\x71]|\x13\x01.[\x80-\xff]|[\x81-\xfd]\x72|\xb7..\xff)", re.DOTALL
)


def _signed(number: int, bits: int) -> int:
    return number - (number >> (bits - 1) << bits)


def _effects(name: str, operands: list[str]) -> tuple[Effect, ...]:
    target = _REGISTERS.get(operands[0])
    if target is None or _NARROW_STORE.fullmatch(name):
        return ()
    last = operands[-1]
    if name in ("ld", "ldsp", "sd", "sdsp"):
        offset, _, base = last.rstrip(")").partition("(")
        kind = Load if name.startswith("l") else Store
        return (kind(target, _REGISTERS[base], int(offset or "0", 0)),)
    # A compressed instruction names its target and first source only once.
    source = _REGISTERS.get(operands[-2], OTHER) if len(operands) > 1 else OTHER
    if name in _ADD_IMMEDIATE:
        return (Assign(target, source, int(last, 0)),)
    if name in ("add", "sub"):
        return (Combine(target, source, _REGISTERS[last], 1 if name == "add" else -1),)
    if name == "mv":
        return (Assign(target, _REGISTERS[last]),)
    if name == "li":
        return (Assign(target, ZERO, int(last, 0)),)
    if name == "lui":
        return (Assign(target, ZERO, _signed(int(last, 0), 20) << 12),)
    return (clobber(target),)


def _transfer(end: int, link: int, target: int) -> Instruction:
    if link == 0:
        return Instruction(end, (), Flow.JUMP, (target,))
    # Any other link register is for millicode, which changes the frame on its caller's behalf.
    return Instruction(end, (), Flow.CALL if link == _RA else Flow.TRAP, (target,))


def _far_target(read: ReadCode, address: int, jalr: int) -> int | None:
    """Where a jalr leads, if an auipc has just set its register."""
    auipc = int.from_bytes(read(address - 4, 4), "little")
    if auipc & 0xFFF != (jalr >> 15 & 31) << 7 | _AUIPC:
        return None
    return address - 4 + _signed(auipc & ~0xFFF, 32) + _signed(jalr >> 20, 12)


def _classify(address: int, end: int, name: str, operands: list[str]) -> Instruction:
    if name in ("j", "jal"):
        link = _REGISTERS.get(operands[0], _RA if name == "jal" else 0)
        return _transfer(end, link, address + int(operands[-1], 0))
    if _BRANCH.fullmatch(name):
        return Instruction(end, (), Flow.JUMP, (address + int(operands[-1], 0),), end)
    if name == "ret" or (name == "jr" and operands == ["ra"]):
        return Instruction(end, flow=Flow.RETURN)
    if name == "jr" or (name == "jalr" and operands[0] == "zero"):
        return Instruction(end, flow=Flow.COMPUTED_JUMP)
    if name == "jalr":
        is_plt_stub = operands[:2] == ["t1", "t3"]
        return Instruction(end, flow=Flow.TAIL_CALL if is_plt_stub else Flow.CALL)
    if name in ("ebreak", "unimp"):
        return Instruction(end, flow=Flow.TRAP)
    if name == "nop":
        return Instruction(end, flow=Flow.PADDING)
    return Instruction(end, _effects(name, operands))


class _Riscv64:
    convention = Convention(
        word_size=8,
        sp=_SP,
        return_register=_RA,
        callee_saved=(8, 9, *range(18, 28)),
        frame_pointers=(_FP,),
        call_sizes=(4,),
        stack_alignment=16,
    )

    def __init__(self) -> None:
        mode = capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCVC
        self._capstone = capstone.Cs(capstone.CS_ARCH_RISCV, mode)

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        code = read(address, 4)
        word = int.from_bytes(code, "little")
        opcode, rd = word & 0x7F, word >> 7 & 31
        if opcode == _JALR and (target := _far_target(read, address, word)) is not None:
            return _transfer(address + 4, rd, target)
        for _, size, name, text in self._capstone.disasm_lite(code, address, 1):
            return _classify(address, address + size, name.removeprefix("c."), text.split(", "))
        if opcode in _OPCODES_THAT_WRITE_RD:
            return Instruction(address + 4, (clobber(rd),))
        return Instruction(address + 4) if opcode in _VECTOR_OPCODES else None

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        return reversed(aligned_matches(_PROLOGUE, read, start, end, 2))


def decoder(word_size: int) -> Decoder:
    return _Riscv64()
