"""Decodes 32-bit ARM and Thumb. Every address that goes in or out is odd for Thumb code."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile

from ebpfprof.arch.arm import ARM, LR, PC, SP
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
    aligned_matches,
    clobber,
    matches_backward,
)
from ebpfprof.arch.instructions.thumb_branches import branch_at
from ebpfprof.arch.patterns import code_before

_ALWAYS = 14
_LONGEST_CONDITIONAL_RUN = 8
_MAX_IT_BLOCKS = 4
_BRANCHES = ("b", "cbz", "cbnz")
_TRAPS = ("udf", "bkpt", "trap")
_NOTABLE = frozenset((*_BRANCHES, *_TRAPS, "bl", "blx", "bx", "tbb", "tbh", "nop"))

_ARM = Disassembler(libcapstone.ARM, libcapstone.MODE_ARM, sizes=(4,))
_THUMB = Disassembler(libcapstone.ARM, libcapstone.MODE_THUMB, sizes=(2, 4))

# push {...}; sub sp, #N; push.w {...}; str REG, [sp, #-N]!
_THUMB_PROLOGUE = re.compile(
    rb"(?=.[\xb4\xb5]|[\x80-\xff]\xb0|\x2d\xe9|\x4d\xf8.[\x0d-\xed])", re.DOTALL
)
# push {...}; str REG, [sp, #-N]!; sub sp, sp, #N
_ARM_PROLOGUE = re.compile(rb"(?=..\x2d[\xe9\xe5]|.[\xd0-\xdf]\x4d\xe2)", re.DOTALL)

# For recognizing the data that compilers put between instructions.
_LITERAL_REACH = 4096
_BOUNDS_CHECK_REACH = 32
_SHORT_LOAD_OPCODES = range(0x48, 0x50)
_THUMB_NOP = b"\x00\xbf"

# The operands by which the 256 words before a literal would load it.
_COUNTDOWN = bytes(range(256))[::-1]

# ldr REG, [pc, #N], or vldr. A pattern that opens with a fixed byte is searched ten times faster.
_THUMB_WIDE_LOADS = (re.compile(rb"\xdf[\xf8\xed]"), re.compile(rb"\x9f\xed"))
_ARM_LOAD = re.compile(rb"\x9f[\xe5\xed]")

# For parsing operands. capstone prints those of ARM and Thumb alike.
_NAMES = "r0 r1 r2 r3 r4 r5 r6 r7 r8 sb sl fp ip sp lr pc"
_REGISTERS = {name: number for number, name in enumerate(_NAMES.split())}

_READS_ONLY = frozenset(("cmp", "cmn", "tst", "teq"))
_WRITES_TWO = re.compile(r"[us]m(ull|lal|aal)\w*|vmov")
_SIGNS = {"add": 1, "adds": 1, "addw": 1, "sub": -1, "subs": -1, "subw": -1}
_MULTIPLE = re.compile(r"(v|f)?(ldm|stm)(ia|ib|da|db)?x?")
_STACK_ALIASES = {"push": "stmdb", "pop": "ldm", "vpush": "vstmdb", "vpop": "vldm"}
_ACCESS = re.compile(r"\[(\w+)(?::\w+)?(?:, ([^]]+))?\](!|, .+)?")


def _is_if_then(code: bytes) -> bool:
    return len(code) >= 2 and code[1] == 0xBF and code[0] & 15 != 0


def _end_of_if_then(read: ReadCode, address: int) -> int:
    """Treats IT as a branch around its block, so that an address inside needs no context.

    That is enough for frames, since no compiler moves SP in an else part. A long epilogue has
    several blocks with one condition.
    """
    condition = read(address - 1, 1)[0] >> 4
    for _ in range(_MAX_IT_BLOCKS):
        code = read(address - 1, 2)
        if not _is_if_then(code) or code[0] >> 4 != condition:
            break
        address += 2
        for _ in range(5 - (code[0] & -code[0]).bit_length()):
            address += 4 if read(address, 1) >= b"\xe8" else 2  # odd, so the high byte
    return address


def _end_of_conditional_run(read: ReadCode, address: int) -> int:
    """Adjacent instructions with one condition run together: `addeq sp, #8; popeq {pc}`."""
    conditions = [byte >> 4 for byte in read(address, 4 * _LONGEST_CONDITIONAL_RUN)[3::4]]
    count = 1
    while count < len(conditions) and conditions[count] == conditions[0]:
        count += 1
    return address + 4 * count


def _call(read: ReadCode, address: int, end: int, name: str, text: str) -> Instruction:
    """Thumb's direct calls do not come here, so a direct blx leads to Thumb code."""
    targets = (branch_target(text, address) | (name == "blx"),) if text.startswith("#") else ()
    return Instruction(end, (), Flow.FINAL_CALL if _is_literal(read, end) else Flow.CALL, targets)


