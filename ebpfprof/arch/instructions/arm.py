"""32-bit ARM. An odd address is Thumb code, here and in every address that comes out."""

import re
from collections.abc import Iterator

from ebpfprof.arch.descriptor import ReadCode
from ebpfprof.arch.instructions import libcapstone
from ebpfprof.arch.instructions.arm_data import is_literal, starts_instruction, table_targets
from ebpfprof.arch.instructions.arm_operands import LR, PC, SP, effects_of
from ebpfprof.arch.instructions.disassembler import Disassembler, branch_target
from ebpfprof.arch.instructions.effects import (
    Assign,
    Convention,
    Decoder,
    Flow,
    Instruction,
    Load,
    matches_backward,
)
from ebpfprof.arch.instructions.thumb_branches import branch_at

_ALWAYS = 14
_LONGEST_CONDITIONAL_RUN = 8
_MOST_BLOCKS = 4
_BRANCHES = ("b", "cbz", "cbnz")
_TRAPS = ("udf", "bkpt", "trap")
_NOTABLE = frozenset((*_BRANCHES, *_TRAPS, "bl", "blx", "bx", "tbb", "tbh", "nop"))

_ARM = Disassembler(libcapstone.ARM, libcapstone.MODE_ARM, sizes=(4,))
_THUMB = Disassembler(libcapstone.ARM, libcapstone.MODE_THUMB, sizes=(2, 4))

# push {...}; sub sp, #N; push.w {...}; str REG, [sp, #-N]!
_THUMB_PROLOGUE = re.compile(
    rb"(?=.[\xb4\xb5]|[\x80-\xff]\xb0|\x2d\xe9|\x4d\xf8.[\x0d-\xed])", re.DOTALL
)
# push {...}; str REG, [sp, #-N]!; sub sp, sp, #N
_ARM_PROLOGUE = re.compile(rb"(?=..\x2d[\xe9\xe5]|.[\xd0-\xdf]\x4d\xe2)", re.DOTALL)


def _is_if_then(code: bytes) -> bool:
    return len(code) >= 2 and code[1] == 0xBF and code[0] & 15 != 0


def _end_of_if_then(read: ReadCode, address: int) -> int:
    """An IT block runs whole or not at all, as far as frames go: no compiler moves SP in an
    else part. So IT is a branch around the block, and an address inside needs no context.
    A long epilogue takes several blocks with one condition.
    """
    condition = read(address - 1, 1)[0] >> 4
    for _ in range(_MOST_BLOCKS):
        code = read(address - 1, 2)
        if not _is_if_then(code) or code[0] >> 4 != condition:
            break
        address += 2
        for _ in range(5 - (code[0] & -code[0]).bit_length()):
            address += 4 if read(address, 1) >= b"\xe8" else 2  # odd, so the high byte
    return address


def _end_of_conditional_run(read: ReadCode, address: int) -> int:
    """Neighbours with one condition go together, as in `addeq sp, #8; popeq {pc}`."""
    conditions = [byte >> 4 for byte in read(address, 4 * _LONGEST_CONDITIONAL_RUN)[3::4]]
    count = 1
    while count < len(conditions) and conditions[count] == conditions[0]:
        count += 1
    return address + 4 * count


def _call(read: ReadCode, address: int, end: int, name: str, text: str) -> Instruction:
    """Thumb's direct calls do not come here, so a direct blx leads to Thumb code."""
    targets = (branch_target(text, address) | (name == "blx"),) if text.startswith("#") else ()
    return Instruction(end, (), Flow.FINAL_CALL if is_literal(read, end) else Flow.CALL, targets)


