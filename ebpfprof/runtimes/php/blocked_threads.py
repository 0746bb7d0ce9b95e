"""Lists the frames of a blocked thread from outside, as bpf/php.h does for a running one."""

from struct import Struct

from ebpfprof.runtimes.listing.lists import (
    LIST_COMPLETE,
    LIST_TOO_DEEP,
    LIST_UNREADABLE,
    MAX_LISTED_FRAMES,
    ListedFrame,
    pack_list,
)
from ebpfprof.runtimes.listing.reader import Memory
from ebpfprof.runtimes.php.builds import Layout
from ebpfprof.runtimes.php.functions import FUNCTION, INTERNAL_FUNCTION, SOURCE

_FRAME = Struct("<Q8xQQQI4xQ")  # instruction, generator, function, object, call info, previous
_IS_OBJECT = 8
_CALL_TOP = 1 << 17
_INSTRUCTION_LINE = 24
_ENTRY = ListedFrame(0)


def list_frames(memory: Memory, layout: Layout) -> bytes:
    frames: list[ListedFrame] = []
    waiting: list[int] = []  # the frames of generators in `yield from`, outermost first
    address, needs_entry, ending = memory.word(memory.bias + layout.current_frame), False, None
    for _ in range(MAX_LISTED_FRAMES // 2):
        is_waiting = bool(waiting)
        data = memory.read(waiting.pop() if waiting else address, _FRAME.size)
        if not data:
            ending = LIST_UNREADABLE if address or is_waiting else LIST_COMPLETE
            break
        instruction, _, function, this, call_info, previous = _FRAME.unpack(data)
        if not is_waiting:
            address = previous
        if not function:
            if call_info & 0xFF == _IS_OBJECT and not is_waiting:
                waiting = _waiting_frames(memory, layout, this)
            continue
        if needs_entry and not is_waiting:
            frames.append(_ENTRY)
            needs_entry = False
        kind, name, _, arguments = FUNCTION.unpack(_read(memory, function, FUNCTION))
        if kind == INTERNAL_FUNCTION:
            if name:
                frames.append(ListedFrame(0, function))
            elif not arguments:  # the bottom of a fiber
                ending = LIST_COMPLETE
                break
            continue
        _, first, last = SOURCE.unpack(_read(memory, function + layout.function_file, SOURCE))
        if first:
            line = memory.number(instruction + _INSTRUCTION_LINE, 4)
            frames.append(ListedFrame(0, function, line if first <= line <= last else 0))
            needs_entry = bool(call_info & _CALL_TOP)
    if needs_entry:
        frames.append(_ENTRY)
    return pack_list(frames, LIST_TOO_DEEP if ending is None else ending)


def _waiting_frames(memory: Memory, layout: Layout, generator: int) -> list[int]:
    frames: list[int] = []
    while len(frames) < MAX_LISTED_FRAMES:
        parent = memory.word(generator + layout.generator_parent)
        if not parent:  # this one is running
            break
        frames.append(memory.word(generator + layout.generator_frame))
        generator = parent
    return frames


def _read(memory: Memory, address: int, fields: Struct) -> bytes:
    return memory.read(address, fields.size) or bytes(fields.size)
