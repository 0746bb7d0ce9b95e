"""Finds an interrupted function's return address on x86_64, by following its instructions.

This is for the stubs and builtins of V8 and .NET, which keep frame records in RBP but follow no
other convention: a leaf may have no frame, or hold its return address in a register while it moves
arguments. `unwind.analysis` assumes the C ABI. Here the first call or change of RBP is decisive.
"""

# Compiled with mypyc.

from functools import cache, lru_cache
from typing import Final

from ebpfprof.arch.descriptor import FrameLayout, ReadCode
from ebpfprof.arch.instructions import decoder_for
from ebpfprof.arch.instructions.effects import (
    CALLS,
    EXITS,
    OTHER,
    ZERO,
    Assign,
    Decoder,
    Effect,
    Flow,
    Instruction,
    Load,
    Store,
)
from ebpfprof.arch.x86_64 import RBP, RIP, RSP, X86_64
from ebpfprof.unwind.rule import Rule, guessed_rule

FRAME_RECORD: Final = X86_64.frame_records[0][0]
NO_FRAME: Final = FrameLayout(RSP, 8, ((RIP, -8),))

_MAX_STEPS: Final = 300
_BLOCK_BYTES: Final = 256
_MAX_INSTRUCTIONS: Final = 8192
_MAX_RESULTS: Final = 1 << 17
_LEAVE_FRAME: Final = Load(RBP, RBP, 0)  # before a tail call
_JUMP_BY_RCX: Final = b"\xff\xe1"  # in V8, a tail call to a handler or builtin, never a switch

# An origin and an offset. The origin is a register's value at the PC, the address of a word that
# was loaded, or None if it is unknown.
Value = tuple[object, int]


class _PathState:
    def __init__(
        self, registers: dict[int, Value], memory: dict[Value, Value], has_stored: bool
    ) -> None:
        self.registers = registers
        self.memory = memory
        self.has_stored = has_stored  # where the return address may be

    def value(self, register: int, offset: int = 0) -> Value:
        if register in (OTHER, ZERO):
            return None, offset
        origin, known = self.registers.get(register) or (register, 0)
        return origin, known + offset

    def load(self, register: int, offset: int) -> Value:
        address = self.value(register, offset)
        return self.memory.get(address) or (address, 0)

    def apply(self, effect: Effect) -> None:
        if isinstance(effect, Store):
            address = self.value(effect.base, effect.offset)
            self.memory[address] = self.value(effect.source)
            self.has_stored |= address[0] in (RSP, RBP) and address[1] >= 0
        elif isinstance(effect, Load):
            self.registers[effect.target] = self.load(effect.base, effect.offset)
        elif isinstance(effect, Assign):
            self.registers[effect.target] = self.value(effect.source, effect.offset)
        else:
            self.registers[effect.target] = None, 0

    def without_frame(self) -> FrameLayout | None:
        return _layout(self.load(RSP, 0), self.value(RBP))

    def with_frame(self) -> FrameLayout | None:
        return _layout(self.load(RBP, 8), self.load(RBP, 0))


