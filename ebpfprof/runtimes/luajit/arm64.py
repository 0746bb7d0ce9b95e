"""LuaJIT's interpreter on arm64. It has the base in x19, global_State in x22, lua_State in x23."""

import re
from struct import iter_unpack

from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.runtimes.luajit.interpreter import CFrame, Interpreter, UnsupportedBuildError, search

_FRAME_BYTES = 208
_SAVED = tuple((number, -8 - 8 * n) for n, number in enumerate((30, 29, *range(19, 29))))
_LAYOUT = FrameLayout(ARM64.sp, _FRAME_BYTES, _SAVED)

C_FRAME = CFrame(_LAYOUT, _LAYOUT, previous=0, pc=8, results=40, error_handler=36)
# ldr x28, [x0, x28, lsl #3], maybe one more instruction, and ldr x27, [x28, machine code].
ENTER_TRACE = re.compile(rb"\x1c\x78\x7c\xf8(?:....)?\x9b\x2f\x40\xf9", re.DOTALL)

_LOAD_X0, _STORE_X19, _STORE_WORD = 0xF94002C0, 0xF90002D3, 0xB90002C0  # at an offset from x22
_OFFSET_BITS, _REGISTER_BITS = 0xFFF << 10, 31
_SAVE_BASE = 0xF90012F3  # str x19, [x23, base]
_CALL, _JUMP = 0b100101, 0b000101  # the top six bits
_JUMP_TO_REGISTER = 0xD61F  # the top half
_PROLOGUE = re.compile(rb"(\xff\x43\x03\xd1)(\xfd\x7b\x0c\xa9)(\xfd\x03\x03\x91)")  # sub, stp, add
_EPILOGUE = re.compile(rb"\xfd\x7b\x4c\xa9(\xff\x43\x03\x91)()")  # ldp, add


def read_interpreter(code: bytes) -> Interpreter:
    words = [word for (word,) in iter_unpack("<I", code[: len(code) & -4])]
    first, end = (at // 4 for at in search(ENTER_TRACE, code).span())
    entry = words[max(first - 2, 0) : end + 1]
    search(_PROLOGUE, code)
    empty, unfilled = FrameLayout(ARM64.sp, 0, ()), FrameLayout(ARM64.sp, _FRAME_BYTES, ())
    partial_frames: dict[int, FrameLayout] = {}
    for at in _PROLOGUE.finditer(code):
        partial_frames |= {at.start(1): empty, at.start(2): unfilled, at.start(3): unfilled}
    for at in _EPILOGUE.finditer(code):
        partial_frames |= {at.start(1): unfilled, at.start(2): empty}
    return Interpreter(
        vm_state=4 * _offset_in([word & ~_REGISTER_BITS for word in entry], _STORE_WORD),
        trace_base=8 * _offset_in(entry, _STORE_X19),
        traces=8 * _offset_in(entry, _LOAD_X0),
        calls_with_unsaved_base=_calls_with_unsaved_base(words),
        partial_frames=partial_frames,
    )


def _offset_in(words: list[int], instruction: int) -> int:
    """In units of the size that the instruction moves."""
    for word in words:
        if word & ~_OFFSET_BITS == instruction:
            return (word & _OFFSET_BITS) >> 10
    raise UnsupportedBuildError("the layout of its LuaJIT is not known")


def _calls_with_unsaved_base(words: list[int]) -> list[int]:
    calls, is_saved = [], False
    for index, word in enumerate(words):
        if word >> 26 == _CALL and not is_saved:
            calls.append(4 * index + 4)
        is_end = word >> 26 == _JUMP or word >> 16 == _JUMP_TO_REGISTER
        is_saved = word == _SAVE_BASE or (is_saved and not is_end)
    return calls
