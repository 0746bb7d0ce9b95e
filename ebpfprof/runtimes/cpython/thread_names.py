"""Reads the name that the threading module has given a thread. The kernel has at most 15 bytes.

Such a thread's outermost frame is that of `Thread._bootstrap`, whose `self` has the name.
"""

from collections.abc import Iterator

from ebpfprof.runtimes.cpython.code_objects import read_string
from ebpfprof.runtimes.cpython.layouts import PythonLayout
from ebpfprof.runtimes.listing.reader import Memory

# Offsets in the usual 64-bit builds.
_OBJECT_TYPE = 8
_OBJECT_HEAD_BYTES = 16
_MANAGED_DICT, _MANAGED_VALUES = -24, -32
_DICT_KEYS, _DICT_VALUES = 32, 40
_SHARED_KEYS = range(864, 912, 8)  # in a class; the place varies
_MAX_ATTRIBUTES = 64
_MAX_INDEX_BYTES = 1024


def thread_name(layout: PythonLayout, memory: Memory, frame: int) -> str:
    """`frame` is the address of the thread's outermost frame. Nothing if it has no name."""
    if layout.offsets.string_length != _OBJECT_HEAD_BYTES or memory.word_size != 8:
        return ""
    thread = memory.word(frame + layout.frame_locals) & ~3
    for keys, values in _attribute_tables(layout.minor, memory, thread):
        for index, (key, value) in enumerate(_entries(layout.minor, memory, keys)):
            if read_string(layout, memory, key) == "_name":
                name = memory.word(values + 8 * index) if values else value
                return read_string(layout, memory, name) or ""
    return ""


def _attribute_tables(minor: int, memory: Memory, instance: int) -> Iterator[tuple[int, int]]:
    """Candidates for the keys, and for the values if those are kept apart."""
    attributes = memory.word(instance + (_MANAGED_DICT if minor >= 11 else _OBJECT_HEAD_BYTES))
    values_header = 8 if minor >= 13 else 0
    if attributes and not attributes & 1:
        values = memory.word(attributes + _DICT_VALUES)
        yield memory.word(attributes + _DICT_KEYS), values and values + values_header
        return
    if minor >= 13:
        values = instance + _OBJECT_HEAD_BYTES + values_header
    else:
        values = attributes + 1 if minor == 12 else memory.word(instance + _MANAGED_VALUES)
    own_class = memory.word(instance + _OBJECT_TYPE)
    for offset in _SHARED_KEYS if minor >= 11 else ():
        yield memory.word(own_class + offset), values


def _entries(minor: int, memory: Memory, keys: int) -> list[tuple[int, int]]:
    """The first keys and values of a dictionary whose keys are strings."""
    head = memory.read(keys, 40 if minor < 11 else 32)
    if minor < 11:
        size, words = memory.word_in(head, 8), 3
        index_bytes = size if size <= 0xFF else 2 * size
    else:
        index_bytes, words = 1 << head[9] if head else 0, 2
    count = min(memory.word_in(head, max(len(head) - 8, 0)), _MAX_ATTRIBUTES)
    if not 0 < index_bytes <= _MAX_INDEX_BYTES:
        return []
    table = memoryview(memory.read(keys + len(head) + index_bytes, 8 * words * count)).cast("Q")
    return list(zip(table[words - 2 :: words], table[words - 1 :: words], strict=True))
