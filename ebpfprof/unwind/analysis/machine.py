"""Symbolic execution of instructions' effects. Values are relative to the state at the start."""

# Compiled with mypyc.

from typing import Final, NamedTuple

from ebpfprof.arch.instructions.effects import OTHER, ZERO, Assign, Convention, Effect, Load, Store

_REGISTER_COUNT: Final = 32
_HALF_OF_32_BITS: Final = 1 << 31


class SymbolicValue(NamedTuple):
    """A register's initial value, or a word of memory, plus `offset`.

    With V for this class, V(V(SP, 8), 0) is the word that was at SP + 8, and V(ZERO, 8) is 8.
    """

    origin: "int | SymbolicValue"
    offset: int = 0

    def plus(self, offset: int) -> "SymbolicValue":
        return SymbolicValue(self.origin, self.offset + offset)

    @property
    def is_moved_sp(self) -> bool:
        """Whether this is relative to SP after alloca or realignment."""
        return isinstance(self.origin, int) and self.origin < OTHER


# OTHER and ZERO are negative, so they count from the end.
_AT_START: Final[list[SymbolicValue | None]] = [
    *map(SymbolicValue, range(_REGISTER_COUNT)),
    None,
    SymbolicValue(ZERO),
]
_AFTER_CALL: Final[list[SymbolicValue | None]] = [
    *[None] * _REGISTER_COUNT,
    None,
    SymbolicValue(ZERO),
]


class MachineState:
    """Registers and memory. None is unknown. Stores to unknown addresses are ignored."""

    def __init__(self, convention: Convention, original: "MachineState | None" = None) -> None:
        self.convention = convention
        self.memory: dict[SymbolicValue, SymbolicValue | None] = (
            original.memory.copy() if original else {}
        )
        self.registers: list[SymbolicValue | None] = (
            original.registers if original else _AT_START
        ).copy()
        self.sp: SymbolicValue = original.sp if original else SymbolicValue(convention.sp)
        self.has_lost_link: bool = original.has_lost_link if original else False  # in a call

    def copy(self) -> "MachineState":
        return MachineState(self.convention, self)

    def registers_with(self, value: SymbolicValue) -> list[int]:
        return [register for register, content in enumerate(self.registers) if content == value]

    def load(self, address: SymbolicValue | None) -> SymbolicValue | None:
        if address is None:
            return None
        if address in self.memory:
            return self.memory[address]
        # The deepest indirection that matters is a return address behind a saved SP.
        origin = address.origin
        is_too_deep = isinstance(origin, SymbolicValue) and isinstance(origin.origin, SymbolicValue)
        return None if is_too_deep else SymbolicValue(address)

    def call(self) -> None:
        self.has_lost_link = True
        before, self.registers = self.registers, _AFTER_CALL.copy()
        self.registers[self.convention.sp] = self.sp
        for register in self.convention.callee_saved:
            self.registers[register] = before[register]

    def apply(self, effect: Effect, address: int) -> None:
        """Runs one effect of the instruction at `address`."""
        if isinstance(effect, Assign):
            value = self._sum(effect.source, effect.offset)
        elif isinstance(effect, Load):
            value = self.load(self._sum(effect.base, effect.offset))
        elif isinstance(effect, Store):
            if slot := self._sum(effect.base, effect.offset):
                self.memory[slot] = self.registers[effect.source]
            return
        else:
            value = self._combine(effect.left, effect.right, effect.sign)
        target = effect.target
        if target == self.convention.sp:
            # After alloca or realignment, pushes and pops still pair up: SP gets a new origin,
            # numbered so that no register has it.
            self._set_sp(value or SymbolicValue(OTHER - 1 - address))
        elif target >= 0:
            self.registers[target] = value
            if target == self.convention.return_register:
                self.has_lost_link = False

    def _set_sp(self, new: SymbolicValue) -> None:
        old = self.sp
        self.sp = self.registers[self.convention.sp] = new
        if self.memory and new.origin == old.origin and new.offset > old.offset:
            self.memory = {
                slot: value
                for slot, value in self.memory.items()
                if slot.origin != old.origin or not old.offset <= slot.offset < new.offset
            }

    def _sum(self, register: int, offset: int) -> SymbolicValue | None:
        value = self.registers[register]
        if value is None or offset == 0:
            return value
        offset += value.offset
        if not -_HALF_OF_32_BITS <= offset < _HALF_OF_32_BITS:
            half = 1 << 8 * self.convention.word_size - 1
            offset = (offset + half) % (2 * half) - half
        return SymbolicValue(value.origin, offset)

    def _combine(self, left: int, right: int, sign: int) -> SymbolicValue | None:
        if (number := self.registers[right]) and number.origin == ZERO:
            return self._sum(left, sign * number.offset)
        if sign > 0 and (number := self.registers[left]) and number.origin == ZERO:
            return self._sum(right, number.offset)
        return None
