"""What x86_64 and i386 have in common: PLTs and calls."""

import re
from collections.abc import Iterator

from ebpfprof.arch.descriptor import FrameLayout, PltStub, ReadCode
from ebpfprof.arch.patterns import code_before, pattern, signed_number

ENDBR = rb"\xf3\x0f\x1e[\xfa\xfb]"

# Every instruction that bfd, gold, lld and mold put in a PLT.
_PLT_INSTRUCTION = (
    rb"\xf2?\xff(?P<via>[\x25\xa3])(?P<jump_slot>....)|(?P<push_module>\xff[\x35\xb3]....)"
    rb"|\x68(?P<push_index>....)|(?P<push_r11>\x41\x53)|\xf2?\xe9....|\x41\xbb....|\x66\x90|"
    + ENDBR
)
_PLT_STUB_BYTES = 16
_VIA_EBX = b"\xa3"
_REL32_BYTES = 8


class Plt:
    def __init__(self, word_size: int, sp: int, pc: int) -> None:
        self._word_size = word_size
        self._sp = sp
        self._pc = pc

    def frame(self, read: ReadCode, section: int, pc: int) -> FrameLayout | None:
        pushes = 0
        for address, instruction in _instructions(read, section, pc):
            if instruction["push_module"] and not pushes:
                pushes = 1  # the lazy stub that jumped to this header has pushed its index
            if address == pc:
                word = self._word_size
                return FrameLayout(self._sp, word + word * pushes, ((self._pc, -word),))
            pushes += (instruction.lastgroup or "").startswith("push")
        return None

    def stub(self, read: ReadCode, section: int, pc: int) -> PltStub | None:
        start = pc - (pc - section) % _PLT_STUB_BYTES
        stub = None
        for address, instruction in _instructions(read, section, pc):
            if instruction["push_module"]:
                return None
            if instruction["jump_slot"] and (stub is None or address <= pc):
                # Stubs without lazy binding may be 8 bytes each.
                stub = self._jump(address if stub else start, address, instruction)
            elif instruction["push_index"] and stub is None:
                pushed = int.from_bytes(instruction["push_index"], "little")
                index = pushed if self._word_size == 8 else pushed // _REL32_BYTES
                stub = PltStub(start, relocation_index=index)
        return stub

    def _jump(self, start: int, address: int, instruction: re.Match[bytes]) -> PltStub:
        operand = signed_number(instruction["jump_slot"])
        if instruction["via"] == _VIA_EBX:
            return PltStub(start, got_offset=operand)
        next_address = address + len(instruction[0])
        return PltStub(start, got_slot=operand + (next_address if self._word_size == 8 else 0))


def _instructions(read: ReadCode, section: int, pc: int) -> Iterator[tuple[int, re.Match[bytes]]]:
    """The addresses and instructions of the 16 bytes of PLT that contain `pc`."""
    start = pc - (pc - section) % _PLT_STUB_BYTES
    code = read(start, _PLT_STUB_BYTES + 4)  # mold's last jump reaches past them
    known, position = pattern(_PLT_INSTRUCTION), 0
    while position < _PLT_STUB_BYTES and (instruction := known.match(code, position)):
        yield start + position, instruction
        position = instruction.end()


# A direct call, or ff /2 with each length of operand.
_CALL = (
    rb"(\xe8....|\xff([\x10-\x13\x16\x17\xd0-\xd7]|[\x14\x50-\x53\x55-\x57].|\x54.."
    rb"|[\x15\x90-\x93\x95-\x97]....|[\x14\x94].....))\Z"
)
_LONGEST_CALL = 7


def follows_call(read: ReadCode, address: int) -> bool:
    return pattern(_CALL).search(code_before(read, address, _LONGEST_CALL)) is not None
