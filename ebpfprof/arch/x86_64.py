"""x86_64: its registers, and the code that toolchains ship without unwind tables."""

import re
from collections.abc import Iterator

from ebpfprof.arch.descriptor import Arch, FrameLayout, KernelAbi, PltStub, ReadCode

RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP = range(8)
RIP = 16


def _frameless(pushes: int) -> FrameLayout:
    return FrameLayout(RSP, 8 + 8 * pushes, ((RIP, -8),))


def _code_before(read: ReadCode, address: int, size: int) -> bytes:
    """Less of it at the start of a segment."""
    while size and len(code := read(address - size, size)) < size:
        size -= 1
    return code if size else b""


def _pattern(expression: bytes) -> re.Pattern[bytes]:
    return re.compile(expression, re.DOTALL)


# Once the handler has returned, SP points at a ucontext_t, whose registers start at byte 40.
_SIGNAL_CONTEXT_ORDER = (*range(8, 16), RDI, RSI, RBP, RBX, RDX, RAX, RCX, RSP, RIP)
_SIGNAL_FRAME = FrameLayout(
    base=RSP,
    size=40,
    saved=tuple((register, 8 * slot) for slot, register in enumerate(_SIGNAL_CONTEXT_ORDER)),
    is_signal_frame=True,
)
# mov $15, %rax (or %eax); syscall
_SIGRETURN = rb"(\x48\xc7\xc0|\xb8)\x0f\0\0\0\x0f\x05"
_ENDBR = rb"\xf3\x0f\x1e\xfa"
# glibc's __start_context: mov %rbx, %rsp; mov (%rsp), %rdi; test %rdi, %rdi
_START_CONTEXT = rb"(" + _ENDBR + rb")?\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff"
_TRAMPOLINE = _pattern(rb"(?P<signal>" + _SIGRETURN + rb")|" + _START_CONTEXT)


def trampoline(read: ReadCode, address: int) -> FrameLayout | None:
    match = _TRAMPOLINE.match(read(address, 16))
    if match is None:
        return None
    return _SIGNAL_FRAME if match["signal"] else _frameless(0)._replace(is_root=True)


_MOV_RSP_TO_RBP = rb"\x48\x89\xe5"

# Each layout holds at every instruction of its pattern's group `here`, and just after it.
_IDIOMS = (
    (_pattern(rb"(?P<here>" + _SIGRETURN + rb")"), _SIGNAL_FRAME),
    # glibc ends the FDE of clone and clone3 early, since parent and child need different ones:
    # mov $NR, %eax; syscall; test %rax, %rax; jl error; jz child; ret
    (
        _pattern(rb"\xb8(\x38\0|\xb3\x01)\0\0(?P<here>\x0f\x05\x48\x85\xc0\x7c.\x74\x01)\xc3"),
        _frameless(0)._replace(root_if_zero=RAX),
    ),
    # A frame record in the making: push %rbp; mov %rsp, %rbp
    (_pattern(rb"(?P<here>(" + _ENDBR + rb")?)\x55" + _MOV_RSP_TO_RBP), _frameless(0)),
    (_pattern(rb"\x55(?P<here>)" + _MOV_RSP_TO_RBP), _frameless(1)),
)
_IDIOM_REACH = 16
_RET = b"\xc3"


def interrupted_frame(read: ReadCode, pc: int) -> FrameLayout | None:
    before, after = _code_before(read, pc, _IDIOM_REACH), read(pc, _IDIOM_REACH)
    for pattern, layout in _IDIOMS:
        for match in pattern.finditer(before + after):
            if match.start("here") <= len(before) <= match.end("here"):
                return layout
    return _frameless(0) if after.startswith(_RET) else None


# Every instruction that bfd, gold, lld and mold put in a PLT.
_PLT_INSTRUCTION = _pattern(
    rb"\xf2?\xff\x25(?P<jump_slot>....)|(?P<push_module>\xff\x35....)|\x68(?P<push_index>....)"
    rb"|(?P<push_r11>\x41\x53)|\xf2?\xe9....|\x41\xbb....|\x66\x90|" + _ENDBR
)
_PLT_STUB_BYTES = 16


def _plt_instructions(
    read: ReadCode, section: int, pc: int
) -> Iterator[tuple[int, re.Match[bytes]]]:
    """The addresses and instructions of the 16 bytes of PLT that hold `pc`."""
    start = pc - (pc - section) % _PLT_STUB_BYTES
    code = read(start, _PLT_STUB_BYTES + 4)  # mold's last jump reaches past them
    position = 0
    while position < _PLT_STUB_BYTES and (instruction := _PLT_INSTRUCTION.match(code, position)):
        yield start + position, instruction
        position = instruction.end()


def plt_frame(read: ReadCode, section: int, pc: int) -> FrameLayout | None:
    pushes = 0
    for address, instruction in _plt_instructions(read, section, pc):
        if instruction["push_module"] and not pushes:
            pushes = 1  # the lazy stub that jumped to this header has pushed its index
        if address == pc:
            return _frameless(pushes)
        pushes += (instruction.lastgroup or "").startswith("push")
    return None


def plt_stub(read: ReadCode, section: int, pc: int) -> PltStub | None:
    start = pc - (pc - section) % _PLT_STUB_BYTES
    stub = None
    for address, instruction in _plt_instructions(read, section, pc):
        if instruction["push_module"]:
            return None
        if instruction["jump_slot"] and (stub is None or address <= pc):
            # Stubs that need no lazy binding may come two to the 16 bytes.
            distance = int.from_bytes(instruction["jump_slot"], "little", signed=True)
            slot = address + len(instruction[0]) + distance
            stub = PltStub(address if stub else start, got_slot=slot)
        elif instruction["push_index"] and stub is None:
            index = int.from_bytes(instruction["push_index"], "little")
            stub = PltStub(start, relocation_index=index)
    return stub


# A direct call, or ff /2 with each length of operand.
_CALL = _pattern(
    rb"(\xe8....|\xff([\x10-\x13\x16\x17\xd0-\xd7]|[\x14\x50-\x53\x55-\x57].|\x54.."
    rb"|[\x15\x90-\x93\x95-\x97]....|[\x14\x94].....))\Z"
)
_LONGEST_CALL = 7


def follows_call(read: ReadCode, address: int) -> bool:
    return _CALL.search(_code_before(read, address, _LONGEST_CALL)) is not None


X86_64 = Arch(
    name="x86_64",
    unames=("x86_64",),
    elf_machine=62,
    kernel=KernelAbi(
        bpf_syscall=321, perf_event_open_syscall=298, thread_pointer_member="thread.fsbase"
    ),
    register_count=17,
    sp=RSP,
    pc=RIP,
    frame_record=FrameLayout(RBP, 16, ((RBP, -16), (RIP, -8))),
    trampoline=trampoline,
    interrupted_frame=interrupted_frame,
    plt_frame=plt_frame,
    plt_stub=plt_stub,
    follows_call=follows_call,
)
