"""The descriptor of arm64."""

from ebpfprof.arch.descriptor import (
    ROOT,
    Arch,
    CallRegisters,
    FrameLayout,
    IdleProgram,
    KernelAbi,
    PltStub,
    ReadCode,
    signal_frame,
)
from ebpfprof.arch.patterns import CodePatterns, word_at

X0, X16, FP, LR, SP, PC = 0, 16, 29, 30, 31, 32

_SVC = rb"\x01\0\0\xd4"
# mov x8, #220 or #435; svc #0; cmp x0, #0
_CLONE = rb"(\x88\x1b|\x68\x36)\x80\xd2" + _SVC + rb"(?P<here>\x1f\0\0\xf1)"
# mov x8, #139; svc #0. The registers follow a siginfo_t and the head of a ucontext_t.
_PATTERNS = CodePatterns(
    (rb"\x68\x11\x80[\xd2\x52]" + _SVC, signal_frame(SP, PC, 312, range(33), 8)),
    # Where Boost.Context's fibers return: after str x1, [x0, #152]; ret, there is mov x0, #0; bl
    (rb"(?<=\x01\x4c\0\xf9\xc0\x03\x5f\xd6)\0\0\x80\xd2...[\x94-\x97]", ROOT),
    clone=_CLONE,
)
# mov r7, #29; svc #0; b back. The flags say EABI version 5.
_IDLE_ARM = IdleProgram(40, 0x05000000, bytes.fromhex("1d70a0e3 000000ef fcffffea"))

_PLT_HEADER_PUSH = 0xA9BF7BF0  # stp x16, x30, [sp, #-16]!
_PLT_HEADER_BYTES = 32
_BTI = 0xD503245F
_LONGEST_STUB_BYTES = 24


def branch_target(address: int, word: int) -> int:
    """Of b or bl."""
    return address + 4 * ((word & 0x1FFFFFF) - (word & 0x2000000))


def adr_target(address: int, word: int) -> int:
    """Of adr or adrp."""
    offset = (word >> 3 & 0xFFFFC | word >> 29 & 3) - (word >> 3 & 0x100000)
    return (address & ~0xFFF) + (offset << 12) if word >> 31 else address + offset


def loaded_slot(read: ReadCode, adrp: int) -> int:
    """The address that an adrp and the ldr after it read."""
    return adr_target(adrp, word_at(read, adrp)) + (word_at(read, adrp + 4) >> 10 & 0xFFF) * 8


def _header_push(read: ReadCode, section: int) -> int | None:
    return next(
        (at for at in (section, section + 4) if word_at(read, at) == _PLT_HEADER_PUSH), None
    )


def plt_frame(read: ReadCode, section: int, pc: int) -> FrameLayout:
    push = _header_push(read, section)
    if push is not None and push < pc < section + _PLT_HEADER_BYTES:
        return FrameLayout(SP, 16, ((LR, -8),))
    return FrameLayout(SP, 0, ())


def plt_stub(read: ReadCode, section: int, pc: int) -> PltStub | None:
    """Each has `adrp x16, page` and then `ldr x17, [x16, #offset]`."""
    if pc < section + _PLT_HEADER_BYTES and _header_push(read, section) is not None:
        return None
    pc += 4 * (word_at(read, pc) == _BTI)
    for address in range(pc, max(section, pc - _LONGEST_STUB_BYTES) - 1, -4):
        if word_at(read, address) & 0x9F00001F == 0x90000000 | X16:
            return PltStub(address, got_slot=loaded_slot(read, address))
    return None


def follows_call(read: ReadCode, address: int) -> bool:
    """bl, or blr in any of its authenticating forms."""
    call = word_at(read, address - 4)
    return address % 4 == 0 and (call >> 26 == 0x25 or call & 0xFEFFF000 == 0xD63F0000)


ARM64 = Arch(
    name="arm64",
    unames=("aarch64",),
    elf_machine=183,
    word_size=8,
    kernel=KernelAbi(280, 241, "thread.uw.tp_value", ((183, tuple(range(33))),), _IDLE_ARM),
    decoder_module="arm64",
    register_count=33,
    register_names=(*(f"x{n}" for n in range(29)), "x29 fp", "lr x30", "sp", "pc"),
    sp=SP,
    pc=PC,
    return_register=LR,
    syscall_result=X0,
    calling=CallRegisters(tuple(range(8)), X0, go_arguments=tuple(range(16)), goroutine=28),
    frame_records=((FrameLayout(FP, 16, ((FP, -16), (LR, -8))),),),
    patterns=_PATTERNS,
    plt_frame=plt_frame,
    plt_stub=plt_stub,
    follows_call=follows_call,
    frame_record_is_at_top=False,
    go_keeps_frame_pointers=True,
    signs_return_addresses=True,
)
