"""The descriptor of x86_64."""

from ebpfprof.arch import i386, x86
from ebpfprof.arch.descriptor import (
    ROOT,
    Arch,
    CallRegisters,
    FrameLayout,
    IdleProgram,
    KernelAbi,
    signal_frame,
)
from ebpfprof.arch.patterns import CodePatterns

RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP = range(8)
RIP, RFLAGS = 16, 49
BY_ENCODING = (RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, *range(8, 16))  # in instructions
_FIRST_NAMES = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp")

# Once the handler has returned, SP points at a ucontext_t.
_SIGNAL_FRAME = signal_frame(
    RSP, RIP, 40, (*range(8, 16), RDI, RSI, RBP, RBX, RDX, RAX, RCX, RSP, RIP), word_size=8
)
# mov $NR, %eax; syscall; test %rax, %rax; jl error; jz child
_CLONE = rb"\xb8(\x38\0|\xb3\x01)\0\0\x0f\x05(?P<here>\x48\x85\xc0\x7c.)\x74"
_PATTERNS = CodePatterns(
    # mov $15, %rax; syscall
    (rb"(\x48\xc7\xc0|\xb8)\x0f\0\0\0\x0f\x05", _SIGNAL_FRAME),
    # Where makecontext's functions return: mov %rbx, %rsp; mov (%rsp), %rdi; test %rdi, %rdi
    (rb"(" + x86.ENDBR + rb")?\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff", ROOT),
    # Where Boost.Context's fibers return, also PHP's: xor %rdi, %rdi; call _exit; hlt
    (rb"(" + x86.ENDBR + rb")?\x48\x31\xff\xe8....\xf4", ROOT),
    # Where goroutines return, one byte into runtime.goexit: call runtime.goexit1; nop; int3
    (rb"\xe8....\x90\xcc", ROOT),
    clone=_CLONE,
)
# mov $29, %eax; int $0x80; jmp back
_IDLE_I386 = IdleProgram(3, 0, bytes.fromhex("b81d000000 cd80 ebf7"))
_PLT = x86.Plt(8, RSP, RIP)
# The order of pt_regs, for 64-bit and for 32-bit code.
_SAVED_64 = (15, 14, 13, 12, RBP, RBX, 11, 10, 9, 8, RAX, RCX, RDX, RSI, RDI)
_SAVED_64_BY_TRAP = (-1, RIP, -1, RFLAGS, RSP)
_SAVED_32_SCRATCH = (i386.EAX, i386.ECX, i386.EDX, i386.ESI, i386.EDI)
_SAVED_32 = (*[-1] * 4, i386.EBP, i386.EBX, *[-1] * 4, *_SAVED_32_SCRATCH)
_SAVED = ((62, _SAVED_64 + _SAVED_64_BY_TRAP), (3, _SAVED_32 + i386.SAVED_BY_TRAP))

X86_64 = Arch(
    name="x86_64",
    unames=("x86_64",),
    elf_machine=62,
    word_size=8,
    kernel=KernelAbi(321, 298, "thread.fsbase", _SAVED, _IDLE_I386),
    decoder_module="x86",
    register_count=17,
    register_names=(*_FIRST_NAMES, *(f"r{n}" for n in range(8, 16)), "rip"),
    sp=RSP,
    pc=RIP,
    return_register=RIP,
    syscall_result=RAX,
    calling=CallRegisters(
        arguments=(RDI, RSI, RDX, RCX, 8, 9),
        result=RAX,
        stack_arguments_at=8,
        go_arguments=(RAX, RBX, RCX, RDI, RSI, 8, 9, 10, 11),
        goroutine=14,
        flags=RFLAGS,
    ),
    frame_records=((FrameLayout(RBP, 16, ((RBP, -16), (RIP, -8))),),),
    patterns=_PATTERNS,
    plt_frame=_PLT.frame,
    plt_stub=_PLT.stub,
    follows_call=x86.follows_call,
    go_keeps_frame_pointers=True,
)