class Lookahead:
    """Caches what it reads, so the code must not change while this object is in use."""

    def __init__(self, read: ReadCode) -> None:
        self._read_code = read
        self._decoder = _decoder()
        self._blocks: dict[int, bytes] = {}
        self._instructions: dict[int, Instruction | None] = {}
        self._has_frame: dict[int, bool] = {}  # by address, for the two usual layouts

    def layout_at(self, pc: int) -> FrameLayout | None:
        passed: list[tuple[int, bool]] = []
        layout = self._search(pc, passed)
        if layout in (FRAME_RECORD, NO_FRAME):
            if len(self._has_frame) > _MAX_RESULTS:
                self._has_frame.clear()
            has_frame = layout == FRAME_RECORD
            for address, has_same_sp in passed:
                if has_frame or has_same_sp:
                    self._has_frame[address] = has_frame
        return layout

    def _search(self, pc: int, passed: list[tuple[int, bool]]) -> FrameLayout | None:
        """Adds to `passed` the instructions that have the frame of `pc`, and whether its SP too."""
        pending, seen = [(pc, _PathState({}, {}, False))], set[int]()
        fallback: FrameLayout | None = None
        while pending and len(seen) < _MAX_STEPS:
            address, path = pending.pop()
            has_frame = self._has_frame.get(address)
            instruction = (
                None if address in seen or has_frame is not None else self._decode(address)
            )
            seen.add(address)
            if instruction is not None and instruction.flow is not Flow.TRAP:
                if not path.has_stored:
                    passed.append((address, path.value(RSP) == (RSP, 0)))
                has_frame = self._follow(address, instruction, path)
            if has_frame is not None:
                # A path that moves SP by a variable amount has no answer, but another one may.
                if layout := path.with_frame() if has_frame else path.without_frame():
                    return layout
                continue
            if instruction is None or instruction.flow is Flow.TRAP:
                continue
            if instruction.flow is Flow.COMPUTED_JUMP:
                fallback = fallback or path.without_frame()
                continue
            if instruction.flow is not Flow.JUMP:
                pending.append((instruction.end, path))
                continue
            pending.append((instruction.targets[0], path))
            if instruction.bypass is not None:
                other = _PathState({**path.registers}, {**path.memory}, path.has_stored)
                pending.append((instruction.bypass, other))
        passed.clear()  # the fallback is a guess
        return None if pending else fallback

    def _follow(self, address: int, instruction: Instruction, path: _PathState) -> bool | None:
        """Applies it. Returns whether RBP now points at a frame record, if that is clear."""
        if instruction.flow in CALLS:
            return True
        if instruction.flow in EXITS:
            return False
        if instruction.flow is Flow.COMPUTED_JUMP:
            return False if self._read(address, 2) == _JUMP_BY_RCX else None
        frame_pointer = path.value(RBP)
        for effect in instruction.effects:
            if isinstance(effect, Load) and effect == _LEAVE_FRAME:
                return True
            path.apply(effect)
        if path.value(RBP) == frame_pointer:
            return None
        return path.value(RBP)[0] == path.value(RSP)[0]

    def _decode(self, address: int) -> Instruction | None:
        if address not in self._instructions:
            if len(self._instructions) == _MAX_INSTRUCTIONS:
                self._instructions, self._blocks = {}, {}
            decoder = self._decoder
            self._instructions[address] = decoder.decode(self._read, address) if decoder else None
        return self._instructions[address]

    def _read(self, address: int, size: int) -> bytes:
        skipped = address % _BLOCK_BYTES
        code = self._block_at(address - skipped)[skipped : skipped + size]
        if len(code) < size:
            code += self._block_at(address - skipped + _BLOCK_BYTES)[: size - len(code)]
        return code

    def _block_at(self, address: int) -> bytes:
        if address not in self._blocks:
            self._blocks[address] = self._read_code(address, _BLOCK_BYTES)
        return self._blocks[address]


@cache
def _decoder() -> Decoder | None:
    return decoder_for(X86_64)


@lru_cache(1024)
def rule_from_layout(method: str, layout: FrameLayout | None) -> Rule:
    """Without a layout, it assumes a frame record."""
    rule = guessed_rule(method, layout or FRAME_RECORD, X86_64)
    rule.is_frame_record = layout in (None, FRAME_RECORD)
    return rule


def _layout(return_address: Value, frame_pointer: Value) -> FrameLayout | None:
    origin, is_kept = return_address[0], frame_pointer == (RBP, 0)
    if return_address[1] or frame_pointer[1]:
        return None
    if isinstance(origin, int):
        return FrameLayout(RSP, 0, (), return_register=origin) if is_kept else None
    if not isinstance(origin, tuple) or origin[0] not in (RSP, RBP):
        return None
    base, size, slot = origin[0], origin[1] + 8, frame_pointer[0]
    if is_kept:
        return FrameLayout(base, size, ((RIP, -8),))
    if isinstance(slot, tuple) and slot[0] == base:
        return FrameLayout(base, size, ((RBP, slot[1] - size), (RIP, -8)))
    return None
