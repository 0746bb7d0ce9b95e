"""Decodes arm64."""

import re
from collections.abc import Iterator
from functools import lru_cache

from ebpfprof.arch.arm64 import ARM64, FP, LR, SP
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

_WHOLE = {f"x{number}": number for number in range(31)} | {"fp": FP, "lr": LR, "sp": SP}
_PARTS = _WHOLE | {f"w{number}": number for number in range(31)}

_DISASSEMBLER = Disassembler(libcapstone.ARM64, libcapstone.MODE_ARM, sizes=(4,))

_CONDITIONAL_JUMP = re.compile(r"b\.\w+|[ct]bn?z")
_READS_ONLY = re.compile(r"c?cm[pn]|tst|(pac|aut|xpac)\w+")  # signed or not, it is the same pointer
_ACCESS = re.compile(r"(.*), \[(\w+)(?:, #(-?\w+))?\](!|, #-?\w+|, x\d+)?")
_IMMEDIATE = re.compile(r"#(-?\w+)(?:, lsl #(\d+))?")
_PLAIN_ACCESSES = frozenset(("ldr", "ldur", "ldp", "str", "stur", "stp"))

# sub sp, sp, #N; stp A, B, [sp, #-N]!; str A, [sp, #-N]!; mov REG, #N and soon sub sp, sp, REG;
# paciasp or pacibsp
_PROLOGUE = re.compile(
    rb"(?=\xff..\xd1|[\xe0-\xff].[\xa0-\xbf][\xa9\x6d]|[\xe0-\xff].[\x10-\x1f][\xf8\xfc]"
    rb"|...[\xd2\x52](?:....){0,3}\xff\x63.\xcb|[\x3f\x7f]\x23\x03\xd5)",
    re.DOTALL,
)


def _immediate(text: str) -> int | None:
    match = _IMMEDIATE.fullmatch(text)
    return int(match[1], 0) << int(match[2] or 0) if match else None


def _access(name: str, text: str) -> tuple[Effect, ...]:
    match = _ACCESS.fullmatch(text)
    operands = text.partition(", [")[0].split(", ")
    if match is None or match[2] not in _WHOLE:
        loaded = operands if name.startswith("ld") else ()
        return tuple(clobber(_PARTS[each]) for each in loaded if each in _PARTS)

    base, offset, update = _WHOLE[match[2]], int(match[3] or "0", 0), match[4]
    effects: list[Effect] = []
    for position, operand in enumerate(operands):
        if name in _PLAIN_ACCESSES and operand in _WHOLE:
            kind = Load if name.startswith("ld") else Store
            effects.append(kind(_WHOLE[operand], base, offset + 8 * position))
        elif name.startswith("ld") and operand in _PARTS:
            effects.append(clobber(_PARTS[operand]))
    if _PARTS.get(operands[0]) == base:
        effects.reverse()  # the second load still needs the base
    if update:
        step = offset if update == "!" else _immediate(update[2:])
        effects.append(clobber(base) if step is None else Assign(base, base, step))
    return tuple(effects)


def _arithmetic(name: str, text: str) -> tuple[Effect, ...]:
    first, _, rest = text.partition(", ")
    if first not in _PARTS or _READS_ONLY.fullmatch(name):
        return ()
    target = _PARTS[first]
    if name in ("mov", "movz", "movk") and (number := _immediate(rest)) is not None:
        # Frame sizes are positive, so the bits that movk replaces are zero.
        return (Assign(target, target if name == "movk" else ZERO, number),)
    if name == "mov":
        return (Assign(target, _WHOLE.get(rest, OTHER)),)
    if name in ("add", "sub"):
        left, _, right = rest.partition(", ")
        source, sign = _WHOLE.get(left, OTHER), 1 if name == "add" else -1
        if (number := _immediate(right)) is not None:
            return (Assign(target, source, sign * number),)
        return (Combine(target, source, _WHOLE.get(right, OTHER), sign),)
    return (clobber(target),)


@lru_cache(KNOWN_ENCODINGS)
def _effects(name: str, text: str) -> tuple[Effect, ...]:
    return _access(name, text) if ", [" in text else _arithmetic(name, text)


def _classify(end: int, name: str, text: str) -> Instruction:
    if name in ("b", "bl") or _CONDITIONAL_JUMP.fullmatch(name):
        targets = (branch_target(text, end - 4),)
        flow = Flow.CALL if name == "bl" else Flow.JUMP
        return Instruction(end, (), flow, targets, None if name in ("b", "bl") else end)
    if name.startswith("blr"):
        return Instruction(end, flow=Flow.CALL)
    if name.startswith("ret"):
        effects = (Assign(LR, _WHOLE.get(text, OTHER)),) if text else ()
        return Instruction(end, effects, Flow.RETURN)
    if name in ("brk", "udf", "hlt"):
        return Instruction(end, flow=Flow.TRAP)
    if name.startswith("br") and text.startswith("x"):
        is_tail_call = text in ("x16", "x17")  # the registers of PLT stubs and veneers
        return Instruction(end, flow=Flow.TAIL_CALL if is_tail_call else Flow.COMPUTED_JUMP)
    if name == "nop":
        return Instruction(end, flow=Flow.PADDING)
    return Instruction(end, _effects(name, text))


def _keeps_link_in_scratch(read: ReadCode, call: int) -> bool:
    """glibc's rawmemchr relies on strlen keeping x15: mov x15, x30; mov x14, x0; bl; ret x15"""
    return b"\xef\x03\x1e\xaa" in read(call - 8, 8) and b"\xe0\x01\x5f\xd6" in read(call, 16)


class _Arm64Decoder:
    convention = Convention(ARM64, callee_saved=tuple(range(19, 30)))

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        if (found := _DISASSEMBLER.first_in(read(address, 4))) is None:
            return None
        size, name, text = found
        if name == "bl" and _keeps_link_in_scratch(read, address):
            return Instruction(address + size, (clobber(0), clobber(LR)), Flow.HELPER_CALL)
        return _classify(address + size, name, text)

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        return matches_backward(_PROLOGUE, read, start, end, 4)


def decoder(word_size: int) -> Decoder:
    return _Arm64Decoder()
