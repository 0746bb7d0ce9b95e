"""A function's declared parameters, and their locations in one instance."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ebpfprof.binary.elf import BadFileError
from ebpfprof.symbolize.dwarf import codes, entries
from ebpfprof.symbolize.dwarf.entries import Attributes, AttributeValue, number_of
from ebpfprof.symbolize.dwarf.functions import C_LANGUAGES
from ebpfprof.symbolize.dwarf.units import Unit, UnitCache
from ebpfprof.uprobes.planning.dwarf.instances import children_of

_MAX_REFERENCES = 32
_MAX_EXPRESSION_BYTES = 1 << 16
_FLOAT_ENCODINGS = (0x03, 0x04, 0x09, 0x0F)
_SIGNED_ENCODINGS = (0x05, 0x06)
_POINTERS = (0x0F, 0x10, 0x42)
_AGGREGATES = (0x01, codes.CLASS_TYPE, codes.STRUCTURE_TYPE, codes.UNION_TYPE)
_NOCALL = 3

_BASE_ADDRESSX, _STARTX_ENDX, _OFFSET_PAIR = 1, 2, 4
_BASE_ADDRESS, _START_END, _START_LENGTH = 6, 7, 8


class TypeKind(Enum):
    INTEGER = auto()  # or a pointer
    FLOAT = auto()
    AGGREGATE = auto()


class ParameterType(NamedTuple):
    kind: TypeKind = TypeKind.INTEGER
    size: int = 0  # 0 for a word, or if it is not known
    is_signed: bool = False


class Parameter(NamedTuple):
    type: ParameterType
    constant: int | None = None
    expression: bytes = b""  # valid wherever the instance's frame exists
    listed: tuple[tuple[int, int, bytes], ...] = ()  # expressions, each with its range of code


class Prototype(NamedTuple):
    parameters: list[Parameter]
    result: ParameterType
    frame_base: bytes
    is_variadic: bool
    is_c: bool
    has_own_convention: bool


def origins(units: UnitCache, unit: Unit, offset: int) -> list[tuple[Unit, int, Attributes]]:
    """An entry, followed by its abstract origins and specifications."""
    found: list[tuple[Unit, int, Attributes]] = []
    holder: Unit | None = unit
    while holder and len(found) < _MAX_REFERENCES:
        entry = holder.entry_at(offset)[1]
        found.append((holder, offset, entry))
        reference = entry.get(codes.ABSTRACT_ORIGIN) or entry.get(codes.SPECIFICATION)
        holder, offset = units.follow(holder, reference) if reference else (None, 0)
    return found


def prototype_of(units: UnitCache, unit: Unit, offset: int, frame: Attributes) -> Prototype:
    """`frame` is the entry of the function whose code holds this instance."""
    chain = origins(units, unit, offset)
    holder, declared, _ = next((e for e in chain if codes.ABSTRACT_ORIGIN not in e[2]), chain[-1])
    own: dict[tuple[object, int], Attributes] = {}
    for child in children_of(unit, offset, codes.FORMAL_PARAMETER):
        links = origins(units, unit, child)
        own[links[-1][0].sections, links[-1][1]] = links[0][2]
    parameters = [
        _parameter(
            unit,
            own.get((holder.sections, child), {}),
            _type_of(units, origins(units, holder, child)),
        )
        for child in children_of(holder, declared, codes.FORMAL_PARAMETER)
    ]
    base = frame.get(codes.FRAME_BASE)
    return Prototype(
        parameters,
        _type_of(units, chain),
        _block(unit, base) if base and base.meaning == entries.OTHER else b"",
        is_variadic=bool(children_of(holder, declared, codes.UNSPECIFIED_PARAMETERS)),
        is_c=number_of(holder.root, codes.LANGUAGE) in C_LANGUAGES,
        has_own_convention=any(number_of(e[2], codes.CALLING_CONVENTION) == _NOCALL for e in chain),
    )


def _type_of(units: UnitCache, chain: list[tuple[Unit, int, Attributes]]) -> ParameterType:
    unit, _, entry = next((each for each in chain if codes.TYPE in each[2]), chain[0])
    for _ in range(_MAX_REFERENCES):
        reference = entry.get(codes.TYPE)
        holder, offset = units.follow(unit, reference) if reference else (None, 0)
        if holder is None:
            break
        unit, (tag, entry) = holder, holder.entry_at(offset)
        size, encoding = number_of(entry, codes.BYTE_SIZE), number_of(entry, codes.ENCODING)
        if tag in _POINTERS:
            break
        if tag in _AGGREGATES:
            return ParameterType(TypeKind.AGGREGATE, size)
        if encoding:
            kind = TypeKind.FLOAT if encoding in _FLOAT_ENCODINGS else TypeKind.INTEGER
            return ParameterType(kind, size, encoding in _SIGNED_ENCODINGS)
    return ParameterType()


def _parameter(unit: Unit, entry: Attributes, declared: ParameterType) -> Parameter:
    constant, location = entry.get(codes.CONST_VALUE), entry.get(codes.LOCATION)
    if constant and constant.meaning == entries.CONSTANT:
        return Parameter(declared, constant.number)
    if location is None:
        return Parameter(declared)
    if location.meaning == entries.OTHER:
        return Parameter(declared, expression=_block(unit, location))
    if unit.encoding.version >= 5:
        return Parameter(declared, listed=tuple(_location_list(unit, location)))
    return Parameter(declared, listed=() if unit.skeleton else tuple(_pairs(unit, location.number)))


def _block(unit: Unit, value: AttributeValue) -> bytes:
    reader = unit.sections.reader("info", value.number)
    return reader.take(min(reader.uleb(), _MAX_EXPRESSION_BYTES))


def _pairs(unit: Unit, offset: int) -> Iterator[tuple[int, int, bytes]]:
    reader, base = unit.sections.reader("loc", offset), unit.base_address()
    size = unit.encoding.address_size
    while any(pair := (reader.number(size), reader.number(size))):
        if pair[0] in (-1, 0xFFFFFFFF):
            base = pair[1]
        else:
            yield base + pair[0], base + pair[1], reader.take(reader.number(2))


def _location_list(unit: Unit, location: AttributeValue) -> Iterator[tuple[int, int, bytes]]:
    # We do not know where a unit's lists start in a .dwp.
    if unit.sections.content("cu_index").size:
        return
    reader, size = unit.sections.reader("loclists", location.number), unit.encoding.address_size
    if location.meaning == entries.LIST_INDEX:
        table = unit.lists_base if unit.skeleton else number_of(unit.root, codes.LOCLISTS_BASE)
        reader.seek(table + location.number * unit.encoding.offset_size)
        reader.seek(table + reader.number(unit.encoding.offset_size))
    base = unit.base_address()
    while kind := reader.byte():
        if kind < _OFFSET_PAIR:
            start = unit.address_by_index(reader.uleb())
        elif kind == _OFFSET_PAIR:
            start = base + reader.uleb()
        elif _BASE_ADDRESS <= kind <= _START_LENGTH:
            start = reader.number(size)
        else:
            raise BadFileError(f"a location list has the unknown entry {kind:#x}")
        if kind in (_BASE_ADDRESS, _BASE_ADDRESSX):
            base = start
            continue
        if kind == _START_END:
            end = reader.number(size)
        elif kind == _STARTX_ENDX:
            end = unit.address_by_index(reader.uleb())
        else:
            end = (base if kind == _OFFSET_PAIR else start) + reader.uleb()
        yield start, end, reader.take(min(reader.uleb(), _MAX_EXPRESSION_BYTES))
