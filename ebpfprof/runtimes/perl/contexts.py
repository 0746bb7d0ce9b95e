"""Lists the frames of a blocked thread from outside, as bpf/perl.h does for a running one."""

from collections.abc import Iterator
from itertools import islice

from ebpfprof.runtimes.listing.lister import mix
from ebpfprof.runtimes.listing.lists import (
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    LIST_UNREADABLE,
    MAX_LISTED_FRAMES,
    ListedFrame,
    pack_list,
)
from ebpfprof.runtimes.listing.reader import Memory
from ebpfprof.runtimes.perl.builds import PerlLayout
from ebpfprof.runtimes.perl.subs import COP_LINE, GV_NAME, HEK_TEXT, SORT_BLOCK, TOP_LEVEL

# As in bpf/perl.h.
SV_TYPE, SV_ARRAY = 12, 11
SI_CONTEXTS, SI_PREVIOUS, SI_LAST_INDEX = 8, 16, 32
CX_OLD_STATEMENT, CX_RETURN_OP, CX_SUB = 16, 48, 72
COP_FILE = 48
CX_NULL, CX_SUB_TYPE, CX_FORMAT_TYPE, CX_EVAL_TYPE = 0, 9, 10, 11
CX_IS_BLOCK = 0xC0
_SEARCHED = range(-2048, 1024, 8)  # from the thread pointer

_MAX_CONTEXTS = 4096
_MAX_FILE_BYTES = 1024
_PIECE_BYTES = 256  # aligned, so that no read crosses into another page


def list_frames(layout: PerlLayout, memory: Memory, thread_pointer: int, is_main: bool) -> bytes:
    interpreter = _find_interpreter(layout, memory, thread_pointer, is_main)
    if interpreter is None:
        return pack_list([])
    statement, frames = memory.word(interpreter + layout.statement), list[ListedFrame]()
    contexts = list(islice(_contexts(layout, memory, interpreter), _MAX_CONTEXTS))
    for context in contexts:
        if not context or len(frames) >= MAX_LISTED_FRAMES:
            return pack_list(frames, LIST_TOO_DEEP if context else LIST_UNREADABLE)
        kind = context[0] & 15
        if kind in (CX_SUB_TYPE, CX_FORMAT_TYPE):
            code = memory.word_in(context, CX_SUB)
        elif kind == CX_NULL or (kind == CX_EVAL_TYPE and not context[0] & CX_IS_BLOCK):
            code = SORT_BLOCK if kind == CX_NULL else TOP_LEVEL
        else:
            continue
        frames.append(_frame(layout, memory, code, statement))
        statement = memory.word_in(context, CX_OLD_STATEMENT)
        if kind == CX_NULL or not memory.word_in(context, CX_RETURN_OP):
            frames.append(ListedFrame(0))
    if len(contexts) == _MAX_CONTEXTS:
        return pack_list(frames, LIST_TOO_DEEP)
    return pack_list([*frames, _frame(layout, memory, TOP_LEVEL, statement)], LIST_COMPLETE)


def _find_interpreter(
    layout: PerlLayout, memory: Memory, thread_pointer: int, is_main: bool
) -> int | None:
    if not layout.first_interpreter:
        return memory.bias
    near = b"".join(
        memory.read(thread_pointer + at, _PIECE_BYTES) for at in _SEARCHED[:: _PIECE_BYTES // 8]
    )
    first = [memory.word(memory.bias + layout.first_interpreter)] if is_main else []
    for interpreter in dict.fromkeys([*memoryview(near).cast("Q"), *first]):
        field = interpreter + layout.stack_info
        stack = memory.word(memory.word(field)) if interpreter else 0
        is_array = stack and memory.number(stack + SV_TYPE, 1) == SV_ARRAY
        if is_array and stack == memory.word(field - 8):
            return interpreter
    return None


def _contexts(layout: PerlLayout, memory: Memory, interpreter: int) -> Iterator[bytes]:
    """Innermost first. One that cannot be read is empty."""
    stack_info = memory.word(interpreter + layout.stack_info)
    for _ in range(_MAX_CONTEXTS):
        if not stack_info:
            return
        first, count = (
            memory.word(stack_info + SI_CONTEXTS),
            memory.number(stack_info + SI_LAST_INDEX, 4),
        )
        for index in reversed(range(count + 1 & 0xFFFFFFFF)):
            yield memory.read(first + index * layout.context_bytes, CX_SUB + 8)
        stack_info = memory.word(stack_info + SI_PREVIOUS)
    yield b""


def _frame(layout: PerlLayout, memory: Memory, code: int, statement: int) -> ListedFrame:
    file = memory.word(statement + COP_FILE)
    if not layout.first_interpreter:
        file = memory.word(memory.word(file) + GV_NAME) + HEK_TEXT + 2
    position = _length(memory, file) << 32 | memory.number(statement + COP_LINE, 4)
    return ListedFrame(file, code, position, mix(mix(0, code), file))


def _length(memory: Memory, text: int) -> int:
    length = 0
    while length < _MAX_FILE_BYTES:
        piece = memory.read(text + length, _PIECE_BYTES - (text + length) % _PIECE_BYTES)
        if not piece or 0 in piece:
            return length + piece.find(0) if piece else 0
        length += len(piece)
    return 0
