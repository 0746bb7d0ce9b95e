"""Unwinds the native frame of YJIT's code, which has no unwind table.

Compiled methods call each other by jumps, so all of them share the one frame that their entry
makes. It has only saved registers, and their number depends on the instruction:

    higher  | return address into Ruby's C code, after an indirect call |
            | the frame pointer, on arm64 and with some options         |
            | three registers of the interpreter                        |
    SP  ->  | registers that are saved around a call, or for an exit    |
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.arch.patterns import pattern
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.unwind.rule import layout_rule
from ebpfprof.unwind.runtime import FrameCursor
from ebpfprof.unwind.sites import Site

METHOD: Final = "yjit"

# It is shown only for the moment in which its control frame is not yet or no longer there.
_LINES: Final = [Line(Function("[yjit]", ""), 0)]
_MAX_FRAME_BYTES: Final = 256
_MAX_KNOWN_ADDRESSES: Final = 4096
_X86_INDIRECT_CALL: Final = pattern(rb"\xff[\xd0-\xd7]\Z")
_ARM64_INDIRECT_CALL: Final = pattern(rb"[\x00\x20\x40\x60\x80\xa0\xc0\xe0][\x00-\x03]\x3f\xd6\Z")


class JitFrames:
    """For all processes that map one file of Ruby."""

    def __init__(self, image: Image, arch: Arch, code_start: int, code_end: int) -> None:
        self._image = image
        self._arch = arch
        self._code_start: i64 = code_start
        self._code_end: i64 = code_end
        self._is_arm64 = arch is ARM64
        self._frame_pointer: i64 = arch.frame_records[0][0].base
        self._follows_call: dict[int, bool] = {}
        self._sites: dict[int, Site] = {}

    def site_at(self, cursor: FrameCursor, bias: i64, context: RuntimeContext) -> Site | None:
        """None if Ruby has not called this code, which then belongs to another JIT."""
        stack, registers, sp = cursor.stack, cursor.registers, cursor.sp
        slot = sp | 8  # calls keep SP aligned to 16
        while slot < sp + _MAX_FRAME_BYTES and stack.has_word(slot):
            if self._is_return_address(stack.word(slot), bias):
                break
            slot += 16
        else:
            slot = 0
        if self._is_arm64 and cursor.is_interrupted:
            link = registers.values[self._arch.return_register]
            is_in_frame = slot != 0 and registers.values[self._frame_pointer] == slot - 8
            if not is_in_frame and self._is_return_address(link, bias):
                # The frame record is being pushed or popped.
                is_pushed = slot == sp + 8 and stack.word(slot) == link
                return self._site(16 if is_pushed else 0, is_pushed, context)
        if slot == 0:
            return None
        pointer = self._frame_pointer
        has_record = registers.has(pointer) and registers.values[pointer] == slot - 8
        return self._site(slot + 8 - sp, self._is_arm64 or has_record, context)

    def _is_return_address(self, word: i64, bias: i64) -> bool:
        if not self._code_start + bias < word <= self._code_end + bias:
            return False
        address = int(word - bias)
        known = self._follows_call.get(address)
        if known is None:
            elf = self._image.elf
            call = _ARM64_INDIRECT_CALL if self._is_arm64 else _X86_INDIRECT_CALL
            known = elf is not None and call.search(elf.read_at(address - 4, 4)) is not None
            if len(self._follows_call) < _MAX_KNOWN_ADDRESSES:
                self._follows_call[address] = known
        return known

    def _site(self, size: int, has_record: bool, context: RuntimeContext) -> Site:
        key = size + has_record
        if key not in self._sites:
            arch = self._arch
            saved = [(arch.return_register, -8)] if size else []
            saved += [(int(self._frame_pointer), -16)] if has_record else []
            rule = layout_rule(METHOD, FrameLayout(arch.sp, size, tuple(saved)), arch)
            self._sites[key] = context.make_site("[ruby]", _LINES, rule)
        return self._sites[key]
