"""Runs DWARF call frame instructions up to an address (DWARF 5, section 6.4.2)."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import CfiReader, Fde
from ebpfprof.native import BytesWriter, append, i64, u8, vec, write_i64_le
from ebpfprof.unwind.outcome import Outcome, UnwindError

# The kinds of RegisterRule. A register without a rule is unchanged.
UNDEFINED: Final = 0
AT_OFFSET: Final = 1  # in memory, at CFA + operand
IS_OFFSET: Final = 2  # CFA + operand itself
IN_REGISTER: Final = 3
AT_EXPRESSION: Final = 4
IS_EXPRESSION: Final = 5
_UNCHANGED: Final = 6  # only while the instructions run

_ADVANCE_LOC: Final = 0x40
_OFFSET: Final = 0x80
_RESTORE: Final = 0xC0
_NOP: Final = 0x00
_SET_LOC: Final = 0x01
_ADVANCE_LOC1: Final = 0x02
_ADVANCE_LOC4: Final = 0x04
_OFFSET_EXTENDED: Final = 0x05
_RESTORE_EXTENDED: Final = 0x06
_UNDEFINED: Final = 0x07
_SAME_VALUE: Final = 0x08
_REGISTER: Final = 0x09
_REMEMBER_STATE: Final = 0x0A
_RESTORE_STATE: Final = 0x0B
_DEF_CFA: Final = 0x0C
_DEF_CFA_REGISTER: Final = 0x0D
_DEF_CFA_OFFSET: Final = 0x0E
_DEF_CFA_EXPRESSION: Final = 0x0F
_EXPRESSION: Final = 0x10
_OFFSET_EXTENDED_SF: Final = 0x11
_DEF_CFA_SF: Final = 0x12
_DEF_CFA_OFFSET_SF: Final = 0x13
_VAL_OFFSET: Final = 0x14
_VAL_OFFSET_SF: Final = 0x15
_VAL_EXPRESSION: Final = 0x16
_AARCH64_SET_RA_STATE: Final = 0x2B
_AARCH64_NEGATE_RA_STATE_WITH_PC: Final = 0x2C
_AARCH64_NEGATE_RA_STATE: Final = 0x2D
_GNU_ARGS_SIZE: Final = 0x2E
_GNU_NEGATIVE_OFFSET_EXTENDED: Final = 0x2F

_MAX_REMEMBERED_STATES: Final = 256
_MAX_REGISTERS: Final = 256
# Larger numbers are clamped, so that products fit a machine word. No valid row has them.
_MAX_FACTOR: Final = 1 << 20
_MAX_OPERAND: Final = 1 << 41
_MAX_LOCATION: Final = 1 << 60


@mypyc_attr(acyclic=True)
class RegisterRule:
    """Where the caller's value of a register is."""

    def __init__(self, kind: int, operand: int = 0, expression: bytes = b"") -> None:
        self.kind = kind
        self.operand = operand
        self.expression = expression


@mypyc_attr(acyclic=True)
class CfiRow:
    """A row of the CFI table: how to find the CFA, and from it the caller's registers."""

    def __init__(self) -> None:
        self.cfa_register = -1
        self.cfa_offset = 0
        self.cfa_expression: bytes | None = None  # overrides the two above
        self.rules: dict[int, RegisterRule] = {}
        self.end = 0  # the link address of the next row


def row_at(fde: Fde, address: int) -> CfiRow:
    return CfiInterpreter(fde, address).row()


def describes_epilogues(fde: Fde) -> bool:
    """False for a table made only for exceptions, which describes only the prologue."""
    interpreter = CfiInterpreter(fde, fde.end)
    row = interpreter.row()
    return interpreter.has_remembered or (row.cfa_offset == 0 and not row.rules)