def _write_to_pc(end: int, name: str, text: str) -> Instruction:
    effects = effects_of(name, text)
    if text == "pc, lr":
        return Instruction(end, flow=Flow.RETURN)
    if text.startswith(("pc, [ip]", "pc, [ip, #", "pc, [pc, #")):  # a PLT stub or a veneer
        return Instruction(end, flow=Flow.TAIL_CALL)
    if name == "add" and text.startswith("pc, pc, "):  # into a table of code, as in memcpy
        return Instruction(end, (), Flow.COMPUTED_JUMP, (end + 4,))
    is_pop = any(isinstance(effect, Load) and effect.base == SP for effect in effects)
    if is_pop or name.startswith("ldm"):
        return Instruction(end, (*effects, Assign(LR, PC)), Flow.RETURN)
    return Instruction(end, flow=Flow.COMPUTED_JUMP)


def _classify(read: ReadCode, address: int, end: int, name: str, text: str) -> Instruction:
    if name not in _NOTABLE and "pc" not in text:
        return Instruction(end, effects_of(name, text))
    if name in ("bl", "blx"):
        return _call(read, address, end, name, text)
    if name in _BRANCHES:
        target = branch_target(text, address)
        return Instruction(end, (), Flow.JUMP, (target,), None if name == "b" else end)
    if name == "bx" and text == "pc":  # a linker's stub, on the way to ARM code
        return Instruction(end, (), Flow.JUMP, (address + 4 & ~3,))
    if name == "bx":
        return Instruction(end, flow=Flow.RETURN if text == "lr" else Flow.COMPUTED_JUMP)
    if name in ("tbb", "tbh"):
        entry_size, index = 1 if name == "tbb" else 2, read(end - 3, 1)[0] & 15
        targets = table_targets(read, end, entry_size, index) if text.startswith("[pc") else ()
        return Instruction(end, (), Flow.JUMP if targets else Flow.COMPUTED_JUMP, targets)
    if name in _TRAPS:
        return Instruction(end, flow=Flow.TRAP)
    if name == "nop":
        return Instruction(end, flow=Flow.PADDING)
    names_pc = text.startswith("pc,") or text.endswith("pc}")
    if names_pc and not name.startswith(("st", "push", "cm")):
        return _write_to_pc(end, name, text)
    return Instruction(end, effects_of(name, text))


class _Arm:
    convention = Convention(
        word_size=4,
        sp=SP,
        return_register=LR,
        callee_saved=tuple(range(4, 12)),
        frame_pointers=(7, 11),
        call_sizes=(4,),
        stack_alignment=4,  # 8 by the book, but not in calls within a file
        conditional_reach=16,
    )

    def decode(self, read: ReadCode, address: int) -> Instruction | None:
        code = read(address & ~1, 4)
        if len(code) < 2 or address & 3 == 2:
            return None
        if address & 1:
            return self._decode_thumb(read, address, code)
        if (found := _ARM.first_in(code)) is None:
            return None
        _, name, text = found
        if code[3] >> 4 >= _ALWAYS:
            return _classify(read, address, address + 4, name, text)
        unconditional = name.partition(".")[0][:-2]
        instruction = _classify(read, address, address + 4, unconditional, text)
        instruction.bypass = _end_of_conditional_run(read, address)
        return instruction

    def _decode_thumb(self, read: ReadCode, address: int, code: bytes) -> Instruction | None:
        if _is_if_then(code):
            if not starts_instruction(read, address - 1):  # half of b.w often looks the same
                return None
            return Instruction(address + 2, bypass=_end_of_if_then(read, address))
        if branch := branch_at(address, code):
            if branch.flow is Flow.CALL and is_literal(read, branch.end):
                branch.flow = Flow.FINAL_CALL
            return branch
        # capstone gets one instruction's bytes at a time, so it never enters an IT block.
        if (found := _THUMB.first_in(code)) is None:
            return None
        size, name, text = found
        return _classify(read, address, address + size, name.partition(".")[0], text)

    def prologues(self, read: ReadCode, start: int, end: int) -> Iterator[int]:
        thumb = end & 1
        pattern, alignment = (_THUMB_PROLOGUE, 2) if thumb else (_ARM_PROLOGUE, 4)
        for address in matches_backward(pattern, read, start, end, alignment):
            if not is_literal(read, address & ~3 | thumb):
                yield address | thumb


def decoder(word_size: int) -> Decoder:
    return _Arm()
