"""Runs instructions' effects on values that are known only in terms of where the run began."""

from typing import NamedTuple, Self

from ebpfprof.arch.instructions.effects import (
    OTHER,
    ZERO,
    Assign,
    Convention,
    Effect,
    Load,
    Store,
)


class Value(NamedTuple):
    """`offset` more than what a register held when the run began, or a word of memory.

    So Value(Value(SP, 8), 0) is the word that lay at SP + 8, and Value(ZERO, 8) is 8.
    """

    origin: "int | Value"
    offset: int = 0

    def plus(self, offset: int) -> "Value":
        return Value(self.origin, self.offset + offset)

    @property
    def is_moved_sp(self) -> bool:
        """Whether this counts from where alloca or realignment left SP."""
        return isinstance(self.origin, int) and self.origin < OTHER


class Machine:
    """A value of None is unknown. Stores through unknown pointers are taken to miss the frame."""

    def __init__(self, convention: Convention) -> None:
        self.convention = convention
        self.memory: dict[Value, Value | None] = {}
        self._registers: dict[int, Value | None] = {}
        self._has_called = False

    def copy(self) -> Self:
        twin = type(self)(self.convention)
        twin.memory = self.memory.copy()
        twin._registers = self._registers.copy()
        twin._has_called = self._has_called
        return twin

    @property
    def sp(self) -> Value:
        return self._registers.get(self.convention.sp) or Value(self.convention.sp)

    def get(self, register: int) -> Value | None:
        if register in self._registers:
            return self._registers[register]
        if register == OTHER or (self._has_called and not self._survives_calls(register)):
            return None
        return Value(register)

    def holders(self, value: Value) -> list[int]:
        """The registers that hold `value`."""
        candidates = [*self._registers, value.origin]
        return [each for each in candidates if isinstance(each, int) and self.get(each) == value]

    def was_lost_in_call(self, register: int) -> bool:
        return register not in self._registers and self.get(register) is None

    def load(self, address: Value | None) -> Value | None:
        if address is None:
            return None
        if address in self.memory:
            return self.memory[address]
        # The deepest that matters is a return address under a saved stack pointer.
        origin = address.origin
        is_too_deep = isinstance(origin, Value) and isinstance(origin.origin, Value)
        return None if is_too_deep else Value(address)

    def call(self) -> None:
        self._has_called = True
        self._registers = {
            register: value
            for register, value in self._registers.items()
            if self._survives_calls(register)
        }

    def apply(self, effect: Effect, address: int) -> None:
        """Runs one effect of the instruction at `address`."""
        if isinstance(effect, Store):
            if slot := self._sum(effect.base, effect.offset):
                self.memory[slot] = self.get(effect.source)
            return
        if isinstance(effect, Assign):
            value = self._sum(effect.source, effect.offset)
        elif isinstance(effect, Load):
            value = self.load(self._sum(effect.base, effect.offset))
        else:
            value = self._combine(effect.left, effect.right, effect.sign)
        if effect.target == self.convention.sp:
            # After alloca or realignment, pushes and pops still pair up: SP gets a new origin,
            # numbered so that no register has it.
            self._set_sp(value or Value(OTHER - 1 - address))
        elif effect.target >= 0:
            self._registers[effect.target] = value

    def _set_sp(self, new: Value) -> None:
        old, self._registers[self.convention.sp] = self.sp, new
        if new.origin == old.origin and new.offset > old.offset:
            self.memory = {
                slot: value
                for slot, value in self.memory.items()
                if slot.origin != old.origin or not old.offset <= slot.offset < new.offset
            }

    def _survives_calls(self, register: int) -> bool:
        return register in self.convention.callee_saved or register in (self.convention.sp, ZERO)

    def _sum(self, register: int, offset: int) -> Value | None:
        value = self.get(register)
        if value is None or offset == 0:
            return value
        half = 1 << 8 * self.convention.word_size - 1
        return Value(value.origin, (value.offset + offset + half) % (2 * half) - half)

    def _combine(self, left: int, right: int, sign: int) -> Value | None:
        if (number := self.get(right)) and number.origin == ZERO:
            return self._sum(left, sign * number.offset)
        if sign > 0 and (number := self.get(left)) and number.origin == ZERO:
            return self._sum(right, number.offset)
        return None
