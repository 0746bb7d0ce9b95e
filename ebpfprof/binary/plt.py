"""Which function a PLT stub leads to."""

from struct import Struct
from typing import NamedTuple

from ebpfprof.arch.descriptor import PltStub
from ebpfprof.binary.elf import SHT_REL, SHT_RELA, Elf, Section
from ebpfprof.binary.symtab import symbol_table

_PLT_SECTIONS = frozenset({".plt", ".plt.sec", ".plt.got", ".iplt"})
_MAX_TABLES = 4
_MAX_TABLE_BYTES = 64 << 20
_RELOCATION_LAYOUTS = {
    (SHT_RELA, 8): Struct("<QQq"),
    (SHT_RELA, 4): Struct("<IIi"),
    (SHT_REL, 4): Struct("<II"),
}


class PltTarget(NamedTuple):
    name: str  # empty for an ifunc in the same file, which goes by its resolver's address
    resolver: int


def plt_section_at(elf: Elf, address: int) -> Section | None:
    section = elf.code_section_at(address)
    return section if section and section.name in _PLT_SECTIONS else None


def plt_target(elf: Elf, stub: PltStub) -> PltTarget | None:
    got = elf.section(".got.plt") or elf.section(".got")
    if stub.got_offset is not None and got:
        stub = stub._replace(got_slot=got.address + stub.got_offset)
    # .rela.plt is short and has most answers; .rela.dyn can hold millions of entries.
    sections = [s for s in elf.sections if (s.kind, elf.word_size) in _RELOCATION_LAYOUTS]
    for section in sorted(sections, key=lambda s: not s.name.endswith("plt"))[:_MAX_TABLES]:
        layout = _RELOCATION_LAYOUTS[section.kind, elf.word_size]
        table = elf.read(section.offset, min(section.size, _MAX_TABLE_BYTES))
        offset = _find_relocation(table, layout.size, elf.word_size, stub)
        if 0 <= offset <= len(table) - layout.size:
            slot, info, *addend = layout.unpack_from(table, offset)
            # Without a field for it, the addend lies in the slot itself.
            resolver = addend[0] if addend else int.from_bytes(elf.read_at(slot, 4), "little")
            index = info >> (32 if elf.word_size == 8 else 8)
            return PltTarget(_symbol_name(elf, section, index), resolver)
    return None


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