@mypyc_attr(acyclic=True)
class _State:
    """A row in machine integers. A register's expression is an index into a list of them."""

    def __init__(self, rules: vec[i64]) -> None:
        self.cfa_register: i64 = -1
        self.cfa_offset: i64 = 0
        self.cfa_expression: bytes | None = None
        self.rules = rules  # triples of a register, a kind and an operand

    def copy(self) -> "_State":
        state = _State(self.rules[:])
        state.cfa_register = self.cfa_register
        state.cfa_offset = self.cfa_offset
        state.cfa_expression = self.cfa_expression
        return state

    def set(self, register: i64, kind: i64, operand: i64) -> None:
        at = _find(self.rules, register)
        if at >= 0:
            self.rules[at + 1], self.rules[at + 2] = kind, operand
        elif kind != _UNCHANGED:
            if len(self.rules) == 3 * _MAX_REGISTERS:  # each remembered state copies them
                raise BadFileError("too many registers")
            self.rules = append(append(append(self.rules, register), kind), operand)


def _find(rules: vec[i64], register: i64) -> i64:
    for at in range(0, i64(len(rules)), 3):
        if rules[at] == register:
            return at
    return -1


def _clamped(number: i64, limit: i64) -> i64:
    return limit if number > limit else -limit if number < -limit else number