def _write_to_pc(end: int, name: str, text: str) -> Instruction:
    effects = _effects(name, text)
    if text == "pc, lr":
        return Instruction(end, flow=Flow.RETURN)
    if text.startswith(("pc, [ip]", "pc, [ip, #", "pc, [pc, #")):  # a PLT stub or a veneer
        return Instruction(end, flow=Flow.TAIL_CALL)
    if name == "add" and text.startswith("pc, pc, "):  # into a table of code, as in memcpy
        return Instruction(end, (), Flow.COMPUTED_JUMP, (end + 4,))
    is_pop = any(isinstance(effect, Load) and effect.base == SP for effect in effects)
    if is_pop or name.startswith("ldm"):
        return Instruction(end, (*effects, Assign(LR, PC)), Flow.RETURN)
    return Instruction(end, flow=Flow.COMPUTED_JUMP)


def _classify(read: ReadCode, address: int, end: int, name: str, text: str) -> Instruction:
    if name not in _NOTABLE and "pc" not in text:
        return Instruction(end, _effects(name, text))
    if name in ("bl", "blx"):
        return _call(read, address, end, name, text)
    if name in _BRANCHES:
        target = branch_target(text, address)
        return Instruction(end, (), Flow.JUMP, (target,), None if name == "b" else end)
    if name == "bx" and text == "pc":  # a linker's stub, on the way to ARM code
        return Instruction(end, (), Flow.JUMP, (address + 4 & ~3,))
    if name == "bx":
        return Instruction(end, flow=Flow.RETURN if text == "lr" else Flow.COMPUTED_JUMP)
    if name in ("tbb", "tbh"):
        entry_size, index = 1 if name == "tbb" else 2, read(end - 3, 1)[0] & 15
        targets = _table_targets(read, end, entry_size, index) if text.startswith("[pc") else ()
        return Instruction(end, (), Flow.JUMP if targets else Flow.COMPUTED_JUMP, targets)
    if name in _TRAPS:
        return Instruction(end, flow=Flow.TRAP)
    if name == "nop":
        return Instruction(end, flow=Flow.PADDING)
    names_pc = text.startswith("pc,") or text.endswith("pc}")
    if names_pc and not name.startswith(("st", "push", "cm")):
        return _write_to_pc(end, name, text)
    return Instruction(end, _effects(name, text))


def _is_literal(read: ReadCode, address: int) -> bool:
    """Whether the word at `address`, or after the nop there, is a constant that code loads."""
    thumb, address = address & 1, address & ~1
    if address & 2:
        if read(address, 2) != _THUMB_NOP:
            return False
        address += 2
    if not thumb:
        loads = aligned_matches(_ARM_LOAD, read, address - _LITERAL_REACH, address - 4, 2)
        return any(at + 6 + _offset(read(at - 2, 2), read(at + 1, 1)) == address for at in loads)
    if _has_short_load(read, address):
        return True
    wide = (
        at
        for load in _THUMB_WIDE_LOADS
        for at in aligned_matches(load, read, address - _LITERAL_REACH, address - 4, 2)
    )
    return any((at + 4 & ~3) + _offset(read(at + 2, 2), read(at + 1, 1)) == address for at in wide)


