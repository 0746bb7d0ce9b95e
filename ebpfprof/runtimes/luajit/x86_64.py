"""LuaJIT's interpreter on x86_64. r14 points into the structure that holds global_State."""

import re

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.runtimes.luajit.interpreter import CFrame, Interpreter, search

_SAVED = ((X86_64.return_register, -8), (6, -16), (3, -24), (15, -32), (14, -40))
_SAVED_FOR_TRACES = ((12, -80), (13, -88))

C_FRAME = CFrame(
    FrameLayout(X86_64.sp, 80, _SAVED),
    FrameLayout(X86_64.sp, 80, (*_SAVED, *_SAVED_FOR_TRACES)),
    previous=32,
    pc=24,
    results=8,
    error_handler=12,
)
ENTER_TRACE = re.compile(
    rb"\x49\x8b\x8e(....)"  # mov rcx, [r14 + traces]
    rb"\x48\x8b\x04\xc1"  # mov rax, [rcx + 8 * rax]
    rb"\x48\x8b\x40\x58"  # mov rax, [rax + machine code]
    rb"\x48\x8b\x6c\x24\x10"  # mov rbp, [rsp + lua_State]
    rb"\x49\x89\x96(....)",  # mov [r14 + base of the trace], rdx
    re.DOTALL,
)

_SET_R14 = re.compile(rb"\x4c\x8b\x75\x10\x49\x81\xc6(....)", re.DOTALL)  # from global_State
_SET_INTERPRETING = re.compile(rb"\x41\xc7\x86(....)\xff\xff\xff\xff", re.DOTALL)
# From its first pushes, to where it has set SP to the C frame.
_EXIT_HANDLER = re.compile(rb"\x41\x55\x41\x54\x41\x53.*?\x4c\x8b\x21\x48\x89\xcc", re.DOTALL)
_PROLOGUE = re.compile(rb"(\x55?)(\x53)(\x41\x57)(\x41\x56)(\x48\x83\xec\x28)")
_EPILOGUE = re.compile(rb"\x48\x83\xc4\x28(\x41\x5e)(\x41\x5f)(\x5b)(\x5d)()")
# A call, and soon `mov rdx, rbp`, with no load of the base from lua_State before it.
_CALL_WITH_BASE_IN_RBP = re.compile(
    rb"(?=(?:\xe8|\xff\x15)....()(?:(?!\x48\x8b\x55\x20).){0,8}?\x48\x89\xea)", re.DOTALL
)


def read_interpreter(code: bytes) -> Interpreter:
    r14, enter = _offset(search(_SET_R14, code)[1]), search(ENTER_TRACE, code)
    search(_PROLOGUE, code)
    partial_frames: dict[int, FrameLayout] = {}
    for pushed in range(len(_SAVED)):
        layout = FrameLayout(X86_64.sp, 8 + 8 * pushed, _SAVED[: 1 + pushed])
        partial_frames |= {found.start(1 + pushed): layout for found in _PROLOGUE.finditer(code)}
        partial_frames |= {found.start(5 - pushed): layout for found in _EPILOGUE.finditer(code)}
    return Interpreter(
        vm_state=r14 + _offset(search(_SET_INTERPRETING, code)[1]),
        trace_base=r14 + _offset(enter[2]),
        traces=r14 + _offset(enter[1]),
        calls_with_unsaved_base=[at.start(1) for at in _CALL_WITH_BASE_IN_RBP.finditer(code)],
        partial_frames=partial_frames,
        exit_handler=search(_EXIT_HANDLER, code).span(),
    )


def _offset(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
