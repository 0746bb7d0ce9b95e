"""Applies a rule: turns a frame's registers into its caller's."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.events import Sample
from ebpfprof.native import i64
from ebpfprof.unwind import cfi
from ebpfprof.unwind.expression import evaluate
from ebpfprof.unwind.frame import ADDRESS_LIMIT, Registers, StackMemory
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule

_MAX_RECORD_DISTANCE: Final = 1 << 23
_ADDRESS_BITS: Final = (36, 39, 42, 47, 48)


class Stepper:
    """Has the registers of the current frame, and moves them up one frame at a time."""

    def __init__(self, arch: Arch) -> None:
        self.registers = Registers(arch.register_count)
        self.sp_register: i64 = arch.sp
        self.pc_register: i64 = arch.pc
        self.cfa: i64 = 0  # of the last frame, also if its step failed
        self._record_is_at_top = arch.frame_record_is_at_top
        self._frame_pointer: i64 = arch.frame_records[0][0].base
        self._frame_pointers: i64 = sum({1 << each[0].base for each in arch.frame_records})
        self._flag_register: i64 = arch.instruction_set_flag[0] if arch.instruction_set_flag else -1
        self._flag_bit: i64 = arch.instruction_set_flag[1] if arch.instruction_set_flag else 0
        self._has_pointer_auth = arch.signs_return_addresses
        self.address_mask: i64 = -1
        self._sp_is_exact = True
        self.has_used_frame_record = False  # so registers may be stale
        self.has_guessed = False  # in the last step

    def start(self, sample: Sample) -> None:
        self.registers.load(sample.registers)
        self.cfa = 0
        self._sp_is_exact = True
        self.has_used_frame_record = False
        self._mark_instruction_set()
        if self._has_pointer_auth:
            # The signature uses the bits above the address space, and the stack is at its top.
            bits = int(sample.initial_sp).bit_length()
            self.address_mask = (1 << (bits if bits in _ADDRESS_BITS else max(_ADDRESS_BITS))) - 1

    def sp(self) -> i64:
        return self.registers.values[self.sp_register]

    def frame_pointer(self) -> i64:
        """0 if it is not known."""
        registers, number = self.registers, self._frame_pointer
        return registers.values[number] if registers.has(number) else i64(0)

    def has_exact_frame_records(self) -> bool:
        """Whether a step by a frame record gives the caller's SP."""
        return self._record_is_at_top

    def step(self, rule: Rule, stack: StackMemory, link_address: int) -> Outcome | None:
        """Returns None if the registers are now the caller's, and otherwise the reason."""
        registers = self.registers
        if rule.ending is not None:
            return rule.ending
        self.has_guessed = rule.is_guess or (
            self.has_used_frame_record
            and rule.base != self.sp_register
            and not rule.is_signal_frame
        )
        if rule.is_frame_record:
            failure = self._by_frame_record(rule, stack)
        elif not self._sp_is_exact and (rule.row is not None or rule.base == self.sp_register):
            failure = self._by_saved_frame_pointer(rule, stack)
        elif rule.row is None:
            failure = self._by_offsets(rule, stack)
        else:
            try:
                self._by_row(rule.row, rule.return_register, stack, link_address)
                failure = None
            except UnwindError as error:
                failure = error.outcome
        if failure is not None:
            return failure
        if not (registers.has(rule.return_register) and registers.has(self.sp_register)):
            return Outcome.UNKNOWN_REGISTER

        self._sp_is_exact = self._record_is_at_top or not rule.is_frame_record
        pc = registers.values[rule.return_register] & self.address_mask
        if not rule.is_signal_frame:  # the call has overwritten what the caller had there
            registers.forget(rule.return_register)
        registers.set(self.pc_register, pc)
        if rule.is_signal_frame:
            self._mark_instruction_set()
        return None

    def _mark_instruction_set(self) -> None:
        """Gives an interrupted PC the Thumb bit, which return addresses already have."""
        registers = self.registers
        if registers.has(self._flag_register):
            flag = registers.values[self._flag_register] >> self._flag_bit & 1
            registers.values[self.pc_register] |= flag

    def _by_offsets(self, rule: Rule, stack: StackMemory) -> Outcome | None:
        if not self.registers.has(rule.base):
            return Outcome.UNKNOWN_REGISTER
        return self._restore(rule, stack, self.registers.values[rule.base] + rule.size)

    def _by_frame_record(self, rule: Rule, stack: StackMemory) -> Outcome | None:
        registers = self.registers
        record = registers.values[rule.base]
        is_plausible = (
            record >= registers.values[self.sp_register] and record % stack.word_size == 0
        )
        if not (registers.has(rule.base) and is_plausible):
            return Outcome.BAD_FP
        # On ARM, gcc's frame pointer points at a return address, and clang's at the next record.
        if rule.alternative is not None and stack.has_word(record):
            word = stack.word(record)
            if word == 0 or 0 < word - record < _MAX_RECORD_DISTANCE:
                rule = rule.alternative
        # The record does not show what else was saved. The other instruction set's frame pointer
        # is probably unchanged and a caller may need it, but any step based on it is a guess.
        registers.known &= self._frame_pointers
        self.has_used_frame_record = True
        return self._restore(rule, stack, record + rule.size)

    def _by_saved_frame_pointer(self, rule: Rule, stack: StackMemory) -> Outcome | None:
        """SP is unknown, but the frame pointer points at the slot that saves the caller's."""
        if rule.is_signal_frame:
            return Outcome.UNKNOWN_REGISTER
        self.has_guessed = True  # the function may have saved it only to use it for data
        saved, frame_pointer = rule.saved, self._frame_pointer
        for index in range(0, len(saved), 2):
            if saved[index] == frame_pointer and self.registers.has(frame_pointer):
                cfa = self.registers.values[frame_pointer] - saved[index + 1]
                return self._restore(rule, stack, cfa)
        return Outcome.UNKNOWN_REGISTER

    def _restore(self, rule: Rule, stack: StackMemory, cfa: i64) -> Outcome | None:
        registers, saved = self.registers, rule.saved
        if not 0 <= cfa < ADDRESS_LIMIT:
            return Outcome.BAD_SP
        self.cfa = cfa
        registers.set(self.sp_register, cfa)
        for index in range(0, len(saved), 2):
            register, address = saved[index], cfa + saved[index + 1]
            if stack.has_word(address):
                registers.set(register, stack.word(address))
            elif register == rule.return_register:
                return stack.why_missing(address)
            else:
                registers.forget(register)
        return None

    def _by_row(
        self, row: cfi.CfiRow, return_register: int, stack: StackMemory, link_address: int
    ) -> None:
        registers = self.registers
        # At a return address this is off by one, which rounding to a page removes.
        load_bias = int(registers.values[self.pc_register]) - link_address & -4096
        if row.cfa_expression is None:
            self.cfa = registers.get(row.cfa_register) + row.cfa_offset
        else:
            self.cfa = evaluate(row.cfa_expression, registers, stack, load_bias)
        if not 0 <= self.cfa < ADDRESS_LIMIT:
            raise UnwindError(Outcome.BAD_SP)

        # Every rule reads this frame's registers, so none is written until all are computed.
        recovered: dict[int, int | None] = {self.sp_register: self.cfa}
        for register, register_rule in row.rules.items():
            try:
                recovered[register] = self._recover(register_rule, stack, load_bias)
            except UnwindError:
                if register in (return_register, self.sp_register):
                    raise
                recovered[register] = None
        for register, value in recovered.items():
            if value is None:
                registers.forget(register)
            else:
                registers.set(register, value)

    def _recover(
        self, register_rule: cfi.RegisterRule, stack: StackMemory, load_bias: int
    ) -> int | None:
        if register_rule.kind == cfi.UNDEFINED:
            return None
        if register_rule.kind == cfi.IN_REGISTER:
            return int(self.registers.get(register_rule.operand))
        if register_rule.kind in (cfi.AT_OFFSET, cfi.IS_OFFSET):
            value: i64 = self.cfa + register_rule.operand
        else:
            value = evaluate(register_rule.expression, self.registers, stack, load_bias, self.cfa)
        if register_rule.kind in (cfi.IS_OFFSET, cfi.IS_EXPRESSION):
            return int(value)
        if not stack.has_word(value):
            raise UnwindError(stack.why_missing(value))
        return int(stack.word(value))
