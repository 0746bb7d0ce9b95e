"""Finds the function that a PLT stub leads to."""

from collections.abc import Collection, Iterator
from itertools import islice
from struct import Struct
from typing import NamedTuple

from ebpfprof.arch.descriptor import PltStub
from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.binary.elf import SHT_REL, SHT_RELA, Elf, Section
from ebpfprof.binary.symbols import symbol_table

_PLT_SECTIONS = frozenset({".plt", ".plt.sec", ".plt.got", ".iplt"})
_MAX_TABLES = 4
_FEW_NAMES = 64
_MAX_IMPORTS = 1 << 17
_MAX_TABLE_BYTES = 64 << 20
_RELOCATION_LAYOUTS = {
    (SHT_RELA, 8): Struct("<QQq"),
    (SHT_RELA, 4): Struct("<IIi"),
    (SHT_REL, 4): Struct("<II"),
}


class PltTarget(NamedTuple):
    name: str  # empty for an ifunc in the same file, which is identified by its resolver
    resolver: int


def plt_section_at(elf: Elf, address: int) -> Section | None:
    section = elf.code_section_at(address)
    return section if section and section.name in _PLT_SECTIONS else None


def plt_target(elf: Elf, stub: PltStub) -> PltTarget | None:
    stub = stub._replace(got_slot=got_slot_of(elf, stub))
    for section, layout, table in _relocations(elf):
        offset = _find_relocation(table, layout.size, elf.word_size, stub)
        if 0 <= offset <= len(table) - layout.size:
            slot, info, *addend = layout.unpack_from(table, offset)
            # Without a field for it, the addend lies in the slot itself.
            resolver = addend[0] if addend else int.from_bytes(elf.read_at(slot, 4), "little")
            index = info >> (32 if elf.word_size == 8 else 8)
            return PltTarget(_symbol_name(elf, section, index), resolver)
    return None


def got_slot_of(elf: Elf, stub: PltStub) -> int | None:
    got = elf.section(".got.plt") or elf.section(".got")
    return got.address + stub.got_offset if stub.got_offset is not None and got else stub.got_slot


def got_slots(elf: Elf, names: Collection[str]) -> set[int]:
    """The GOT slots that the loader fills with the addresses of these symbols."""
    strings = dynamic_strings(elf) if names else b""
    if len(names) <= _FEW_NAMES and not any(f"{name}\0".encode() in strings for name in names):
        return set()
    slots: set[int] = set()
    for section, layout, table in _relocations(elf):
        by_symbol: dict[int, list[int]] = {}
        for slot, info, *_ in layout.iter_unpack(table[: len(table) - len(table) % layout.size]):
            if index := info >> (32 if elf.word_size == 8 else 8):
                by_symbol.setdefault(index, []).append(slot)
        for index, symbol_slots in islice(by_symbol.items(), _MAX_IMPORTS):
            if _symbol_name(elf, section, index) in names:
                slots.update(symbol_slots)
    return slots


def _relocations(elf: Elf) -> Iterator[tuple[Section, Struct, bytes]]:
    # .rela.plt is short and has most answers; .rela.dyn can have millions of entries.
    sections = [s for s in elf.sections if (s.kind, elf.word_size) in _RELOCATION_LAYOUTS]
    for section in sorted(sections, key=lambda s: not s.name.endswith("plt"))[:_MAX_TABLES]:
        layout = _RELOCATION_LAYOUTS[section.kind, elf.word_size]
        yield section, layout, elf.read(section.offset, min(section.size, _MAX_TABLE_BYTES))


def _find_relocation(table: bytes, entry_size: int, word_size: int, stub: PltStub) -> int:
    if stub.relocation_index is not None:
        return stub.relocation_index * entry_size
    slot = ((stub.got_slot or 0) % 256**word_size).to_bytes(word_size, "little")
    offset = table.find(slot)
    while offset > 0 and offset % entry_size:
        offset = table.find(slot, offset + 1)
    return offset


def _symbol_name(elf: Elf, relocations: Section, index: int) -> str:
    section = elf.linked_section(relocations)
    symbols = symbol_table(elf, section) if section else None
    return symbols.name_by_index(index) if symbols and index else ""