def _has_short_load(read: ReadCode, literal: int) -> bool:
    code = code_before(read, literal, 4 * len(_COUNTDOWN))
    for half in (len(code) % 4, len(code) % 4 + 2):
        operands = code[half::4]
        # This runs for every call, so all the operands are compared at once.
        wanted = _COUNTDOWN[len(_COUNTDOWN) - len(operands) :]
        misses = (int.from_bytes(operands) ^ int.from_bytes(wanted)).to_bytes(len(operands))
        index = -1
        while (index := misses.find(0, index + 1)) >= 0:
            at = half + 4 * index
            if code[at + 1] in _SHORT_LOAD_OPCODES and _starts_instruction(
                read, literal - len(code) + at
            ):
                return True
    return False


def _starts_instruction(read: ReadCode, address: int) -> bool:
    """Halfwords from 0xe800 up begin wide instructions, so a run of them comes in pairs."""
    high_bytes = read(address - 16, 16)[::-2]
    return sum(1 for _ in takewhile(lambda byte: byte >= 0xE8, high_bytes)) % 2 == 0


def _offset(field: bytes, opcode: bytes) -> int:
    number = int.from_bytes(field, "little")
    return 4 * (number & 0xFF) if opcode == b"\xed" else number & 0xFFF


def _case_count(read: ReadCode, table: int, index: int) -> int:
    for address in range(table - 8, table - _BOUNDS_CHECK_REACH, -2):
        code = read(address, 4).ljust(4)
        if index < 8 and code[1] == 0x28 + index:  # cmp INDEX, #N
            return code[0] + 1
        if (code[0], code[1], code[3]) == (0xB0 + index, 0xF1, 0x0F):  # cmp.w INDEX, #N
            return code[2] + 1
    return 0


def _table_targets(read: ReadCode, table: int, entry_size: int, index: int) -> tuple[int, ...]:
    """Where tbb or tbh leads, if the check of register `index` gives the table's length."""
    count = _case_count(read, table & ~1, index)
    entries = read(table & ~1, entry_size * count)
    distances = {
        2 * int.from_bytes(entries[position : position + entry_size], "little")
        for position in range(0, len(entries), entry_size)
    }
    return tuple(table + each for each in sorted(distances) if each >= len(entries))


@lru_cache(KNOWN_ENCODINGS)
def _effects(name: str, text: str) -> tuple[Effect, ...]:
    if name in _STACK_ALIASES:
        name, text = _STACK_ALIASES[name], f"sp!, {text}"
    if multiple := _MULTIPLE.fullmatch(name):
        return _multiple_access(multiple[2] == "ldm", multiple[3] or "ia", text)
    if access := _ACCESS.search(text) if ", [" in text else None:
        return _single_access(name, text[: access.start() - 2].split(", "), access)
    operands = text.split(", ")
    if name == "mrc":
        operands = operands[2:]
    if operands[0] not in _REGISTERS or name in _READS_ONLY:
        return ()
    if _WRITES_TWO.fullmatch(name):
        return tuple(clobber(_REGISTERS[each]) for each in operands[:2] if each in _REGISTERS)
    return (_arithmetic(name, operands),)


def _number(operand: str) -> int | None:
    return int(operand[1:], 0) if operand.startswith("#") else None


def _source(operand: str) -> int:
    return OTHER if operand == "pc" else _REGISTERS.get(operand, OTHER)


def _arithmetic(name: str, operands: list[str]) -> Effect:
    target, last = _REGISTERS[operands[0]], operands[-1]
    if name in _SIGNS and len(operands) <= 3:
        left = _source(operands[-2])
        if (number := _number(last)) is not None:
            return Assign(target, left, _SIGNS[name] * number)
        return Combine(target, left, _source(last), _SIGNS[name])
    if name in ("mov", "movs", "movw", "movt") and len(operands) == 2:
        if (number := _number(last)) is None:
            return Assign(target, _source(last))
        if name == "movt":  # follows a movw, which has cleared the upper half
            return Assign(target, target, number << 16)
        return Assign(target, ZERO, number)
    return clobber(target)


