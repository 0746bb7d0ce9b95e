"""Evaluates the DWARF expressions in call frame tables (DWARF 5, section 2.5)."""

# Compiled with mypyc.

import operator
from collections.abc import Callable
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import ByteReader
from ebpfprof.unwind.frame import Registers, StackMemory
from ebpfprof.unwind.outcome import Outcome, UnwindError

_ADDR: Final = 0x03
_DEREF: Final = 0x06
_CONST1U: Final = 0x08
_CONST8S: Final = 0x0F
_CONSTU: Final = 0x10
_CONSTS: Final = 0x11
_DUP: Final = 0x12
_DROP: Final = 0x13
_OVER: Final = 0x14
_PICK: Final = 0x15
_SWAP: Final = 0x16
_ROT: Final = 0x17
_MOD: Final = 0x1D
_PLUS_UCONST: Final = 0x23
_SHR: Final = 0x25
_BRA: Final = 0x28
_SKIP: Final = 0x2F
_LIT0: Final = 0x30
_REG0: Final = 0x50
_BREG0: Final = 0x70
_REGX: Final = 0x90
_BREGX: Final = 0x92
_DEREF_SIZE: Final = 0x94
_NOP: Final = 0x96

_MAX_SHIFT: Final = 64
_MAX_STEPS: Final = 1000  # branches allow loops


def _unsigned(value: int, bits: int) -> int:
    return value if value >= 0 else value + (1 << bits)


def _signed(value: int, bits: int) -> int:
    if value >> bits - 1 in (0, -1):  # the common case needs no big integers
        return value
    sign = 1 << bits - 1
    return (value + sign) % (2 * sign) - sign


def _divide(dividend: int, divisor: int) -> int:
    quotient = abs(dividend) // abs(divisor)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


def _shift_count(count: int) -> int:
    return count if 0 <= count < _MAX_SHIFT else _MAX_SHIFT


_UNARY: Final[dict[int, Callable[[int], int]]] = {
    0x19: abs,
    0x1F: operator.neg,
    0x20: operator.invert,
}
_BINARY: Final[dict[int, Callable[[int, int], int]]] = {
    0x1A: operator.and_,
    0x1B: _divide,
    0x1C: operator.sub,
    _MOD: operator.mod,
    0x1E: operator.mul,
    0x21: operator.or_,
    0x22: operator.add,
    0x24: lambda a, b: a << _shift_count(b),
    _SHR: lambda a, b: a >> _shift_count(b),
    0x26: lambda a, b: a >> _shift_count(b),
    0x27: operator.xor,
    0x29: operator.eq,
    0x2A: operator.ge,
    0x2B: operator.gt,
    0x2C: operator.le,
    0x2D: operator.lt,
    0x2E: operator.ne,
}


def evaluate(
    expression: bytes,
    registers: Registers,
    stack: StackMemory,
    load_bias: int,
    cfa: int | None = None,
) -> int:
    """A result of 64 bits is signed. A register's expression starts with the CFA pushed."""
    machine = _StackMachine(expression, registers, stack, load_bias)
    if cfa is not None:
        machine.values.append(_signed(cfa, machine.bits))
    try:
        for _ in range(_MAX_STEPS):
            if machine.code.at_end():
                return machine.pop_address()
            stack.operations_left -= 1
            if stack.operations_left < 0:
                raise UnwindError(Outcome.TOO_DEEP)
            machine.execute(machine.code.byte())
    except (BadFileError, IndexError, ZeroDivisionError):
        pass
    raise UnwindError(Outcome.CORRUPT_TABLE)


class _StackMachine:
    def __init__(
        self, expression: bytes, registers: Registers, stack: StackMemory, load_bias: int
    ) -> None:
        self.code = ByteReader(expression)
        self.expression = expression
        self.registers = registers
        self.stack = stack
        self.load_bias = load_bias
        self.bits = 8 * int(stack.word_size)
        self.values: list[int] = []  # signed, and as wide as an address

    def pop_address(self) -> int:
        value = self.values.pop()
        return value if self.bits == 64 else _unsigned(value, self.bits)

    def execute(self, opcode: int) -> None:
        values = self.values
        if opcode in (_BRA, _SKIP):
            distance = self.code.signed(2)
            if opcode == _SKIP or values.pop():
                self.code.seek(self.code.position() + distance)
            if not 0 <= self.code.position() <= self.code.size:
                raise BadFileError("a branch leaves its expression")
        elif opcode == _DROP:
            values.pop()
        elif opcode == _SWAP:
            values[-2], values[-1] = values[-1], values[-2]
        elif opcode == _ROT:
            values[-3], values[-2], values[-1] = values[-1], values[-3], values[-2]
        elif opcode != _NOP:
            values.append(_signed(self._compute(opcode), self.bits))

    def _compute(self, opcode: int) -> int:
        """The value that an operation pushes, after popping its operands."""
        code, values = self.code, self.values
        if _BREG0 <= opcode < _BREG0 + 32:
            return self._register(opcode - _BREG0) + int(code.sleb())
        if _LIT0 <= opcode < _LIT0 + 32:
            return opcode - _LIT0
        if opcode in (_DEREF, _DEREF_SIZE):
            word_size = self.stack.word_size
            size = word_size if opcode == _DEREF else min(code.byte(), word_size)
            return int.from_bytes(self.stack.read(self.pop_address(), size), "little")
        if opcode in _BINARY:
            right, left = values.pop(), values.pop()
            if opcode in (_MOD, _SHR):
                left, right = _unsigned(left, self.bits), _unsigned(right, self.bits)
            return int(_BINARY[opcode](left, right))
        if opcode in _UNARY:
            return _UNARY[opcode](values.pop())
        if opcode == _PLUS_UCONST:
            return values.pop() + self._wide_uleb()
        if opcode in (_DUP, _OVER, _PICK):
            return values[-1 - (int(code.byte()) if opcode == _PICK else int(opcode == _OVER))]
        if opcode == _BREGX:
            return self._register(code.uleb()) + int(code.sleb())
        # The standard forbids these two in CFI, but libgcc accepts them and assembly uses them.
        if _REG0 <= opcode < _REG0 + 32:
            return self._register(opcode - _REG0)
        if opcode == _REGX:
            return self._register(code.uleb())
        return self._constant(opcode)

    def _constant(self, opcode: int) -> int:
        code = self.code
        if _CONST1U <= opcode <= _CONST8S:
            size = 1 << (opcode - _CONST1U) // 2
            return code.signed(size) if opcode & 1 else code.unsigned(size)
        if opcode == _CONSTU:
            return self._wide_uleb()
        if opcode == _CONSTS:
            return code.sleb()
        if opcode == _ADDR:
            return code.unsigned(self.stack.word_size) + self.load_bias
        raise UnwindError(Outcome.UNSUPPORTED_OPCODE)

    def _wide_uleb(self) -> int:
        """With bit 63, which is in the tenth byte. Adding such a constant subtracts."""
        start = self.code.position()
        value = int(self.code.uleb())
        has_top_bit = self.code.position() - start >= 10 and self.expression[start + 9] & 1 != 0
        return value + (1 << 63) if has_top_bit else value

    def _register(self, number: int) -> int:
        return int(self.registers.get(min(number, int(self.registers.count))))
