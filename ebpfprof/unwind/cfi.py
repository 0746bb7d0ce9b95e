"""Runs DWARF call frame instructions up to an address (DWARF 5, section 6.4.2)."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import CfiReader, Fde
from ebpfprof.unwind.outcome import Outcome, UnwindError

# The kinds of RegisterRule. A register without a rule is unchanged.
UNDEFINED: Final = 0
AT_OFFSET: Final = 1  # in memory, at CFA + operand
IS_OFFSET: Final = 2  # CFA + operand itself
IN_REGISTER: Final = 3
AT_EXPRESSION: Final = 4
IS_EXPRESSION: Final = 5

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
        self.start = 0  # the range of link addresses that it covers
        self.end = 0

    def copy(self) -> "CfiRow":
        row = CfiRow()
        row.cfa_register = self.cfa_register
        row.cfa_offset = self.cfa_offset
        row.cfa_expression = self.cfa_expression
        row.rules = self.rules.copy()
        return row


def row_at(fde: Fde, address: int) -> CfiRow:
    interpreter = _run(fde, address)
    row = interpreter.row
    row.start = interpreter.last_location
    row.end = interpreter.location if interpreter.location > address else fde.end
    return row


def describes_epilogues(fde: Fde) -> bool:
    """False for a table made only for exceptions, which describes only the prologue."""
    interpreter = _run(fde, fde.end)
    row = interpreter.row
    return interpreter.has_remembered or (row.cfa_offset == 0 and not row.rules)


def _run(fde: Fde, address: int) -> "_Interpreter":
    interpreter, cie = _Interpreter(fde), fde.cie
    interpreter.run(CfiReader(cie.instructions, 0, cie.word_size), address)
    interpreter.initial = interpreter.row.rules.copy()
    interpreter.run(CfiReader(fde.instructions, fde.instructions_address, cie.word_size), address)
    return interpreter


@mypyc_attr(acyclic=True)
class _Interpreter:
    def __init__(self, fde: Fde) -> None:
        self.code_alignment = fde.cie.code_alignment
        self.data_alignment = fde.cie.data_alignment
        self.pointer_encoding = fde.cie.pointer_encoding
        self.location = fde.start
        self.last_location = fde.start  # the highest that was not past the address
        self.row = CfiRow()
        self.initial: dict[int, RegisterRule] = {}
        self.remembered: list[CfiRow] = []
        self.has_remembered = False

    def run(self, code: CfiReader, address: int) -> None:
        while self.location <= address:
            self.last_location = max(self.last_location, self.location)
            if code.at_end():
                return
            self._execute(code.byte(), code)

    def _execute(self, opcode: int, code: CfiReader) -> None:
        row = self.row
        if opcode & 0xC0 == _ADVANCE_LOC:
            self.location += (opcode & 0x3F) * self.code_alignment
        elif _ADVANCE_LOC1 <= opcode <= _ADVANCE_LOC4:
            self.location += code.unsigned(1 << opcode - _ADVANCE_LOC1) * self.code_alignment
        elif opcode == _SET_LOC:
            self.location = code.pointer(self.pointer_encoding)
        elif opcode in (_DEF_CFA, _DEF_CFA_SF, _DEF_CFA_REGISTER):
            row.cfa_register, row.cfa_expression = code.uleb(), None
            if opcode != _DEF_CFA_REGISTER:
                self._execute(_DEF_CFA_OFFSET if opcode == _DEF_CFA else _DEF_CFA_OFFSET_SF, code)
        elif opcode == _DEF_CFA_OFFSET:
            row.cfa_offset = code.uleb()
        elif opcode == _DEF_CFA_OFFSET_SF:
            row.cfa_offset = self._factored(code.sleb())
        elif opcode == _DEF_CFA_EXPRESSION:
            row.cfa_expression = code.block()
        # The standard mentions only registers, but compilers expect the CFA to be saved too.
        elif opcode == _REMEMBER_STATE:
            if len(self.remembered) == _MAX_REMEMBERED_STATES:
                raise BadFileError("too many remembered states")
            self.remembered.append(row.copy())
            self.has_remembered = True
        elif opcode == _RESTORE_STATE:
            if not self.remembered:
                raise BadFileError("no state to restore")
            self.row = self.remembered.pop()
        elif opcode != _NOP:
            self._define_register(opcode, code)

    def _define_register(self, opcode: int, code: CfiReader) -> None:
        if opcode & 0xC0 == _OFFSET:
            self._set(opcode & 0x3F, RegisterRule(AT_OFFSET, self._factored(code.uleb())))
        elif opcode & 0xC0 == _RESTORE:
            self._set(opcode & 0x3F, self.initial.get(opcode & 0x3F))
        elif opcode == _RESTORE_EXTENDED:
            register = code.uleb()
            self._set(register, self.initial.get(register))
        elif opcode in (_OFFSET_EXTENDED, _VAL_OFFSET):
            kind = IS_OFFSET if opcode == _VAL_OFFSET else AT_OFFSET
            self._set(code.uleb(), RegisterRule(kind, self._factored(code.uleb())))
        elif opcode in (_OFFSET_EXTENDED_SF, _VAL_OFFSET_SF):
            kind = IS_OFFSET if opcode == _VAL_OFFSET_SF else AT_OFFSET
            self._set(code.uleb(), RegisterRule(kind, self._factored(code.sleb())))
        elif opcode == _GNU_NEGATIVE_OFFSET_EXTENDED:
            self._set(code.uleb(), RegisterRule(AT_OFFSET, self._factored(-code.uleb())))
        elif opcode == _REGISTER:
            self._set(code.uleb(), RegisterRule(IN_REGISTER, code.uleb()))
        elif opcode == _EXPRESSION:
            self._set(code.uleb(), RegisterRule(AT_EXPRESSION, 0, code.block()))
        elif opcode == _VAL_EXPRESSION:
            self._set(code.uleb(), RegisterRule(IS_EXPRESSION, 0, code.block()))
        elif opcode == _UNDEFINED:
            self._set(code.uleb(), RegisterRule(UNDEFINED))
        elif opcode == _SAME_VALUE:
            self._set(code.uleb(), None)
        elif opcode == _GNU_ARGS_SIZE:  # only exception handlers need it
            code.uleb()
        # The stepper clears pointer authentication bits from every return address anyway.
        elif opcode == _AARCH64_SET_RA_STATE:
            code.uleb()
            code.sleb()
        elif opcode not in (_AARCH64_NEGATE_RA_STATE, _AARCH64_NEGATE_RA_STATE_WITH_PC):
            raise UnwindError(Outcome.UNSUPPORTED_OPCODE)

    def _factored(self, offset: int) -> int:
        return offset * self.data_alignment

    def _set(self, register: int, rule: RegisterRule | None) -> None:
        if rule is None:
            self.row.rules.pop(register, None)
        else:
            self.row.rules[register] = rule
            if len(self.row.rules) > _MAX_REGISTERS:  # each remembered state copies them
                raise BadFileError("too many registers")
