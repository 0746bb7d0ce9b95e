"""Lists a blocked thread's frames from outside, as `ruby_step` in bpf/ruby.h does for a sample."""

from struct import Struct

from ebpfprof.runtimes.listing.lister import mix
from ebpfprof.runtimes.listing.lists import (
    LIST_TOO_DEEP,
    LIST_UNREADABLE,
    MAX_LISTED_FRAMES,
    ListedFrame,
    pack_list,
)
from ebpfprof.runtimes.listing.reader import Memory
from ebpfprof.runtimes.ruby.layout import Layout
from ebpfprof.runtimes.ruby.objects import CREF, ISEQ, METHOD_ENTRY, SVAR, RubyObject, word_in

_CONTEXT = Struct("<4Q")  # the stack, its size in words, the innermost frame and tag
_FRAME = Struct("<Q8xQ8xQ")  # the PC, the instruction sequence and the environment
_ENVIRONMENT = Struct("<3Q")  # the method entry, the outer environment and the flags
_TOP_FRAME, _CFUNC_FRAME, _IFUNC_FRAME, _DUMMY_FRAME = 0x4444, 0x5555, 0x6666, 0x7999
_IS_LOCAL, _FINISH, _BMETHOD = 0x02, 0x20, 0x40
_MAX_HOPS = 32
_MAX_CONTROL_FRAMES = 2 * MAX_LISTED_FRAMES


def list_frames(memory: Memory, layout: Layout, thread_pointer: int) -> bytes:
    innermost, end, tag = _find_context(memory, layout, thread_pointer)
    frames: list[ListedFrame] = []
    size = min(end - innermost, _MAX_CONTROL_FRAMES * layout.frame_bytes)
    stack = memory.read(innermost, size)
    for offset in range(0, len(stack), layout.frame_bytes):
        listed = _list_frame(memory, *_FRAME.unpack_from(stack, offset))
        if listed is None:
            return pack_list(frames, LIST_UNREADABLE, (tag, 0))
        frames += listed
        if len(frames) > MAX_LISTED_FRAMES:
            return pack_list(frames[:MAX_LISTED_FRAMES], LIST_TOO_DEEP, (tag, 0))
    if len(stack) < end - innermost:
        return pack_list(frames, LIST_TOO_DEEP if stack else LIST_UNREADABLE, (tag, 0))
    return pack_list(frames, details=(tag, 0))


def _find_context(memory: Memory, layout: Layout, thread_pointer: int) -> tuple[int, int, int]:
    """The innermost control frame, the end of the outermost, and the innermost tag."""
    slot = memory.word(memory.bias + layout.tls_slot) if layout.tls_slot else 0
    if layout.dtv_entry_bytes:
        start = memory.word(memory.word(thread_pointer + 8) + slot * layout.dtv_entry_bytes)
    else:
        start = (thread_pointer + slot) % (1 << 64)
    variables = memory.read(start + layout.tls_offset, 8 * layout.tls_words)
    for offset in range(0, len(variables), 8):
        if context := memory.read(word_in(variables, offset), _CONTEXT.size):
            stack, words, frame, tag = _CONTEXT.unpack(context)
            end = stack + 8 * words
            if words < 1 << 32 and stack < frame < end and (end - frame) % layout.frame_bytes == 0:
                return frame, end, tag
    return 0, 0, 0


def _list_frame(memory: Memory, pc: int, iseq: int, environment: int) -> list[ListedFrame] | None:
    flags = memory.word(environment)
    magic = flags >> 16 & 0x7FFF
    if magic in (_DUMMY_FRAME, _IFUNC_FRAME) or (magic == _TOP_FRAME and not pc):
        return []
    method = _method_entry(memory, environment) if flags & 1 else None
    if method is None:
        return None
    if magic == _CFUNC_FRAME:
        return [ListedFrame(method | 1, method)] if method else None
    sequence = RubyObject(memory, iseq)
    body, address = sequence.word(2), method | bool(flags & _BMETHOD)
    head = memory.read(body, 16)
    if sequence.type != ISEQ or not head:
        return None
    position = (pc - word_in(head, 8)) // 8
    position = position if 0 <= position <= word_in(head, 4, 4) else 0
    frame = ListedFrame(address, body, position, mix(mix(0, address), body))
    return [frame, ListedFrame(0)] if flags & _FINISH else [frame]


def _method_entry(memory: Memory, environment: int) -> int | None:
    """0 if the frame belongs to no method."""
    for _ in range(_MAX_HOPS):
        data = memory.read(environment - 16, _ENVIRONMENT.size)
        if not data:
            return None
        address, outer, flags = _ENVIRONMENT.unpack(data)
        entry = RubyObject(memory, address)
        if entry.type == SVAR:
            entry = RubyObject(memory, entry.word(1))
        if entry.type == METHOD_ENTRY:
            return entry.address
        if entry.address and entry.type != CREF:
            return None
        if flags & _IS_LOCAL:
            break
        environment = outer & ~3
    return 0
