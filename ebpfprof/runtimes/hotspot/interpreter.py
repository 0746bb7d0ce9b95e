"""Interpreted frames. All methods share the interpreter's code, and each frame names its method:

    | return address |
    | caller's RBP   |  <- RBP
    | caller's SP    |  which an adapter or the locals have moved
    | ...            |
    | Method         |  RBP - 24
    | ...            |
    | bytecode       |  RBP - 64; in R13 while it runs

The interpreter's code matters only where it builds or removes a frame.
"""

# Compiled with mypyc.

import re
from bisect import bisect_right
from typing import Final

from ebpfprof.arch.x86_64 import BY_ENCODING
from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.memory import JvmMemory, signed, unsigned
from ebpfprof.runtimes.hotspot.rules import (
    R13,
    RAX,
    RBP,
    RIP,
    RSP,
    CallerGuess,
    fixed_rule,
    register,
    via_return_slot,
    word,
)
from ebpfprof.unwind.runtime import FrameCursor

METHOD_SLOT: Final = -24
BYTECODE_SLOT: Final = -64
INTERPRETED_RULE: Final = fixed_rule(
    RBP, 16, [RIP, -8, RBP, -16, RSP, -24], [-24, METHOD_SLOT - 16, BYTECODE_SLOT - 16]
)

# The states of the frame in a range of code.
COMPLETE: Final = 0
CALLED: Final = 1  # the return address is on top of the stack
PUSHING_LOCALS: Final = 2  # the return address is in RAX
LINKING: Final = 3  # the return address and RBP have been pushed
FILLING: Final = 4  # RBP is the new frame's
LEFT: Final = 5  # RBP is the caller's again
RETURNING: Final = 6  # and the return address is in a register
FRAMELESS: Final = 7  # an intrinsic method, which makes no frame

_MAX_CODE_BYTES: Final = 1 << 22
_MAX_CODELETS: Final = 1024
MAX_EXTENSION_BYTES: Final = 1 << 19  # a method has at most 65,535 locals

# pop %rax; lea -8(%rsp,%rcx,8), %r14 ... push %rax; push %rbp; mov %rsp, %rbp; push %r13 ...
# Then come, among others, a collector's barriers. Last is
# push $0; mov %rsp, (%rsp), or from JDK 22 on push $-9.
_ENTRY: Final = re.compile(
    rb"\x58(?P<locals>\x4c\x8d\x74\xcc\xf8.{,96}?\x50)\x55(?P<link>\x48\x8b\xec)\x41\x55"
    rb".{,2048}?(?:\x48\x89\x24\x24|\x6a\xf7|\x68\xf7\xff\xff\xff)",
    re.DOTALL,
)
# leave; maybe clear a flag; pop the return address; mov the caller's SP to %rsp ... jmp *
_EXIT: Final = re.compile(
    rb"\xc9(?:\x41\xc6\x87..\0\0\0)?(?P<pop>\x41?[\x58-\x5f])(?P<move>[\x48\x49]\x8b[\xe0-\xe7])"
    rb".{,160}?\xff[\xe0-\xe7\xa0-\xa7]",
    re.DOTALL,
)


class InterpreterRange:
    """A range of the interpreter's code in which the frame is in one state."""

    def __init__(self, start: int, end: int, state: int) -> None:
        self.start = start
        self.end = end
        self.state = state
        self.return_register = RAX
        self.sp_register = R13  # has the caller's SP


_COMPLETE_RANGE: Final = InterpreterRange(0, 0, COMPLETE)


class TemplateInterpreter:
    def __init__(self, memory: JvmMemory, layout: VmLayout, queue: int) -> None:
        self.start = memory.word(queue + layout.queue_buffer)
        size = memory.int32(queue + layout.queue_end)
        self._code = memory.read(self.start, min(size, _MAX_CODE_BYTES))
        self.end = self.start + len(self._code)
        self._ranges: list[InterpreterRange] = []
        offset = 0
        for _ in range(_MAX_CODELETS):
            size = signed(self._code, offset + layout.codelet_size, 4)
            if size <= 0:
                break
            if signed(self._code, offset + layout.codelet_bytecode, 4) < 0:
                description = unsigned(self._code, offset + layout.codelet_description, 8)
                if memory.text(description).startswith("method entry point"):
                    self._add_entry(offset, offset + size)
            offset += size
        self._add_exits()
        self._ranges.sort(key=lambda each: each.start)
        self._starts = [code_range.start for code_range in self._ranges]

    def contains(self, pc: int) -> bool:
        return self.start <= pc < self.end

    def code_before(self, pc: int, size: int) -> bytes:
        return self._code[max(pc - self.start - size, 0) : pc - self.start]

    def range_at(self, pc: int) -> InterpreterRange:
        index = bisect_right(self._starts, pc) - 1
        return (
            self._ranges[index] if index >= 0 and pc < self._ranges[index].end else _COMPLETE_RANGE
        )

    def _add_entry(self, start: int, end: int) -> None:
        match = _ENTRY.search(self._code, start, end)
        if match is None:
            self._add(start, end, FRAMELESS)
            return
        self._add(start, match.start("locals"), CALLED)
        self._add(match.start("locals"), match.end("locals"), PUSHING_LOCALS)
        self._add(match.end("locals"), match.start("link"), CALLED)
        self._add(match.start("link"), match.end("link"), LINKING)
        self._add(match.end("link"), match.end(), FILLING)

    def _add_exits(self) -> None:
        for match in _EXIT.finditer(self._code):
            left = self._add(match.start() + 1, match.end("pop"), LEFT)
            popped = self._add(match.end("pop"), match.end(), RETURNING)
            left.sp_register = popped.sp_register = _register_in(match["move"])
            popped.return_register = _register_in(match["pop"])

    def _add(self, start: int, end: int, state: int) -> InterpreterRange:
        self._ranges.append(InterpreterRange(self.start + start, self.start + end, state))
        return self._ranges[-1]


def is_frame(cursor: FrameCursor, frame: int, sp: int) -> bool:
    """Whether `frame` may be the RBP of an interpreted frame which reaches down to `sp`."""
    extension = word(cursor, frame - 8) - frame
    return frame % 8 == 0 and frame + BYTECODE_SLOT >= sp and 0 < extension < MAX_EXTENSION_BYTES


def caller_guesses(code_range: InterpreterRange, cursor: FrameCursor) -> list[CallerGuess]:
    """For an incomplete frame. The most likely guess is first."""
    sp, state = int(cursor.sp), code_range.state
    callers_sp = register(cursor, code_range.sp_register)
    in_register = CallerGuess(callers_sp, 0, code_range.return_register)
    if state == PUSHING_LOCALS:
        return [in_register]
    if state in (LINKING, FILLING):
        frame = sp if state == LINKING else register(cursor, RBP)
        guess = CallerGuess(callers_sp if frame == sp else word(cursor, frame - 8), frame + 8)
        guess.rbp_slot = frame
        return [guess]
    if state == LEFT:
        return [CallerGuess(callers_sp, sp)]
    if state == RETURNING:
        # An exception, or the move to compiled code, has more to do before it jumps.
        later = [via_return_slot(sp + 8 * slot) for slot in range(4)]
        return [in_register, CallerGuess(sp, 0, code_range.return_register), *later]
    return [CallerGuess(callers_sp, sp + 8 * slot) for slot in range(5)]


def _register_in(instruction: bytes) -> int:
    is_high = len(instruction) > 1 and instruction[0] & 1
    return BY_ENCODING[(instruction[-1] & 7) + (8 if is_high else 0)]
