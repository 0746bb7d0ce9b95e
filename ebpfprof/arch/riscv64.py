"""The descriptor of riscv64."""

from ebpfprof.arch.descriptor import (
    Arch,
    CallRegisters,
    FrameLayout,
    KernelAbi,
    PltStub,
    ReadCode,
    signal_frame,
)
from ebpfprof.arch.patterns import CodePatterns, word_at

RA, SP, S0, A0 = 1, 2, 8, 10
PC = 32  # our own number: DWARF's 32 is f0, which no function saves

_ECALL = rb"\x73\0\0\0"
# Perhaps lpad 0; li a7, 139; ecall
_SIGRETURN = rb"(\x17\0\0\0)?\x93\x08\xb0\x08" + _ECALL
# li a7, 220 or 435; ecall; bltz a0, error
_CLONE = rb"\x93\x08(\xc0\x0d|\x30\x1b)" + _ECALL + rb"(?P<here>[\x63\xe3][\x40-\x4f]\x05.)"
# The registers follow a siginfo_t and the head of a ucontext_t.
_PATTERNS = CodePatterns(
    (_SIGRETURN, signal_frame(SP, PC, 304, (PC, *range(1, 32)), word_size=8)),
    clone=_CLONE,
)

_PLT_STUB_BYTES = 16
_AUIPC_T3 = 0xE17


def plt_frame(_read: ReadCode, _section: int, _pc: int) -> FrameLayout:
    return FrameLayout(SP, 0, ())


def plt_stub(read: ReadCode, section: int, pc: int) -> PltStub | None:
    """Each has `auipc t3, high` and then `ld t3, low(t3)`."""
    start = pc - (pc - section) % _PLT_STUB_BYTES
    high, low = word_at(read, start, signed=True), word_at(read, start + 4, signed=True)
    if high & 0xFFF != _AUIPC_T3:
        return None
    return PltStub(start, got_slot=start + (high & ~0xFFF) + (low >> 20))


def follows_call(read: ReadCode, address: int) -> bool:
    """jal or jalr that links ra or t0, or c.jalr."""
    call = word_at(read, address - 4)
    return call & 0xDFF in (0x0EF, 0x0E7) or call >> 16 & 0xF07F == 0x9002


_ABI_NAMES = (
    *("zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0 fp", "s1"),
    *(f"a{n}" for n in range(8)),
    *(f"s{n}" for n in range(2, 12)),
    *(f"t{n}" for n in range(3, 7)),
)

RISCV64 = Arch(
    name="riscv64",
    unames=("riscv64",),
    elf_machine=243,
    word_size=8,
    kernel=KernelAbi(280, 241, None, ((243, (PC, *range(1, 32))),)),
    decoder_module="riscv64",
    register_count=33,
    register_names=(*(f"{name} x{n}" for n, name in enumerate(_ABI_NAMES)), "pc"),
    sp=SP,
    pc=PC,
    return_register=RA,
    syscall_result=A0,
    calling=CallRegisters(
        tuple(range(A0, A0 + 8)), A0, go_arguments=(*range(A0, A0 + 8), 8, 9), goroutine=27
    ),
    # The frame pointer is the CFA itself, and the record lies below it.
    frame_records=((FrameLayout(S0, 0, ((S0, -16), (RA, -8))),),),
    patterns=_PATTERNS,
    plt_frame=plt_frame,
    plt_stub=plt_stub,
    follows_call=follows_call,
)
