"""The descriptor of i386."""

from ebpfprof.arch import x86
from ebpfprof.arch.descriptor import Arch, CallRegisters, FrameLayout, KernelAbi, signal_frame
from ebpfprof.arch.patterns import CodePatterns

EAX, ECX, EDX, EBX, ESP, EBP, ESI, EDI, EIP, EFLAGS = range(10)
SAVED_BY_TRAP = (-1, EIP, -1, EFLAGS, ESP)  # how pt_regs ends, on x86_64 too

_SIGCONTEXT = (*[-1] * 4, EDI, ESI, EBP, ESP, EBX, EDX, ECX, EAX, -1, -1, EIP)
_SIGRETURN = rb"\xb8\x77\0\0\0\xcd\x80"  # mov $119, %eax; int $0x80
# int $0x80; perhaps three pops; test %eax, %eax; perhaps jl error; jz child
_CLONE = rb"(\x89\x19|\xb8\xb3\x01\0\0)\xcd\x80(?P<here>(\x5f\x5e\x5b)?\x85\xc0(\x0f\x8c....)?)\x74"
_PATTERNS = CodePatterns(
    # The sigcontext follows the signal's number, until `pop %eax` has removed that.
    (_SIGRETURN, signal_frame(ESP, EIP, 0, _SIGCONTEXT, word_size=4)),
    (rb"\x58" + _SIGRETURN, signal_frame(ESP, EIP, 4, _SIGCONTEXT, word_size=4)),
    # With SA_SIGINFO: after three arguments, a siginfo_t and the head of a ucontext_t.
    (rb"\xb8\xad\0\0\0\xcd\x80", signal_frame(ESP, EIP, 160, _SIGCONTEXT, word_size=4)),
    clone=_CLONE,
)
_PLT = x86.Plt(4, ESP, EIP)

I386 = Arch(
    name="i386",
    unames=("i386", "i486", "i586", "i686"),
    elf_machine=3,
    word_size=4,
    kernel=KernelAbi(
        357, 336, None, ((3, (EBX, ECX, EDX, ESI, EDI, EBP, EAX, *[-1] * 4, *SAVED_BY_TRAP)),)
    ),
    decoder_module="x86",
    register_count=9,
    register_names=("eax", "ecx", "edx", "ebx", "esp", "ebp", "esi", "edi", "eip"),
    sp=ESP,
    pc=EIP,
    return_register=EIP,
    syscall_result=EAX,
    calling=CallRegisters(arguments=(), result=EAX, stack_arguments_at=4, flags=EFLAGS),
    frame_records=((FrameLayout(EBP, 8, ((EBP, -8), (EIP, -4))),),),
    patterns=_PATTERNS,
    plt_frame=_PLT.frame,
    plt_stub=_PLT.stub,
    follows_call=x86.follows_call,
)
