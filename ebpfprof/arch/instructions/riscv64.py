"""Decodes riscv64, including compressed instructions."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions import libcapstone
from ebpfprof.arch.instructions.disassembler import KNOWN_ENCODINGS, Disassembler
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
    signed,
)
from ebpfprof.arch.riscv64 import RA, RISCV64, SP

_T0 = 5
_REGISTERS = {names.split()[0]: n for n, names in enumerate(RISCV64.register_names[:32])}
_REGISTERS["zero"] = ZERO

_MODE = libcapstone.MODE_RISCV64 | libcapstone.MODE_RISCVC
_DISASSEMBLER = Disassembler(libcapstone.RISCV, _MODE, sizes=(2, 4))

_BRANCH = re.compile(r"b(eq|ne|lt|ge|gt|le)[uz]?")
_NARROW_STORE = re.compile(r"s[bhw](sp)?")
_ADD_IMMEDIATE = frozenset(("addi", "addiw", "addi16sp", "addi4spn"))
_AUIPC, _JALR = 0x17, 0x67
_LONGEST_MILLICODE = 32
_LONGEST_PROLOGUE = 24
_MILLICODE_RETURN = (clobber(RA),)  # leaves a frame in place, so it does not show a caller
# Bit manipulation, vectors and their loads and stores, which capstone 5 does not know.
_OPCODES_THAT_WRITE_RD = frozenset((0x13, 0x1B, 0x33, 0x3B))
_VECTOR_OPCODES = frozenset((0x07, 0x27, 0x57))

# c.addi sp, -N; c.addi16sp sp, -N; addi sp, sp, -N; and for large frames c.lui or lui t0, -N;
# with -msave-restore, jal or jalr t0
_PROLOGUE = re.compile(
    rb"(?=[\x01-\x7d][\x11\x71]|\x13\x01.[\x80-\xff]|[\x81-\xfd]\x72|\xb7..\xff"
    rb"|[\xef\xe7][\x02\x12\x22\x32\x42\x52\x62\x72\x82\x92\xa2\xb2\xc2\xd2\xe2\xf2])",
    re.DOTALL,
)


@lru_cache(KNOWN_ENCODINGS)
def _effects(name: str, text: str) -> tuple[Effect, ...]:
    operands = text.split(", ")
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
        return (Assign(target, ZERO, signed(int(last, 0), 20) << 12),)
    return (clobber(target),)


def _transfer(end: int, link: int, target: int) -> Instruction:
    if link == 0:
        return Instruction(end, (), Flow.JUMP, (target,))
    flow = {RA: Flow.CALL, _T0: Flow.HELPER_CALL}.get(link, Flow.TRAP)
    return Instruction(end, (), flow, (target,))


def _far_target(read: ReadCode, address: int, jalr: int) -> int | None:
    """Where a jalr leads, if an auipc has just set its register."""
    auipc = int.from_bytes(read(address - 4, 4), "little")
    if auipc & 0xFFF != (jalr >> 15 & 31) << 7 | _AUIPC:
        return None
    return address - 4 + signed(auipc & ~0xFFF, 32) + signed(jalr >> 20, 12)


def _classify(address: int, end: int, name: str, text: str) -> Instruction:
    operands = text.split(", ")
    if name in ("j", "jal"):
        link = _REGISTERS.get(operands[0], RA if name == "jal" else 0)
        return _transfer(end, link, address + int(operands[-1], 0))
    if _BRANCH.fullmatch(name):
        return Instruction(end, (), Flow.JUMP, (address + int(operands[-1], 0),), end)
    if name == "ret" or (name == "jr" and operands == ["ra"]):
        return Instruction(end, flow=Flow.RETURN)
    if name == "jr" and operands == ["t0"]:
        return Instruction(end, _MILLICODE_RETURN, Flow.RETURN)
    if name == "jr" or (name == "jalr" and operands[0] == "zero"):
        return Instruction(end, flow=Flow.COMPUTED_JUMP)
    if name == "jalr":
        is_plt_stub = operands[:2] == ["t1", "t3"]
        return Instruction(end, flow=Flow.TAIL_CALL if is_plt_stub else Flow.CALL)
    if name in ("ebreak", "unimp"):
        return Instruction(end, flow=Flow.TRAP)
    if name == "nop":
        return Instruction(end, flow=Flow.PADDING)
    return Instruction(end, _effects(name, text))


def _decode(read: ReadCode, address: int) -> Instruction | None:
    code = read(address, 4)
    word = int.from_bytes(code, "little")
    opcode, rd = word & 0x7F, word >> 7 & 31
    if opcode == _JALR and (target := _far_target(read, address, word)) is not None:
        return _transfer(address + 4, rd, target)
    if found := _DISASSEMBLER.first_in(code):
        size, name, text = found
        return _classify(address, address + size, name.removeprefix("c."), text)
    if opcode in _OPCODES_THAT_WRITE_RD:
        return Instruction(address + 4, (clobber(rd),))
    return Instruction(address + 4) if opcode in _VECTOR_OPCODES else None


def _with_millicode(read: ReadCode, call: Instruction) -> Instruction:
    """Millicode builds its caller's frame, so its effects count as the call's."""
    address, effects = call.targets[0], [clobber(_T0)]
    for _ in range(_LONGEST_MILLICODE):
        step = _decode(read, address)
        if step is None or step.bypass is not None:
            break
        if step.effects is _MILLICODE_RETURN:
            return Instruction(call.end, tuple(effects), Flow.HELPER_CALL)
        if step.flow not in (Flow.NEXT, Flow.JUMP):
            break
        effects += step.effects
        address = step.targets[0] if step.targets else step.end
    return Instruction(call.end, flow=Flow.TRAP)


class _Riscv64Decoder:
    convention = Convention(RISCV64, callee_saved=(8, 9, *range(18, 28)))

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        instruction = _decode(read, address)
        if instruction is not None and instruction.flow is Flow.HELPER_CALL:
            return _with_millicode(read, instruction)
        return instruction

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        found = matches_backward(_PROLOGUE, read, start, end, 2)
        return (address for address in found if self._soon_moves_sp(read, address))

    def _soon_moves_sp(self, read: ReadCode, address: int) -> bool:
        """The pattern also matches constants, and the second halves of instructions."""
        for _ in range(_LONGEST_PROLOGUE):
            instruction = self.decode(read, address)
            if instruction is None or instruction.flow not in (Flow.NEXT, Flow.HELPER_CALL):
                break
            if any(
                not isinstance(each, Store) and each.target == SP for each in instruction.effects
            ):
                return True
            address = instruction.end
        return False


def decoder(word_size: int) -> Decoder:
    return _Riscv64Decoder()
