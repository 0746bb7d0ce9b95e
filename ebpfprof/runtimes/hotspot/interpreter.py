"""The template interpreter. All methods share its code, and each frame says whose it is:

    | return address |
    | caller's RBP   |  <- RBP
    | caller's SP    |  which an adapter or the locals have moved
    | ...            |
    | Method         |  RBP - 24
    | ...            |
    | bytecode       |  RBP - 64; in R13 while it runs

Only where it builds or leaves a frame do we need its code.
"""

# Compiled with mypyc.

import re
from bisect import bisect_right
from typing import Final

from ebpfprof.runtimes.hotspot.exits import (
    R13,
    RAX,
    RBP,
    RIP,
    RSP,
    Exit,
    make_rule,
    register,
    returning_from,
    word,
)
from ebpfprof.runtimes.hotspot.layout import Layout
from ebpfprof.runtimes.hotspot.memory import Memory, signed, unsigned
from ebpfprof.unwind.runtime import FrameCursor

METHOD_SLOT: Final = -24
BYTECODE_SLOT: Final = -64
OUT_OF_FRAME: Final = make_rule(RBP, 16, [RIP, -8, RBP, -16, RSP, -24])

# What has become of the frame in a stretch of code.
WHOLE: Final = 0
CALLED: Final = 1  # the return address is on top of the stack
MAKING_LOCALS: Final = 2  # it is in RAX
LINKING: Final = 3  # it has been pushed again, and so has RBP
FILLING: Final = 4  # RBP is the new frame's
LEFT: Final = 5  # RBP is the caller's again
RETURNING: Final = 6  # and the return address is in a register
FRAMELESS: Final = 7  # an intrinsic method, which makes none

_MAX_CODE_BYTES: Final = 1 << 22
_MAX_CODELETS: Final = 1024
_MAX_EXTENSION_BYTES: Final = 1 << 19  # a method has at most 65,535 locals
_BY_ENCODING: Final = (0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15)  # DWARF's numbers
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


class Stretch:
    def __init__(self, start: int, end: int, state: int) -> None:
        self.start = start
        self.end = end
        self.state = state
        self.return_register = RAX
        self.sp_register = R13  # holds the caller's


_ELSEWHERE: Final = Stretch(0, 0, WHOLE)


class Interpreter:
    def __init__(self, memory: Memory, layout: Layout, queue: int) -> None:
        self.start = memory.word(queue + layout.queue_buffer)
        size = signed(memory.read(queue + layout.queue_end, 4), 0, 4)
        self._code = memory.read(self.start, min(size, _MAX_CODE_BYTES))
        self.end = self.start + len(self._code)
        self._stretches: list[Stretch] = []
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
        self._stretches.sort(key=_start_of)
        self._starts = [stretch.start for stretch in self._stretches]

    def code_before(self, pc: int, size: int) -> bytes:
        return self._code[max(pc - self.start - size, 0) : pc - self.start]

    def stretch_at(self, pc: int) -> Stretch:
        index = bisect_right(self._starts, pc) - 1
        return (
            self._stretches[index] if index >= 0 and pc < self._stretches[index].end else _ELSEWHERE
        )

    def _add_entry(self, start: int, end: int) -> None:
        match = _ENTRY.search(self._code, start, end)
        if match is None:
            self._add(start, end, FRAMELESS)
            return
        self._add(start, match.start("locals"), CALLED)
        self._add(match.start("locals"), match.end("locals"), MAKING_LOCALS)
        self._add(match.end("locals"), match.start("link"), CALLED)
        self._add(match.start("link"), match.end("link"), LINKING)
        self._add(match.end("link"), match.end(), FILLING)

    def _add_exits(self) -> None:
        for match in _EXIT.finditer(self._code):
            left = self._add(match.start() + 1, match.end("pop"), LEFT)
            popped = self._add(match.end("pop"), match.end(), RETURNING)
            left.sp_register = popped.sp_register = _register_in(match["move"])
            popped.return_register = _register_in(match["pop"])

    def _add(self, start: int, end: int, state: int) -> Stretch:
        self._stretches.append(Stretch(self.start + start, self.start + end, state))
        return self._stretches[-1]


def is_frame(cursor: FrameCursor, frame: int, sp: int) -> bool:
    """Whether that may be the RBP of an interpreted frame which reaches down to `sp`."""
    extension = word(cursor, frame - 8) - frame
    return frame % 8 == 0 and frame + BYTECODE_SLOT >= sp and 0 < extension < _MAX_EXTENSION_BYTES


def ways_out(stretch: Stretch, cursor: FrameCursor) -> list[Exit]:
    """Where the frame is not whole, the likeliest first."""
    sp, state = int(cursor.sp), stretch.state
    callers_sp = register(cursor, stretch.sp_register)
    in_register = Exit(callers_sp, 0, stretch.return_register)
    if state == MAKING_LOCALS:
        return [in_register]
    if state in (LINKING, FILLING):
        frame = sp if state == LINKING else register(cursor, RBP)
        way = Exit(callers_sp if frame == sp else word(cursor, frame - 8), frame + 8)
        way.rbp_slot = frame
        return [way]
    if state == LEFT:
        return [Exit(callers_sp, sp)]
    if state == RETURNING:
        # An exception, or the move to compiled code, has more to do before it jumps.
        later = [returning_from(sp + 8 * slot) for slot in range(4)]
        return [in_register, Exit(sp, 0, stretch.return_register), *later]
    return [Exit(callers_sp, sp + 8 * slot) for slot in range(5)]


def _register_in(instruction: bytes) -> int:
    is_high = len(instruction) > 1 and instruction[0] & 1
    return _BY_ENCODING[(instruction[-1] & 7) + (8 if is_high else 0)]


def _start_of(stretch: Stretch) -> int:
    return stretch.start
