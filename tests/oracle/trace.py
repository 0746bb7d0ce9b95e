"""Runs a program one instruction at a time, and records its true call stack.

This uses no frames or tables. An executed call pushes its return address, and arriving there with
the caller's SP pops it. So a tail call replaces its caller.

The emulator does not stop at an instruction that a Thumb IT block skips. All others are recorded.
"""

import ctypes
from functools import cache
from typing import NamedTuple

import unicorn

from oracle.cpus import ARM, THUMB_STATE
from oracle.linux import EmulationError, Process

SAMPLE_REGISTERS = 33
RED_ZONE = 128
MAX_STEPS = 500_000

_CPSR = 16


class Step(NamedTuple):
    """The state just before an instruction."""

    pc: int
    is_thumb: bool
    callers: tuple[int, ...]  # return addresses, innermost first
    registers: bytes
    stack_address: int
    stack: bytes


class Trace(NamedTuple):
    initial_sp: int
    steps: list[Step]


def trace(program, arguments):
    process = Process(program, arguments)
    recorder = _Recorder(program, process)
    process.uc.hook_add(unicorn.UC_HOOK_CODE, recorder.before_instruction)
    process.run()
    return Trace(process.initial_sp, recorder.steps)


class _Recorder:
    def __init__(self, program, process):
        self.steps = []
        self._program = program
        self._process = process
        self._is_call = cache(program.is_call)
        self._starts_function = cache(program.starts_function)
        self._callers = ()
        self._sps_at_calls = []
        self._call = None  # the last instruction's return address and SP, if it was a call

        numbers = program.cpu.registers
        self._values = (ctypes.c_uint64 * SAMPLE_REGISTERS)()
        places = [ctypes.addressof(self._values) + 8 * index for index in range(len(numbers))]
        self._batch = (
            (ctypes.c_int * len(numbers))(*numbers),
            (ctypes.c_void_p * len(numbers))(*places),
            ctypes.c_int(len(numbers)),
        )

    def before_instruction(self, uc, pc, size, _):
        cpu, values = self._program.cpu, self._values
        # The public reg_read_batch builds these arrays anew each time, at many times the cost.
        if uc._do_reg_read_batch(*self._batch) or len(self.steps) == MAX_STEPS:
            raise EmulationError(f"gave up at {self._program.describe(pc)}")
        values[cpu.pc], sp = pc, values[cpu.sp]
        is_thumb = cpu is ARM and bool(values[_CPSR] & THUMB_STATE)
        self._follow(pc, sp)
        stack = self._process.stack_from(sp - RED_ZONE)
        self.steps.append(Step(pc, is_thumb, self._callers, bytes(values), sp - RED_ZONE, stack))
        self._call = (pc + size, sp) if self._is_call(pc, is_thumb) else None

    def _follow(self, pc, sp):
        if self._call:
            return_address, sp_at_call = self._call
            # A call that leads to the next instruction failed its condition, or is i386's way
            # to read the PC, unless it is a function's last and the callee happens to follow.
            if pc != return_address or self._starts_function(pc):
                self._callers = (return_address, *self._callers)
                self._sps_at_calls.append(sp_at_call)
        elif self._callers and sp >= self._sps_at_calls[-1]:
            if pc == self._callers[0] and not self._starts_function(pc):
                self._callers = self._callers[1:]
                self._sps_at_calls.pop()
            elif sp > self._sps_at_calls[-1]:
                raise EmulationError(f"missed a return before {self._program.describe(pc)}")
