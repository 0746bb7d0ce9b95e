"""Interpreted frames. All methods share the interpreter's code, and each frame names its method:

    | return address |
    | caller's FP    |  <- FP
    | caller's SP    |  which an adapter or the locals have moved
    | ...            |
    | Method         |  FP - 24
    | ...            |
    | bytecode       |  in a register while it runs; the interpreter's code shows its offset

The interpreter's code matters only where it builds or removes a frame.
"""

# Compiled with mypyc.

from bisect import bisect_right
from collections import Counter
from typing import Final

from ebpfprof.runtimes.hotspot import cpu as states
from ebpfprof.runtimes.hotspot.cpu import InterpreterRange, JvmCpu
from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.memory import JvmMemory, signed, unsigned
from ebpfprof.runtimes.hotspot.rules import CallerGuess, register, via_return_slot, word
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor

METHOD_SLOT: Final = -24
MAX_EXTENSION_BYTES: Final = 1 << 19  # a method has at most 65,535 locals

_CALLERS_SP_SLOT: Final = -8
_MAX_CODE_BYTES: Final = 1 << 22
_MAX_CODELETS: Final = 1024
_COMPLETE_RANGE: Final = InterpreterRange(0, 0, states.COMPLETE, 0, 0)


class TemplateInterpreter:
    def __init__(self, memory: JvmMemory, layout: VmLayout, cpu: JvmCpu, queue: int) -> None:
        self.start = memory.word(queue + layout.queue_buffer)
        size = memory.int32(queue + layout.queue_end)
        self._cpu = cpu
        self._code = code = memory.read(self.start, min(size, _MAX_CODE_BYTES))
        self.end = self.start + len(code)
        self._ranges: list[InterpreterRange] = []
        offset = 0
        for _ in range(_MAX_CODELETS):
            size = signed(code, offset + layout.codelet_size, 4)
            if size <= 0:
                break
            if signed(code, offset + layout.codelet_bytecode, 4) < 0:
                description = unsigned(code, offset + layout.codelet_description, 8)
                if memory.text(description).startswith("method entry point"):
                    self._ranges += cpu.entry_ranges(code, offset, offset + size)
            offset += size
        self._ranges += cpu.exit_ranges(code)
        self._ranges.sort(key=lambda each: each.start)
        self._starts = [self.start + code_range.start for code_range in self._ranges]

        slots = Counter(cpu.saved_bytecode_slots(code)).most_common(1)
        self.bytecode_slot: int = slots[0][0] if slots else 0
        read = [_CALLERS_SP_SLOT - 16, METHOD_SLOT - 16, self.bytecode_slot - 16]
        self._rule = cpu.record_rule([cpu.sp, _CALLERS_SP_SLOT - 16], read)
        # On arm64, a frame takes the unused part of its interpreted caller's expression stack.
        # That caller's SP is then too low to be used, and it is found by FP alone.
        self._overlapping_rule = cpu.record_rule([], read)
        self._min_extension = 0 if cpu.pushed_bytes else -MAX_EXTENSION_BYTES

    def is_understood(self) -> bool:
        """Whether the code that builds a frame, and the code that removes it, have been found."""
        found = {code_range.state for code_range in self._ranges}
        return self.bytecode_slot < METHOD_SLOT and found >= {
            states.PUSHING_LOCALS,
            states.RETURNING,
        }

    def contains(self, pc: int) -> bool:
        return self.start <= pc < self.end

    def code_before(self, pc: int, size: int) -> bytes:
        return self._code[max(pc - self.start - size, 0) : pc - self.start]

    def range_at(self, pc: int) -> InterpreterRange:
        index = bisect_right(self._starts, pc) - 1
        is_inside = index >= 0 and pc - self.start < self._ranges[index].end
        return self._ranges[index] if is_inside else _COMPLETE_RANGE

    def is_frame(self, cursor: FrameCursor, frame: int, sp: int) -> bool:
        """Whether `frame` may be the FP of an interpreted frame which reaches down to `sp`."""
        extension = word(cursor, frame + _CALLERS_SP_SLOT) - frame
        is_placed = frame % 8 == 0 and frame + self.bytecode_slot >= sp
        return is_placed and self._min_extension < extension < MAX_EXTENSION_BYTES

    def rule_at(self, cursor: FrameCursor, frame: int) -> Rule:
        """For a complete frame."""
        if self._min_extension and word(cursor, frame + _CALLERS_SP_SLOT) < frame + 16:
            return self._overlapping_rule
        return self._rule

    def caller_guesses(
        self, code_range: InterpreterRange, cursor: FrameCursor
    ) -> list[CallerGuess]:
        """For an incomplete frame. The most likely guess is first."""
        cpu, sp, state = self._cpu, int(cursor.sp), code_range.state
        callers_sp = register(cursor, code_range.sp_register)
        if state in (states.LINKING, states.LINKED, states.FILLING, states.LEAVING):
            frame = sp if state == states.LINKING else register(cursor, cpu.frame_pointer)
            if state == states.FILLING:
                callers_sp = word(cursor, frame + _CALLERS_SP_SLOT)
            guess = CallerGuess(self._at_least(callers_sp, frame + 16), frame + 8)
            guess.fp_slot = frame
            return [guess]
        in_register = CallerGuess(self._at_least(callers_sp, sp), 0, code_range.return_register)
        if state == states.LEFT:
            return [CallerGuess(callers_sp, sp)]
        if state == states.RETURNING:
            # An exception, or the move to compiled code, has more to do before it jumps.
            later = [via_return_slot(sp + 8 * slot) for slot in range(4)]
            return [in_register, CallerGuess(sp, 0, code_range.return_register), *later]
        if state == states.PUSHING_LOCALS or not cpu.pushed_bytes:
            return [in_register]
        return [CallerGuess(callers_sp, sp + 8 * slot) for slot in range(5)]

    def _at_least(self, callers_sp: int, lowest: int) -> int:
        return max(callers_sp, lowest) if self._min_extension else callers_sp
