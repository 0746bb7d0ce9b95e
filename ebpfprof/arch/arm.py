"""The descriptor of 32-bit ARM. It has two instruction sets: an odd address is Thumb code."""

from ebpfprof.arch.descriptor import (
    ROOT,
    Arch,
    CallRegisters,
    FrameLayout,
    KernelAbi,
    PltStub,
    ReadCode,
    signal_frame,
)
from ebpfprof.arch.patterns import CodePatterns, word_at

R0, R7, R11, SP, LR, PC = 0, 7, 11, 13, 14, 15
CPSR = 16  # our own number; DWARF has none for it
_THUMB_FLAG = 5
_LAST_NAMES = ("r11 fp", "r12 ip", "sp r13", "lr r14", "pc r15", "cpsr")


def _system_call(number: int) -> bytes:
    """mov r7, #number; svc: in ARM, in Thumb-2 and in Thumb."""
    n = b"\\x%02x" % number
    return rb"(%s\x70\xa0\xe3...\xef|(\x4f\xf0%s\x07|%s\x27).\xdf)" % (n, n, n)


# clone; cmp r0, #0
_CLONE = _system_call(120) + rb"(?P<here>\0\x28|\0\0\x50\xe3)"
# A ucontext_t has r0 at byte 32. With SA_SIGINFO, a siginfo_t comes before it.
_PATTERNS = CodePatterns(
    (_system_call(119), signal_frame(SP, PC, 32, range(17), word_size=4)),
    (_system_call(173), signal_frame(SP, PC, 160, range(17), word_size=4)),
    (_system_call(1), ROOT),  # clone's child exits once its function returns
    clone=_CLONE,
    address_mask=~1,
)

_PLT_HEADER_PUSH = 0xE52DE004  # push {lr}
_PLT_HEADER_BYTES = 20
_LONGEST_STUB_BYTES = 16
_BX_PC = 0x4778  # how Thumb callers enter a stub


def rotated_immediate(word: int) -> int:
    value, rotation = word & 0xFF, word >> 7 & 0x1E
    return (value >> rotation | value << 32 - rotation) & 0xFFFFFFFF


def plt_frame(read: ReadCode, section: int, pc: int) -> FrameLayout:
    if section < pc < section + _PLT_HEADER_BYTES and word_at(read, section) == _PLT_HEADER_PUSH:
        return FrameLayout(SP, 4, ((LR, -4),))
    return FrameLayout(SP, 0, ())


def plt_stub(read: ReadCode, section: int, pc: int) -> PltStub | None:
    """Each has `add ip, pc, #n`, then `add ip, ip, #n` once or twice, then `ldr pc, [ip, #n]!`."""
    pc &= ~3
    pc += 4 * (word_at(read, pc) & 0xFFFF == _BX_PC)
    for start in range(pc, max(section - 1, pc - _LONGEST_STUB_BYTES), -4):
        if word_at(read, start) >> 12 != 0xE28FC:
            continue
        slot = start + 8
        for address in range(start, start + _LONGEST_STUB_BYTES, 4):
            instruction = word_at(read, address)
            if instruction >> 12 == 0xE5BCF:
                return PltStub(start, got_slot=slot + (instruction & 0xFFF) & 0xFFFFFFFF)
            slot += rotated_immediate(instruction)
    return None


def follows_call(read: ReadCode, address: int) -> bool:
    """bl or blx, or the `mov lr, pc` and branch of old ARM code."""
    call = word_at(read, (address & ~1) - 4)
    if address & 1:
        return call & 0xC000F800 == 0xC000F000 or call >> 16 & 0xFF87 == 0x4780
    return address % 4 == 0 and (
        call >> 24 & 0xF == 0xB
        or call >> 25 == 0x7D
        or call & 0x0FFFFFF0 == 0x012FFF30
        or word_at(read, address - 8) & 0x0FFFFFFF == 0x01A0E00F
    )


ARM = Arch(
    name="arm",
    unames=("armv6l", "armv7l", "armv8l"),
    elf_machine=40,
    word_size=4,
    kernel=KernelAbi(386, 364, "thread_info.tp_value", ((40, tuple(range(17))),)),
    decoder_module="arm",
    register_count=17,
    register_names=(*(f"r{n}" for n in range(11)), *_LAST_NAMES),
    sp=SP,
    pc=PC,
    return_register=LR,
    syscall_result=R0,
    calling=CallRegisters(arguments=(0, 1, 2, 3), result=R0),
    frame_records=(
        # In ARM code, gcc's r11 points at the saved lr, and clang's at the saved r11.
        (FrameLayout(R11, 4, ((R11, -8), (LR, -4))), FrameLayout(R11, 8, ((R11, -8), (LR, -4)))),
        # In Thumb code only clang keeps a chain.
        (FrameLayout(R7, 8, ((R7, -8), (LR, -4))),),
    ),
    patterns=_PATTERNS,
    plt_frame=plt_frame,
    plt_stub=plt_stub,
    follows_call=follows_call,
    instruction_set_flag=(CPSR, _THUMB_FLAG),
)
