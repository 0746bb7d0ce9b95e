"""A unit's functions that have code, and the copies that are inlined into them."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.entries import Attributes, extent_of
from ebpfprof.symbolize.dwarf.functions import FunctionInstance
from ebpfprof.symbolize.dwarf.units import Unit

_MAX_DEPTH: Final = 1 << 12


def instances_in(unit: Unit) -> list[tuple[FunctionInstance, Attributes]]:
    """Each comes before those that are inlined into it."""
    found: list[tuple[FunctionInstance, Attributes]] = []
    reader = SectionReader(unit.info, unit.first_child)
    around: list[FunctionInstance | None] = [None]
    while around and reader.position() < unit.end:
        offset = reader.position()
        code = reader.uleb()
        if code == 0:
            around.pop()
            continue
        abbreviation, call = unit.abbreviations.of(code), around[-1]
        is_inlined = abbreviation.tag == codes.INLINED_SUBROUTINE and call is not None
        if abbreviation.has_code and (is_inlined or abbreviation.tag == codes.SUBPROGRAM):
            entry = abbreviation.read(reader)
            call = FunctionInstance(offset, extent_of(entry), call if is_inlined else None)
            found.append((call, entry))
        else:
            abbreviation.skip(reader)
        if abbreviation.has_children:
            if len(around) == _MAX_DEPTH:
                raise BadFileError("a unit's entries lie too deep")
            around.append(call)
    return found


def children_of(unit: Unit, offset: i64, tag: i64) -> list[int]:
    """The offsets of the children with this tag. The members of a parameter pack are included."""
    reader = SectionReader(unit.info, offset)
    found: list[int] = []
    is_own: list[bool] = []  # at each depth
    while reader.position() < unit.end:
        position = reader.position()
        code = reader.uleb()
        if code:
            abbreviation = unit.abbreviations.of(code)
            abbreviation.skip(reader)
            is_child = len(is_own) > 0 and is_own[-1]
            if is_child and abbreviation.tag == tag:
                found.append(int(position))
            if abbreviation.has_children:
                is_pack = is_child and abbreviation.tag == codes.GNU_FORMAL_PARAMETER_PACK
                is_own.append(is_pack or len(is_own) == 0)
        elif is_own:
            is_own.pop()
        if not is_own:
            break
    return found
