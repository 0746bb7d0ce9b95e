"""Names a zend_function."""

import os
from struct import Struct

from ebpfprof.profile.model import Function
from ebpfprof.runtimes.listing.reader import Memory

INTERNAL_FUNCTION = 1
FUNCTION = Struct("<B7xQQ16xQ")  # type, name, class, argument types
SOURCE = Struct("<QII")  # file, first line, last line

_USER_TYPES = (2, 4)  # a function or a file, and eval'd code
_CLASS_NAME = 8
_STRING = Struct("<4xB11xQ")  # type, length
_IS_STRING = 6
_MAX_STRING_BYTES = 8192


def read_function(memory: Memory, address: int, file_offset: int) -> Function | None:
    """None if the objects cannot be read, or are not what the layout says."""
    head = memory.read(address, FUNCTION.size)
    if not head:
        return None
    kind, name_address, scope, _ = FUNCTION.unpack(head)
    name = _string(memory, name_address) if name_address else ""
    class_name = _string(memory, memory.word(scope + _CLASS_NAME)) if scope else ""
    if name is None or class_name is None:
        return None
    if kind == INTERNAL_FUNCTION and name:
        name = _qualified(class_name, name)
        return Function(name, name)
    source = memory.read(address + file_offset, SOURCE.size)
    if kind not in _USER_TYPES or not source:
        return None
    file_address, first_line, last_line = SOURCE.unpack(source)
    file = _string(memory, file_address)
    if file is None or not first_line <= last_line < 1 << 31:
        return None
    if name.endswith("{closure}"):  # from 8.4, PHP's own name says which
        name = f"{{closure:{os.path.basename(file)}:{first_line}}}"
    elif not name.startswith("{closure:"):
        name = _qualified(class_name, name) if name else file
    return Function(name, name, file, first_line)


def _qualified(class_name: str, name: str) -> str:
    return f"{class_name}::{name}" if class_name else name


def _string(memory: Memory, address: int) -> str | None:
    """Ends at a null byte: an anonymous class's name has one before its file and counter."""
    head = memory.read(address, _STRING.size)
    kind, length = _STRING.unpack(head) if head else (0, 0)
    if kind & 15 != _IS_STRING or length > _MAX_STRING_BYTES:
        return None
    text = memory.read(address + _STRING.size, length)
    if len(text) < length:
        return None
    return text.partition(b"\0")[0].decode(errors="backslashreplace")
