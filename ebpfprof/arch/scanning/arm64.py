"""arm64. What Linux can probe follows arch/arm64/kernel/probes/decode-insn.c."""

from collections.abc import Iterator

from ebpfprof.arch.arm64 import adr_target, branch_target
from ebpfprof.arch.instructions.effects import Flow, signed
from ebpfprof.arch.scanning.scanner import (
    Instructions,
    InstructionScanner,
    JumpOperand,
    LinkInfo,
    Transfer,
    split_words,
    word_of,
    words_of,
    words_with_top,
)

_NOP = 0xD503201F
_BTI = (0xD503241F, 0xD503245F, 0xD503249F, 0xD50324DF)
_SIGN_RETURN_ADDRESS = (0xD503233F, 0xD503237F)  # paciasp, pacibsp
_BRANCH_OR_SYSTEM = 5  # in bits 26 to 28
_ADR, _ADRP = 0x10000000, 0x90000000
_SWITCH_REACH = 16


def _is_literal_load(word: int) -> bool:
    return word & 0x3B000000 == 0x18000000


def _constants(address: int, word: int) -> range | None:
    if not _is_literal_load(word):
        return None
    size = (4, 8, 16, 0)[word >> 30] if word >> 26 & 1 else (4, 8, 4, 0)[word >> 30]
    start = address + 4 * signed(word >> 5 & 0x7FFFF, 19)
    return range(start, start + size, 4)


def _adds_table_entry(word: int) -> bool:
    """add Xd, Xn, Xm, lsl #2, or the same with an extended Wm."""
    return word & 0xFFE0FC00 == 0x8B000800 or word & 0xFFE01C00 == 0x8B200800


def _transfer(address: int, word: int, previous: int) -> Transfer | None:
    end = address + 4
    if word & 0x7C000000 == 0x14000000:
        flow = Flow.CALL if word >> 31 else Flow.JUMP
        return Transfer(address, end, flow, branch_target(address, word))
    if word >> 24 == 0x54 or word & 0x7C000000 == 0x34000000:  # b.cond, cbz, tbz
        bits = 14 if word >> 25 & 1 else 19
        target = address + 4 * signed(word >> 5 & (1 << bits) - 1, bits)
        return Transfer(address, end, Flow.JUMP, target, is_conditional=True)
    if word >> 25 == 0x6B:  # br, blr and ret, with or without authentication
        kind, register = word >> 21 & 7, word >> 5 & 31
        if kind:
            return Transfer(address, end, {1: Flow.CALL, 2: Flow.RETURN}.get(kind, Flow.TRAP))
        is_switch = _adds_table_entry(previous) and previous & 31 == register
        operand = None if is_switch else JumpOperand(register)
        return Transfer(address, end, Flow.COMPUTED_JUMP, operand=operand)
    if word & 0xFFC0001F == 0x5500001F:  # retaasppc
        return Transfer(address, end, Flow.RETURN)
    is_trap = word >> 16 == 0 or word >> 21 in (0x6A1, 0x6A2)  # udf, brk, hlt
    return Transfer(address, end, Flow.TRAP) if is_trap else None


class Scanner(InstructionScanner):
    padding = (_NOP, *_BTI)
    veneer_bytes = 8  # around the errata of the Cortex-A53

    def split(self, code: bytes, start: int) -> Instructions:
        return split_words(code, start, _constants)

    def transfers(self, instructions: Instructions) -> list[Transfer]:
        found = (
            _transfer(address, word_of(code), word_of(instructions.get(address - 4, b"")))
            for address, code in instructions.items()
            if code[3] >> 2 & 7 == _BRANCH_OR_SYSTEM or code[3] == 0
        )
        return [transfer for transfer in found if transfer]

    def direct_branches(self, code: bytes, start: int) -> Iterator[tuple[int, int]]:
        for address, word in words_with_top(rb"[\x14-\x17\x94-\x97]", code, start):
            yield address, branch_target(address, word)

    def addresses(self, instructions: Instructions, file: LinkInfo) -> Iterator[int]:
        pages: dict[int, int] = {}
        for address, word in words_of(instructions):
            if word & 0x1F000000 == _ADR:
                if word & _ADRP == _ADRP:
                    pages[word & 31] = adr_target(address, word)
                elif not self._is_base_of_switch(instructions, address):
                    yield adr_target(address, word)
            elif word >> 22 in (0x244, 0x3E5) and word >> 5 & 31 in pages:  # add, ldr
                yield pages[word >> 5 & 31] + (word >> 10 & 0xFFF) * (8 if word >> 30 == 3 else 1)

    @staticmethod
    def _is_base_of_switch(instructions: Instructions, adr: int) -> bool:
        base = instructions[adr][0] & 31
        following = [word_of(instructions.get(adr + at, b"")) for at in range(0, _SWITCH_REACH, 4)]
        return any(_adds_table_entry(word) and word >> 5 & 31 == base for word in following)

    def can_probe(self, instruction: bytes) -> bool:
        word = word_of(instruction)
        if word >> 24 == 0xD5:  # system instructions: only the usual hints, and mrs from TPIDR_EL0
            return word in (_NOP, *_BTI, *_SIGN_RETURN_ADDRESS) or word >> 5 == 0x6A9DE82
        if word >> 25 == 0x6B:  # it does not simulate authentication
            return word & 0xFF9FFC1F == 0xD61F0000
        is_exclusive = word & 0x3F800000 == 0x08000000
        is_memory_operation = word & 0x3B200C00 == 0x19000400  # cpy and set come in threes
        is_new_branch = word >> 24 == 0x55 or word & 0xFF000010 == 0x54000010
        # Before 6.12 the kernel read literals from kernel memory. Since then it refuses them.
        return not (
            is_exclusive
            or is_memory_operation
            or is_new_branch
            or _is_literal_load(word)
            or word >> 24 in (0, 0xD4)  # udf, svc and brk
        )

    def preserves_arguments(self, instruction: bytes) -> bool:
        word = word_of(instruction)
        is_to_scratch = word >> 26 & 1 == 1 or 9 <= word & 31 <= 17
        is_barrier = word & 0xFFFFF01F == 0xD503301F
        return is_barrier or (_is_literal_load(word) and is_to_scratch)
