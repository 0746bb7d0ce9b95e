"""Applies a rule: turns a frame's registers into its caller's."""

from ebpfprof.arch.descriptor import Arch
from ebpfprof.native import i64
from ebpfprof.unwind import cfi
from ebpfprof.unwind.expression import evaluate
from ebpfprof.unwind.frame import Registers, Stack
from ebpfprof.unwind.outcome import Outcome, UnwindError
from ebpfprof.unwind.rule import Rule


class Stepper:
    def __init__(self, arch: Arch) -> None:
        self.registers = Registers(arch.register_count)
        self.sp_register: i64 = arch.sp
        self.pc_register: i64 = arch.pc
        self.cfa: i64 = 0  # of the last frame, also if its step failed

    def step(self, rule: Rule, stack: Stack, link_address: int) -> Outcome | None:
        """Returns None when the registers are the caller's, and else why they are not."""
        registers = self.registers
        if rule.ending is not None:
            return rule.ending
        if registers.has(rule.root_if_zero) and registers.values[rule.root_if_zero] == 0:
            return Outcome.COMPLETE
        if rule.row is None:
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
        registers.set(self.pc_register, registers.values[rule.return_register])
        return None

    def _by_offsets(self, rule: Rule, stack: Stack) -> Outcome | None:
        registers = self.registers
        if not registers.has(rule.base):
            return Outcome.UNKNOWN_REGISTER
        base = registers.values[rule.base]
        cfa = self.cfa = base + rule.size
        if rule.guessed_for is not None:
            if base < registers.values[self.sp_register] or base & 7:
                return rule.guessed_for
            registers.known = 0  # a frame record does not say what else the function saved
        registers.set(self.sp_register, cfa)

        saved = rule.saved
        for index in range(0, len(saved), 2):
            register, address = saved[index], cfa + saved[index + 1]
            if stack.holds(address):
                registers.set(register, stack.word(address))
            elif register == rule.return_register:
                return stack.why_missing(address)
            else:
                registers.forget(register)
        return None

    def _by_row(self, row: cfi.Row, return_register: int, stack: Stack, link_address: int) -> None:
        registers = self.registers
        # Off by the one byte at a return address, which rounding to pages takes away.
        load_bias = int(registers.values[self.pc_register]) - link_address & -4096
        if row.cfa_expression is None:
            self.cfa = registers.get(row.cfa_register) + row.cfa_offset
        else:
            self.cfa = evaluate(row.cfa_expression, registers, stack, load_bias)

        # Every recovery reads this frame's registers, so none is written until all are known.
        recovered: dict[int, int | None] = {self.sp_register: self.cfa}
        for register, recovery in row.recoveries.items():
            try:
                recovered[register] = self._recover(recovery, stack, load_bias)
            except UnwindError:
                if register in (return_register, self.sp_register):
                    raise
                recovered[register] = None
        for register, value in recovered.items():
            if value is None:
                registers.forget(register)
            else:
                registers.set(register, value)

    def _recover(self, recovery: cfi.Recovery, stack: Stack, load_bias: int) -> int | None:
        if recovery.kind == cfi.UNDEFINED:
            return None
        if recovery.kind == cfi.IN_REGISTER:
            return int(self.registers.get(recovery.operand))
        if recovery.kind in (cfi.AT_OFFSET, cfi.IS_OFFSET):
            value: i64 = self.cfa + recovery.operand
        else:
            value = evaluate(recovery.expression, self.registers, stack, load_bias, self.cfa)
        if recovery.kind in (cfi.IS_OFFSET, cfi.IS_EXPRESSION):
            return int(value)
        if not stack.holds(value):
            raise UnwindError(stack.why_missing(value))
        return int(stack.word(value))
