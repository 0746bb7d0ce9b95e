"""One file's instructions, decoded on first need."""

# Compiled with mypyc.

from functools import lru_cache, partial
from typing import Final

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions.effects import CALLS, Assign, Decoder, Flow, Instruction

_PAGE_BYTES: Final = 4096
_CLEAN_UP_REACH = 8
_CACHED_PAGES = 64
_CACHED_INSTRUCTIONS = 16384


class _Pages:
    def __init__(self, read: ReadCode) -> None:
        self._read_file = read
        self._page = lru_cache(_CACHED_PAGES)(read)

    def read(self, address: int, size: int) -> bytes:
        if address < 0:
            return b""
        offset = address % _PAGE_BYTES
        code = self._page(address - offset, _PAGE_BYTES)[offset : offset + size]
        return code if len(code) == size else self._read_file(address, size)


class Code:
    def __init__(self, decoder: Decoder, read: ReadCode) -> None:
        self.convention = decoder.convention
        pages = _Pages(read)
        self.at = lru_cache(_CACHED_INSTRUCTIONS)(partial(decoder.decode, pages.read))
        self.prologues = partial(decoder.prologues, pages.read)

    def call_before(self, return_address: int) -> Instruction:
        """A call that looking back does not find is taken to be an ordinary, indirect one."""
        for size in self.convention.call_sizes:
            call = self.at(return_address - size)
            if call is not None and call.flow in CALLS and call.end == return_address:
                return call
        return Instruction(return_address, flow=Flow.CALL)

    def looks_final(self, call: Instruction, follows_push: bool) -> bool:
        """Whether padding follows it, or nothing takes off the arguments that were pushed."""
        following = self.at(call.end)
        if following is None or following.flow is Flow.PADDING:
            return True
        if not (follows_push and self.convention.call_pushes):
            return False
        for _ in range(_CLEAN_UP_REACH):
            if following is None or following.flow is not Flow.NEXT:
                break
            if change := self._sp_change(following):
                return change < 0
            following = self.at(following.end)
        return True

    def is_in_conditional_epilogue(self, pc: int) -> bool:
        """After `addeq sp, #8` and before `popeq {pc}`, only the flags tell where the frame is."""
        for start in range(pc - self.convention.conditional_reach, pc, 2):
            opening = self.at(start)
            if opening and opening.flow is Flow.NEXT and (opening.bypass or pc) > pc:
                address, has_moved_sp = start, False
                while address < pc and (instruction := self.at(address)):
                    has_moved_sp |= self._sp_change(instruction) != 0
                    address = instruction.end
                if has_moved_sp and address == pc:
                    return True
        return False

    def _sp_change(self, instruction: Instruction) -> int:
        """Taking SP from another register counts as a small rise."""
        sp = self.convention.sp
        moves = [each for each in instruction.effects if isinstance(each, Assign)]
        return sum(each.offset if each.source == sp else 1 for each in moves if each.target == sp)