@mypyc_attr(acyclic=True)
class CfiInterpreter:
    """Runs an FDE up to an address. It makes no Python objects unless `row` is called."""

    def __init__(self, fde: Fde, address: int) -> None:
        cie = fde.cie
        self.has_remembered = False
        self._fde = fde
        self._code_alignment = _clamped(cie.code_alignment, _MAX_FACTOR)
        self._data_alignment = _clamped(cie.data_alignment, _MAX_FACTOR)
        # Locations are relative to the FDE's start.
        self._target = self._location_of(address)
        self._location: i64 = 0
        self._last_location: i64 = 0  # the highest that was not past the target
        self._state = _State(vec[i64]())
        self._initial = vec[i64]()
        self._remembered: list[_State] = []
        self._expressions: list[bytes] = []
        self._run(CfiReader(cie.instructions, 0, cie.word_size))
        self._initial = self._state.rules[:]
        self._run(CfiReader(fde.instructions, fde.instructions_address, cie.word_size))

    def bounds(self) -> tuple[int, int]:
        """The range of link addresses that the row covers."""
        fde = self._fde
        end = fde.start + int(self._location) if self._location > self._target else fde.end
        return fde.start + int(self._last_location), end

    def shape(self) -> bytes:
        """A key that is equal only for equal rows. Empty if the row has an expression."""
        state, cie, key = self._state, self._fde.cie, BytesWriter()
        if state.cfa_expression is not None:
            return b""
        key.append(1 if cie.is_signal_frame else 0)
        write_i64_le(key, cie.return_register)
        write_i64_le(key, state.cfa_register)
        write_i64_le(key, state.cfa_offset)
        rules = state.rules
        for at in range(0, i64(len(rules)), 3):
            kind = rules[at + 1]
            if kind in (AT_EXPRESSION, IS_EXPRESSION):
                return b""
            if kind != _UNCHANGED:
                key.append(u8(kind))
                write_i64_le(key, rules[at])
                write_i64_le(key, rules[at + 2])
        return key.getvalue()

    def row(self) -> CfiRow:
        row, state = CfiRow(), self._state
        row.cfa_register, row.cfa_offset = state.cfa_register, state.cfa_offset
        row.cfa_expression, row.end = state.cfa_expression, self.bounds()[1]
        for at in range(0, i64(len(state.rules)), 3):
            register, kind, operand = state.rules[at], state.rules[at + 1], state.rules[at + 2]
            if kind in (AT_EXPRESSION, IS_EXPRESSION):
                row.rules[register] = RegisterRule(kind, 0, self._expressions[operand])
            elif kind != _UNCHANGED:
                row.rules[register] = RegisterRule(kind, operand)
        return row

    def _location_of(self, address: int) -> i64:
        return max(-_MAX_LOCATION, min(address - self._fde.start, _MAX_LOCATION))

    def _run(self, code: CfiReader) -> None:
        while self._location <= self._target:
            if self._location > self._last_location:
                self._last_location = self._location
            if code.at_end():
                return
            self._execute(code.byte(), code)

    def _execute(self, opcode: i64, code: CfiReader) -> None:
        state = self._state
        if opcode & 0xC0 == _ADVANCE_LOC:
            self._location += (opcode & 0x3F) * self._code_alignment
        elif opcode == _DEF_CFA_OFFSET:
            state.cfa_offset = code.uleb()
        elif opcode & 0xC0 == _OFFSET:
            state.set(opcode & 0x3F, AT_OFFSET, self._factored(code.uleb()))
        elif opcode & 0xC0 == _RESTORE:
            self._restore(opcode & 0x3F)
        elif _ADVANCE_LOC1 <= opcode <= _ADVANCE_LOC4:
            self._location += code.number(1 << opcode - _ADVANCE_LOC1) * self._code_alignment
        elif opcode == _SET_LOC:
            self._location = self._location_of(code.pointer(self._fde.cie.pointer_encoding))
        elif opcode in (_DEF_CFA, _DEF_CFA_SF, _DEF_CFA_REGISTER):
            state.cfa_register, state.cfa_expression = code.uleb(), None
            if opcode != _DEF_CFA_REGISTER:
                self._execute(_DEF_CFA_OFFSET if opcode == _DEF_CFA else _DEF_CFA_OFFSET_SF, code)
        elif opcode == _DEF_CFA_OFFSET_SF:
            state.cfa_offset = self._factored(code.sleb())
        elif opcode == _DEF_CFA_EXPRESSION:
            state.cfa_expression = code.block()
        # The standard mentions only registers, but compilers expect the CFA to be saved too.
        elif opcode == _REMEMBER_STATE:
            if len(self._remembered) == _MAX_REMEMBERED_STATES:
                raise BadFileError("too many remembered states")
            self._remembered.append(state.copy())
            self.has_remembered = True
        elif opcode == _RESTORE_STATE:
            if not self._remembered:
                raise BadFileError("no state to restore")
            self._state = self._remembered.pop()
        elif opcode != _NOP:
            self._execute_rare(opcode, code)

    def _execute_rare(self, opcode: i64, code: CfiReader) -> None:
        state = self._state
        if opcode == _RESTORE_EXTENDED:
            self._restore(code.uleb())
        elif opcode in (_OFFSET_EXTENDED, _VAL_OFFSET):
            kind = IS_OFFSET if opcode == _VAL_OFFSET else AT_OFFSET
            state.set(code.uleb(), kind, self._factored(code.uleb()))
        elif opcode in (_OFFSET_EXTENDED_SF, _VAL_OFFSET_SF):
            kind = IS_OFFSET if opcode == _VAL_OFFSET_SF else AT_OFFSET
            state.set(code.uleb(), kind, self._factored(code.sleb()))
        elif opcode == _GNU_NEGATIVE_OFFSET_EXTENDED:
            state.set(code.uleb(), AT_OFFSET, self._factored(-code.uleb()))
        elif opcode == _REGISTER:
            state.set(code.uleb(), IN_REGISTER, code.uleb())
        elif opcode in (_EXPRESSION, _VAL_EXPRESSION):
            kind = AT_EXPRESSION if opcode == _EXPRESSION else IS_EXPRESSION
            state.set(code.uleb(), kind, len(self._expressions))
            self._expressions.append(code.block())
        elif opcode == _UNDEFINED:
            state.set(code.uleb(), UNDEFINED, 0)
        elif opcode == _SAME_VALUE:
            state.set(code.uleb(), _UNCHANGED, 0)
        elif opcode == _GNU_ARGS_SIZE:  # only exception handlers need it
            code.uleb()
        # The stepper clears pointer authentication bits from every return address anyway.
        elif opcode == _AARCH64_SET_RA_STATE:
            code.uleb()
            code.sleb()
        elif opcode not in (_AARCH64_NEGATE_RA_STATE, _AARCH64_NEGATE_RA_STATE_WITH_PC):
            raise UnwindError(Outcome.UNSUPPORTED_OPCODE)

    def _restore(self, register: i64) -> None:
        at = _find(self._initial, register)
        if at < 0:
            self._state.set(register, _UNCHANGED, 0)
        else:
            self._state.set(register, self._initial[at + 1], self._initial[at + 2])

    def _factored(self, offset: i64) -> i64:
        return _clamped(offset, _MAX_OPERAND) * self._data_alignment
