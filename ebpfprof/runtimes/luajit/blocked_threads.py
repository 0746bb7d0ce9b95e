"""Lists the frames of a blocked thread from outside, as bpf/luajit.h does for a running one.

Such a thread is in a C function, so the base of its innermost frame has been stored.
"""

from collections.abc import Iterator
from struct import Struct, unpack_from
from typing import NamedTuple

from ebpfprof.events import Sample
from ebpfprof.runtimes.listing.lists import (
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    LIST_UNREADABLE,
    MAX_LISTED_FRAMES,
    ListedFrame,
    pack_list,
)
from ebpfprof.runtimes.listing.reader import Memory
from ebpfprof.runtimes.luajit.builds import Build
from ebpfprof.runtimes.luajit.interpreter import CFrame
from ebpfprof.runtimes.luajit.prototypes import HEAD_BYTES
from ebpfprof.runtimes.luajit.traces import LINK_CONTINUATION, LINK_VARARG

IS_TRACE = 1  # added to a listed frame's code
FUNCTION_KIND, FUNCTION_CODE = 10, 32
POINTER_MASK = (1 << 47) - 1

_C_FRAME_STATE = 16
_C_FRAME_BYTES = 48  # as far as it is read
_STATE = Struct("<9xB6xQ8xQ16xQ16xQ")  # type, global_State, base, stack, C frame
_SLOTS = Struct("<QQQQ")  # continuation, its PC, function, link
_TYPE_THREAD = 6
_TAG_FUNCTION, _TAG_THREAD = 0x1FFF7, 0x1FFF9
_LINK_C = _FFI_CALLBACK = 1
_MAX_STACK_BYTES = 1 << 21


class _State(NamedTuple):
    global_state: int
    base: int
    stack: int
    c_frame: int


def list_frames(memory: Memory, build: Build, sample: Sample) -> bytes:
    frames: list[ListedFrame] = []
    innermost, traces, offsets = 0, 0, build.interpreter
    for state in _running_states(memory, build.c_frame, sample):
        base = state.base
        if not innermost:
            innermost = state.c_frame
            if trace_base := memory.word(state.global_state + offsets.trace_base):
                base, traces = trace_base, state.global_state + offsets.traces
                number = memory.number(state.global_state + offsets.vm_state, 4)
                if trace := number < 1 << 16 and memory.word(memory.word(traces) + 8 * number):
                    frames.append(ListedFrame(0, trace + IS_TRACE))
        ending = _walk(memory, build.c_frame, state._replace(base=base), frames)
        if ending != LIST_COMPLETE:
            return pack_list(frames, ending, (innermost, traces))
    return pack_list(frames, LIST_COMPLETE, (innermost, traces))


def _running_states(memory: Memory, fields: CFrame, sample: Sample) -> Iterator[_State]:
    """Those whose innermost C frame is on the machine stack, innermost first."""
    for chunk in sample.stack:
        first, content = int(chunk.address), chunk.content()
        for at in range(-first % 16, len(content) - _C_FRAME_BYTES, 16):
            address, state = first + at, memory.word_in(content, at + _C_FRAME_STATE)
            if state % 8 or not 4096 <= state <= POINTER_MASK:
                continue
            sizes = [_signed(content, at + each) for each in (fields.results, fields.error_handler)]
            if max(map(abs, sizes)) > _MAX_STACK_BYTES:
                continue
            if data := memory.read(state, _STATE.size):
                kind, global_state, base, stack, c_frame = _STATE.unpack(data)
                if kind == _TYPE_THREAD and c_frame & -4 == address:
                    yield _State(global_state, base, stack, address)


def _walk(memory: Memory, fields: CFrame, state: _State, frames: list[ListedFrame]) -> int:
    """Adds the state's frames, and returns the ending."""
    base, c_frame, pc, link = state.base, state.c_frame, 0, 0
    for _ in range(MAX_LISTED_FRAMES - len(frames)):
        c_data, data = memory.read(c_frame, _C_FRAME_BYTES), memory.read(base - 32, 32)
        if not c_data:
            return LIST_UNREADABLE
        if base > state.stack + 16 and _signed(c_data, fields.results) >= 0:
            is_repeated = link % 8 == LINK_VARARG
            continuation, continuation_pc, function, link = _SLOTS.unpack(data or bytes(32))
            if function >> 47 not in (_TAG_FUNCTION, _TAG_THREAD):
                return LIST_UNREADABLE
            if function >> 47 == _TAG_FUNCTION and not is_repeated:
                pc = pc or memory.word_in(c_data, fields.pc)
                frames.append(_frame(memory, function & POINTER_MASK, pc))
            is_continuation = link % 8 == LINK_CONTINUATION
            base -= link & -8 if link % 4 else 16 + 8 * memory.number(link - 3, 1)
            pc = continuation_pc if is_continuation else 0 if link % 4 else link
            if link % 4 != _LINK_C and not (is_continuation and continuation == _FFI_CALLBACK):
                continue
        frames.append(ListedFrame(c_frame))
        c_frame = memory.word_in(c_data, fields.previous) & -4
        if not c_frame:
            return LIST_COMPLETE
    return LIST_TOO_DEEP


def _signed(data: bytes, at: int) -> int:
    return int(unpack_from("<i", data, at)[0])


def _frame(memory: Memory, function: int, pc: int) -> ListedFrame:
    if kind := memory.number(function + FUNCTION_KIND, 1):
        return ListedFrame(0, kind)
    code = memory.word(function + FUNCTION_CODE)
    return ListedFrame(0, code - HEAD_BYTES, (pc - code) // 4 if 0 < pc - code < 1 << 28 else 0)
