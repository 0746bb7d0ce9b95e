"""What ARM and Thumb instructions do to registers and memory. capstone writes both alike."""

import re
from functools import lru_cache

from ebpfprof.arch.instructions.disassembler import KNOWN_ENCODINGS
from ebpfprof.arch.instructions.effects import (
    OTHER,
    ZERO,
    Assign,
    Combine,
    Effect,
    Load,
    Store,
    clobber,
)

SP, LR, PC = 13, 14, 15
_NAMES = "r0 r1 r2 r3 r4 r5 r6 r7 r8 sb sl fp ip sp lr pc"
_REGISTERS = {name: number for number, name in enumerate(_NAMES.split())}

_READS_ONLY = frozenset(("cmp", "cmn", "tst", "teq"))
_WRITES_TWO = re.compile(r"[us]m(ull|lal|aal)\w*|vmov")
_SIGNS = {"add": 1, "adds": 1, "addw": 1, "sub": -1, "subs": -1, "subw": -1}
_MULTIPLE = re.compile(r"(v|f)?(ldm|stm)(ia|ib|da|db)?x?")
_STACK_ALIASES = {"push": "stmdb", "pop": "ldm", "vpush": "vstmdb", "vpop": "vldm"}
_ACCESS = re.compile(r"\[(\w+)(?::\w+)?(?:, ([^]]+))?\](!|, .+)?")


@lru_cache(KNOWN_ENCODINGS)
def effects_of(name: str, text: str) -> tuple[Effect, ...]:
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
