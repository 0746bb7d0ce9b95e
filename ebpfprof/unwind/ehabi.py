"""The `ehabi` method: frames from ARM's unwinding opcodes (EHABI, section 10.3)."""

from ebpfprof.arch.arm import LR, PC, SP
from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.exidx import Exidx, ExidxEntry
from ebpfprof.binary.reader import ByteReader
from ebpfprof.unwind.outcome import Outcome, UnwindError

_FINISH = 0xB0
_PRESERVED = (*range(4, 12), LR)
_MAX_FRAME_BYTES = 1 << 32


def layout_at(table: Exidx, address: int) -> FrameLayout:
    """The frame in the function's body. EHABI does not describe prologues."""
    try:
        entry = table.find(address)
    except BadFileError:
        raise UnwindError(Outcome.CORRUPT_TABLE) from None
    if entry is None:
        raise UnwindError(Outcome.NO_ENTRY)
    return layout_of(entry)


def layout_of(entry: ExidxEntry) -> FrameLayout:
    if entry.personality is None:
        raise UnwindError(Outcome.CANNOT_UNWIND)
    if entry.opcodes is None:
        raise UnwindError(Outcome.UNSUPPORTED_PERSONALITY)
    frame, code = _VirtualStack(), ByteReader(entry.opcodes)
    try:
        while not code.at_end() and (opcode := code.byte()) != _FINISH:
            frame.execute(opcode, code)
    except BadFileError:
        raise UnwindError(Outcome.CORRUPT_TABLE) from None
    return frame.layout()


def agree(table: FrameLayout, code: FrameLayout) -> bool:
    """Whether both save the same registers, and have the same size if they share a base."""
    if table.base == code.base and table.size != code.size:
        return False
    in_table, in_code = ({LR if n == PC else n: at for n, at in f.saved} for f in (table, code))
    if SP in in_table:  # a realigned frame has no fixed CFA to compare
        return True
    # A function may push a register only to align the stack, and never pop it.
    return in_table.get(LR) == in_code.get(LR) and all(
        in_table.get(register) == offset
        for register, offset in in_code.items()
        if register in _PRESERVED
    )


class _VirtualStack:
    """The virtual SP is register `base` plus `offset`. Pops record where registers are saved."""

    def __init__(self) -> None:
        self.base = SP
        self.offset = 0
        self.popped: dict[int, int] = {}

    def layout(self) -> FrameLayout:
        if abs(self.offset) >= _MAX_FRAME_BYTES:
            raise UnwindError(Outcome.CORRUPT_TABLE)
        saved = tuple((register, at - self.offset) for register, at in self.popped.items())
        return_register = PC if PC in self.popped else LR
        return FrameLayout(self.base, self.offset, saved, return_register=return_register)

    def execute(self, opcode: int, code: ByteReader) -> None:
        if SP in self.popped:  # what follows would count from a value in memory
            raise UnwindError(Outcome.UNSUPPORTED_OPCODE)
        if opcode < 0x80:
            self.offset += (4 + 4 * (opcode & 0x3F)) * (-1 if opcode & 0x40 else 1)
        elif opcode < 0x90:
            mask = (opcode & 0xF) << 8 | code.byte()
            if not mask:
                raise UnwindError(Outcome.CANNOT_UNWIND)
            self._pop(mask << 4)
        elif opcode < 0xA0:
            self._move_to(opcode & 0xF)
        elif opcode < 0xB0:
            self._pop((2 << (opcode & 7)) - 1 << 4 | (opcode >> 3 & 1) << LR)
        elif opcode == 0xB1:
            self._pop(_low_mask(code))
        elif opcode == 0xB2:
            self.offset += 0x204 + 4 * code.uleb()
        else:
            self.offset += _coprocessor_bytes(opcode, code)

    def _pop(self, mask: int) -> None:
        for register in range(16):
            if mask >> register & 1:
                self.popped[register] = self.offset
                self.offset += 4

    def _move_to(self, register: int) -> None:
        if register in (SP, PC) or (self.popped and register not in self.popped):
            raise UnwindError(Outcome.UNSUPPORTED_OPCODE)
        if self.popped:
            self.popped[SP] = self.popped[register]
        else:
            self.base, self.offset = register, 0


def _low_mask(code: ByteReader) -> int:
    mask = code.byte()
    if not 0 < mask < 0x10:
        raise UnwindError(Outcome.UNSUPPORTED_OPCODE)
    return mask


def _coprocessor_bytes(opcode: int, code: ByteReader) -> int:
    """The bytes that a pop of coprocessor registers takes off the stack."""
    if opcode == 0xB3:  # VFP, saved by FSTMFDX with a word of padding
        return 12 + 8 * (code.byte() & 0xF)
    if 0xB8 <= opcode <= 0xBF:
        return 12 + 8 * (opcode & 7)
    if 0xC0 <= opcode <= 0xC5 or 0xD0 <= opcode <= 0xD7:  # Wireless MMX; VFP, saved by VPUSH
        return 8 + 8 * (opcode & 7)
    if opcode in (0xC6, 0xC8, 0xC9):
        return 8 + 8 * (code.byte() & 0xF)
    if opcode == 0xC7:
        return 4 * _low_mask(code).bit_count()
    if opcode in (0xB4, 0xB5):  # pointer authentication: pop the code, or use vsp as its modifier
        return 4 if opcode == 0xB4 else 0
    raise UnwindError(Outcome.UNSUPPORTED_OPCODE)
