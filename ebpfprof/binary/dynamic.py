"""The segments that the dynamic loader reads. None of this needs section headers.

Symbolizing needs `dynamic_symbols`, and the rest shares its reader. `trace` and the heap mode call
the rest before their target starts, where importing pyelftools would add about 40 ms.
"""

import os
from struct import Struct, iter_unpack
from typing import NamedTuple

from ebpfprof.binary.elf import SHT_DYNSYM, Elf, Section

_PT_DYNAMIC, _PT_INTERP = 2, 3
_DT_NEEDED, _DT_RPATH, _DT_RUNPATH = 1, 15, 29
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ = 0, 4, 5, 6, 10
_DT_GNU_HASH = 0x6FFFFEF5
_MAX_DYNAMIC_BYTES = 1 << 16
_MAX_STRINGS_BYTES = 32 << 20
_MAX_PATH_BYTES = 1 << 12
_MAX_BUCKETS = 1 << 22
_MAX_CHAIN = 1 << 12

_EM_X86_64 = 62
_PT_GNU_PROPERTY = 0x6474E553
_NOTE_HEAD_BYTES = 16
_MAX_NOTE_BYTES = 4096
_PROPERTY = Struct("<III")  # its type, its size, and the start of its content
_X86_FEATURES = 0xC0000002
_SHADOW_STACK = 2


class Dependencies(NamedTuple):
    machine: int
    interpreter: str
    libraries: list[str]
    rpath: str
    runpath: str


def dependencies_of(elf: Elf) -> Dependencies:
    entries = _entries(elf)
    strings = dict(entries).get(_DT_STRTAB, 0)

    def paths_of(wanted: int) -> list[str]:
        offsets = [value for tag, value in entries if tag == wanted]
        return [_path(elf.read_at(strings + offset, _MAX_PATH_BYTES)) for offset in offsets]

    segment = elf.segment(_PT_INTERP)
    interpreter = _path(elf.read(segment.offset, _MAX_PATH_BYTES)) if segment else ""
    paths = (":".join(paths_of(tag)) for tag in (_DT_RPATH, _DT_RUNPATH))
    return Dependencies(elf.machine, interpreter, paths_of(_DT_NEEDED), *paths)


def dynamic_strings(elf: Elf) -> bytes:
    """The content of .dynstr, which includes the names of all imported symbols."""
    tags = dict(_entries(elf))
    return elf.read_at(tags.get(_DT_STRTAB, 0), min(tags.get(_DT_STRSZ, 0), _MAX_STRINGS_BYTES))


def dynamic_symbols(elf: Elf, symbol_size: int) -> tuple[Section, Section] | None:
    """Reconstructs the section headers of .dynsym and .dynstr."""
    tags = dict(_entries(elf))
    if _DT_SYMTAB not in tags or _DT_STRTAB not in tags:
        return None
    symbols = _section(elf, SHT_DYNSYM, tags[_DT_SYMTAB], _symbol_count(elf, tags) * symbol_size)
    strings = _section(elf, 0, tags[_DT_STRTAB], tags.get(_DT_STRSZ, 0))
    return (symbols, strings) if symbols and strings else None


def _path(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])


def _entries(elf: Elf) -> list[tuple[int, int]]:
    segment = elf.segment(_PT_DYNAMIC)
    data = elf.read(segment.offset, min(segment.size, _MAX_DYNAMIC_BYTES)) if segment else b""
    whole = data[: len(data) - len(data) % (2 * elf.word_size)]
    entries = []
    for tag, value in iter_unpack("<QQ" if elf.word_size == 8 else "<II", whole):
        if tag == _DT_NULL:
            break
        entries.append((tag, value))
    return entries


def _symbol_count(elf: Elf, tags: dict[int, int]) -> int:
    """The number of symbols, which only the hash tables record."""
    if _DT_HASH in tags:
        return int.from_bytes(elf.read_at(tags[_DT_HASH] + 4, 4), "little")
    header = _words(elf, tags[_DT_GNU_HASH], 4) if _DT_GNU_HASH in tags else ()
    if len(header) < 4 or header[0] > _MAX_BUCKETS:
        return 0
    bucket_count, first_hashed, filter_words, _ = header
    buckets = tags[_DT_GNU_HASH] + 16 + filter_words * elf.word_size
    last_chain = max(_words(elf, buckets, bucket_count), default=0)
    if last_chain >= first_hashed:
        hashes = buckets + 4 * (bucket_count + last_chain - first_hashed)
        for count, hashed in enumerate(_words(elf, hashes, _MAX_CHAIN), last_chain + 1):
            if hashed & 1:  # marks a chain's end
                return count
    return 0


def _words(elf: Elf, address: int, count: int) -> memoryview:
    data = elf.read_at(address, 4 * count)
    return memoryview(data[: len(data) & -4]).cast("I")


def _section(elf: Elf, kind: int, address: int, size: int) -> Section | None:
    segment = elf.segment_at(address)
    if segment is None:
        return None
    return Section("", kind, 0, address, segment.offset + address - segment.address, size, 0)


def may_have_shadow_stack(elf: Elf) -> bool:
    """Whether the file is marked for CET. libc enables it only if all loaded files are."""
    segment = elf.segment(_PT_GNU_PROPERTY) if elf.machine == _EM_X86_64 else None
    note = elf.read(segment.offset, min(segment.size, _MAX_NOTE_BYTES)) if segment else b""
    position = _NOTE_HEAD_BYTES
    while position + _PROPERTY.size <= len(note):
        kind, size, features = _PROPERTY.unpack_from(note, position)
        if kind == _X86_FEATURES:
            return bool(features & _SHADOW_STACK)
        position += 8 + size + -size % 8
    return False
