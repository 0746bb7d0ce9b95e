"""How to leave a frame of V8's code. Each has a frame record, unless it was interrupted."""

# Compiled with mypyc.

import re
from functools import cache
from typing import Final

from ebpfprof.arch.arm64 import ARM64, SP, branch_target
from ebpfprof.arch.descriptor import Arch, FrameLayout, ReadCode
from ebpfprof.arch.instructions.effects import signed
from ebpfprof.arch.patterns import word_at
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.native import i64, vec
from ebpfprof.runtimes.jit.lookahead import NO_FRAME, Lookahead
from ebpfprof.unwind.rule import Rule, guessed_rule

METHOD: Final = "node"
FUNCTION_SLOT: Final = -16  # from the frame pointer
CONTEXT_SLOT: Final = -8  # a frame that is not JavaScript's has its type here, as an even number

# A compiled function has its frame record, except this close to a prologue or an epilogue.
_EDGE_BYTES: Final = 48
_PROLOGUE: Final = b"\x55\x48\x89\xe5"  # push rbp; mov rbp, rsp
_EPILOGUE: Final = b"\x48\x8b\xe5\x5d"  # mov rsp, rbp; pop rbp
_POP_AND_RETURN: Final = b"\x5d\xc3"
# Baseline code calls a builtin to make its frame: mov ebx, SIZE; mov r12, BYTECODE; call
_BASELINE_PROLOGUE: Final = re.compile(rb"\xbb....\x49\xbc.{8}", re.DOTALL)

_MAX_ARM64_STEPS: Final = 200
_IN_LINK_REGISTER: Final = FrameLayout(SP, 0, ())
# Instructions of arm64, as masks and values.
_WITHOUT_FRAME: Final = (
    (0xFE407C1F, 0xA800781D),  # stp fp, lr
    (0xFFC003FF, 0x910003FD),  # add fp, sp, #n
    (0xFFFFFC1F, 0xD65F0000),  # ret
    (0xFFFFFFFF, 0xD61F0220),  # br x17: a tail call
)
_WITH_FRAME: Final = (
    (0xFE407C1F, 0xA840781D),  # ldp fp, lr
    (0xFC000000, 0x94000000),  # bl
    (0xFFFFFC1F, 0xD63F0000),  # blr
)
_DEAD_ENDS: Final = (
    (0xFFFFFC1F, 0xD61F0000),  # br: a switch
    (0xFF80001F, 0xD4000000),  # brk or hlt
    (0xFFFFFFFF, 0xCCCCCCCC),  # outside the code
    (0xFFFF0000, 0),
)


class Rules:
    def __init__(self, arch: Arch) -> None:
        self._arch = arch
        self._by_layout: dict[FrameLayout, Rule] = {}
        self.frame_pointer: i64 = arch.frame_records[0][0].base
        self.frame_record = self._make(arch.frame_records[0][0])

    def reading(self, slots: list[int]) -> Rule:
        """A frame record, for a frame whose site depends on these slots."""
        rule = self._make(self._arch.frame_records[0][0])
        rule.other_slots = vec[i64]([slot - rule.size for slot in slots])
        return rule

    def in_function(self, read: ReadCode, start: int, pc: int) -> Rule:
        """At an interrupted PC in a compiled function. `start` is 0 if it is not known."""
        if self._arch is X86_64:
            if pc - start < _EDGE_BYTES:
                prologue = _BASELINE_PROLOGUE.match(read(start, _EDGE_BYTES))
                if prologue and pc - start <= prologue.end():
                    return self._rule(NO_FRAME)
                return self.in_stub(read, pc)
            around = read(pc - _EDGE_BYTES, 2 * _EDGE_BYTES)
            if _EPILOGUE not in around[:_EDGE_BYTES] and _PROLOGUE not in around[_EDGE_BYTES - 1 :]:
                return self.frame_record
        return self.in_stub(read, pc)

    def in_regexp(self, read: ReadCode, start: int, pc: int) -> Rule:
        """It starts with a jump to its prologue. Its other jumps only look like tail calls."""
        if self._arch is not X86_64:
            return self.in_stub(read, pc) if pc == start else self.frame_record
        around = read(pc - 1, 1 + len(_PROLOGUE))
        is_at_edge = pc == start or _PROLOGUE in around or around.startswith(_POP_AND_RETURN)
        return self.in_stub(read, pc) if is_at_edge else self.frame_record

    def in_stub(self, read: ReadCode, pc: int, lookahead: Lookahead | None = None) -> Rule:
        """At an interrupted PC in code that may make its frame anywhere, or none."""
        if self._arch is X86_64:
            return self._rule((lookahead or Lookahead(read)).layout_at(pc))
        return self._rule(_arm64_layout(read, pc))

    def _rule(self, layout: FrameLayout | None) -> Rule:
        if layout is None or layout == self._arch.frame_records[0][0]:
            return self.frame_record
        if layout not in self._by_layout:
            if len(self._by_layout) == 1024:
                self._by_layout.clear()
            self._by_layout[layout] = self._make(layout)
        return self._by_layout[layout]

    def _make(self, layout: FrameLayout) -> Rule:
        arch = self._arch
        rule = guessed_rule(METHOD, layout, arch)
        rule.is_frame_record = layout == arch.frame_records[0][0]
        if rule.return_register == arch.return_register:
            rule.classify(arch.sp, self.frame_pointer)
        return rule


@cache
def rules_for(machine: int) -> Rules | None:
    return next((Rules(arch) for arch in (X86_64, ARM64) if arch.elf_machine == machine), None)


def _arm64_layout(read: ReadCode, pc: int) -> FrameLayout | None:
    """Follows the code to the first instruction that shows whether it has a frame record now."""
    pending, seen = [pc], set[int]()
    while pending and len(seen) < _MAX_ARM64_STEPS:
        address = pending.pop()
        word = 0 if address in seen else word_at(read, address)
        seen.add(address)
        if _is_among(word, _WITHOUT_FRAME):
            return _IN_LINK_REGISTER
        if _is_among(word, _WITH_FRAME):
            return None
        if word >> 26 == 5:  # b
            pending.append(branch_target(address, word))
        elif not _is_among(word, _DEAD_ENDS):
            if word >> 24 == 0x54 or word >> 25 & 0x3F == 0x1A:  # b.cond, cbz or cbnz
                pending.append(address + 4 * signed(word >> 5 & 0x7FFFF, 19))
            elif word >> 25 & 0x3F == 0x1B:  # tbz or tbnz
                pending.append(address + 4 * signed(word >> 5 & 0x3FFF, 14))
            pending.append(address + 4)
    return None


def _is_among(word: int, instructions: tuple[tuple[int, int], ...]) -> bool:
    return any(word & mask == value for mask, value in instructions)
