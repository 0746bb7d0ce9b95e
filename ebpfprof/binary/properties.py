"""What a file's GNU property note says that all its code is fit for."""

from struct import Struct

from ebpfprof.binary.elf import Elf

_EM_X86_64 = 62
_PT_GNU_PROPERTY = 0x6474E553
_NOTE_HEAD_BYTES = 16
_MAX_NOTE_BYTES = 4096
_PROPERTY = Struct("<III")  # its type, its size, and the start of its content
_X86_FEATURES = 0xC0000002
_SHADOW_STACK = 2


def may_have_shadow_stack(elf: Elf) -> bool:
    """The C library turns one on only if all of a process's files are marked so."""
    segment = elf.segment(_PT_GNU_PROPERTY) if elf.machine == _EM_X86_64 else None
    note = elf.read(segment.offset, min(segment.size, _MAX_NOTE_BYTES)) if segment else b""
    position = _NOTE_HEAD_BYTES
    while position + _PROPERTY.size <= len(note):
        kind, size, features = _PROPERTY.unpack_from(note, position)
        if kind == _X86_FEATURES:
            return bool(features & _SHADOW_STACK)
        position += 8 + size + -size % 8
    return False
