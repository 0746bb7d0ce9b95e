"""Lists the frames of a blocked thread from outside, as bpf/luajit.h does for a running one.

Such a thread is in a C function, so the base of its innermost frame has been stored.
"""

from collections.abc import Iterator
from struct import Struct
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
from ebpfprof.runtimes.luajit.prototypes import HEAD_BYTES
from ebpfprof.runtimes.luajit.traces import LINK_CONTINUATION, LINK_VARARG

IS_TRACE = 1  # added to a listed frame's code
FUNCTION_KIND = 10
POINTER_MASK = (1 << 47) - 1

_C_FRAME = Struct("<Q8xiiQQQ")  # the callee's return address, results, handler, state, PC, previous
_STATE = Struct("<9xB6xQ8xQ16xQ16xQ")  # type, global_State, base, stack, C frame
_SLOTS = Struct("<QQQQ")  # continuation, its PC, function, link
_FUNCTION_CODE = 32
_TYPE_THREAD = 6
_TAG_FUNCTION, _TAG_THREAD = 0x1FFF7, 0x1FFF9
_LINK_C = _FFI_CALLBACK = 1
_MAX_STACK_BYTES = 1 << 20


class _State(NamedTuple):
    global_state: int
    base: int
    stack: int
    c_frame: int


def list_frames(memory: Memory, build: Build, sample: Sample) -> bytes:
    frames: list[ListedFrame] = []
    innermost = traces = 0
    for state in _running_states(memory, sample):
        base = state.base
        if not innermost:
            innermost = state.c_frame
            if trace_base := memory.word(state.global_state + build.trace_base):
                base, traces = trace_base, state.global_state + build.traces
                number = memory.number(state.global_state + build.vm_state, 4)
                if trace := number < 1 << 16 and memory.word(memory.word(traces) + 8 * number):
                    frames.append(ListedFrame(0, trace + IS_TRACE))
        ending = _walk(memory, build, state._replace(base=base), frames)
        if ending != LIST_COMPLETE:
            return pack_list(frames, ending, (innermost, traces))
    return pack_list(frames, LIST_COMPLETE, (innermost, traces))


def _running_states(memory: Memory, sample: Sample) -> Iterator[_State]:
    """Those whose innermost C frame is on the machine stack, innermost first."""
    for chunk in sample.stack:
        first, end = int(chunk.address), int(chunk.address + chunk.size)
        for address in range(first + 23 & -16, end - _C_FRAME.size, 16):
            fields = _C_FRAME.unpack_from(chunk.data, chunk.start + address - 8 - first)
            if max(abs(fields[1]), abs(fields[2])) > _MAX_STACK_BYTES or fields[3] % 8:
                continue
            if data := 4096 <= fields[3] <= POINTER_MASK and memory.read(fields[3], _STATE.size):
                kind, global_state, base, stack, c_frame = _STATE.unpack(data)
                if kind == _TYPE_THREAD and c_frame & -4 == address:
                    yield _State(global_state, base, stack, address)


def _walk(memory: Memory, build: Build, state: _State, frames: list[ListedFrame]) -> int:
    """Adds the state's frames, and returns the ending."""
    base, c_frame, pc, link = state.base, state.c_frame, 0, 0
    for _ in range(MAX_LISTED_FRAMES - len(frames)):
        c_data, data = memory.read(c_frame - 8, _C_FRAME.size), memory.read(base - 32, 32)
        if not c_data:
            return LIST_UNREADABLE
        callee_return, results, _, _, saved_pc, previous = _C_FRAME.unpack(c_data)
        is_empty = results < 0 and callee_return == memory.bias + build.protected_return
        if base > state.stack + 16 and not is_empty:
            is_repeated = link % 8 == LINK_VARARG
            continuation, continuation_pc, function, link = _SLOTS.unpack(data or bytes(32))
            if function >> 47 not in (_TAG_FUNCTION, _TAG_THREAD):
                return LIST_UNREADABLE
            if function >> 47 == _TAG_FUNCTION and not is_repeated:
                frames.append(_frame(memory, function & POINTER_MASK, pc or saved_pc))
            is_continuation = link % 8 == LINK_CONTINUATION
            base -= link & -8 if link % 4 else 16 + 8 * memory.number(link - 3, 1)
            pc = continuation_pc if is_continuation else 0 if link % 4 else link
            if link % 4 != _LINK_C and not (is_continuation and continuation == _FFI_CALLBACK):
                continue
        frames.append(ListedFrame(c_frame))
        c_frame = previous & -4
        if not c_frame:
            return LIST_COMPLETE
    return LIST_TOO_DEEP


def _frame(memory: Memory, function: int, pc: int) -> ListedFrame:
    if kind := memory.number(function + FUNCTION_KIND, 1):
        return ListedFrame(0, kind)
    code = memory.word(function + _FUNCTION_CODE)
    return ListedFrame(0, code - HEAD_BYTES, (pc - code) // 4 if 0 < pc - code < 1 << 28 else 0)