def _multiple_access(is_load: bool, mode: str, text: str) -> tuple[Effect, ...]:
    base_name, _, listed = text.partition(", {")
    base, names = _REGISTERS[base_name.rstrip("!")], listed.rstrip("} ^").split(", ")
    size = len(names) * (8 if names[0].startswith("d") else 4)
    lowest = {"ia": 0, "ib": 4, "da": 4 - size, "db": -size}[mode]
    kind = Load if is_load else Store
    effects: list[Effect] = [
        kind(_REGISTERS[name], base, lowest + 4 * position)
        for position, name in enumerate(names)
        if name in _REGISTERS
    ]
    effects.sort(key=lambda effect: effect[0] == base)  # the other loads still need the base
    if base_name.endswith("!"):
        effects.append(Assign(base, base, size if mode.startswith("i") else -size))
    return tuple(effects)


def _single_access(name: str, operands: list[str], access: re.Match[str]) -> tuple[Effect, ...]:
    base, update = _source(access[1]), access[3]
    offset = _number(access[2]) if access[2] else 0
    registers = [_REGISTERS[each] for each in operands if each in _REGISTERS]
    effects: list[Effect] = []
    if name in ("ldr", "ldrd", "str", "strd") and offset is not None:
        kind = Load if name.startswith("ld") else Store
        effects = [kind(each, base, offset + 4 * at) for at, each in enumerate(registers)]
        effects.sort(key=lambda effect: effect[0] == base)
    elif name.startswith("ld"):
        effects = [clobber(each) for each in registers]
    elif name.startswith("strex"):
        effects = [clobber(each) for each in registers[:1]]
    if update:
        # A vector access steps by its own size, which the text does not give.
        step = (offset or None) if update == "!" else _number(update[2:])
        effects.append(clobber(base) if step is None else Assign(base, base, step))
    return tuple(effects)


class _ArmDecoder:
    convention = Convention(ARM, callee_saved=tuple(range(4, 12)))
    convention.stack_alignment = 4  # the ABI requires 8, but only for calls between files
    convention.conditional_reach = 16

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        code = read(address & ~1, 4)
        if len(code) < 2 or address & 3 == 2:
            return None
        if address & 1:
            return self._decode_thumb(read, address, code)
        if (found := _ARM.first_in(code)) is None:
            return None
        _, name, text = found
        if code[3] >> 4 >= _ALWAYS:
            return _classify(read, address, address + 4, name, text)
        unconditional = name.partition(".")[0][:-2]
        instruction = _classify(read, address, address + 4, unconditional, text)
        instruction.bypass = _end_of_conditional_run(read, address)
        return instruction

    def _decode_thumb(self, read: ReadCode, address: int, code: bytes) -> Instruction | None:
        if _is_if_then(code):
            if not _starts_instruction(read, address - 1):  # half of b.w often looks the same
                return None
            return Instruction(address + 2, bypass=_end_of_if_then(read, address))
        if branch := branch_at(address, code):
            if branch.flow is Flow.CALL and _is_literal(read, branch.end):
                branch.flow = Flow.FINAL_CALL
            return branch
        # capstone gets one instruction's bytes at a time, so it never enters an IT block.
        if (found := _THUMB.first_in(code)) is None:
            return None
        size, name, text = found
        return _classify(read, address, address + size, name.partition(".")[0], text)

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        thumb = end & 1
        pattern, alignment = (_THUMB_PROLOGUE, 2) if thumb else (_ARM_PROLOGUE, 4)
        for address in matches_backward(pattern, read, start, end, alignment):
            if not _is_literal(read, address & ~3 | thumb):
                yield address | thumb


def decoder(word_size: int) -> Decoder:
    return _ArmDecoder()
