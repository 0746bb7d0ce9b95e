"""The function and the inlined calls at each address of a unit, and their names."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import SectionReader
from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.entries import Extent, number_of
from ebpfprof.symbolize.dwarf.ranges import AddressSet, covered
from ebpfprof.symbolize.dwarf.units import DwarfSections, Unit, UnitCache, line_number

MAX_INLINE_DEPTH: Final = 256


_MAX_REFERENCES: Final = 8
_MAX_SCOPES: Final = 32
C_LANGUAGES: Final = frozenset({0x01, 0x02, 0x0C, 0x1D, 0x2C})  # they have no named scopes


@mypyc_attr(acyclic=True)
class FunctionInstance:
    """An inlined call or, if it has no caller, a function's own code."""

    def __init__(self, offset: i64, extent: Extent, caller: "FunctionInstance | None") -> None:
        self.offset = offset
        self.origin = extent.origin
        self.file = extent.call_file
        self.line = extent.call_line
        self.caller = caller
        self.level: i64 = caller.level + 1 if caller else i64(0)


def innermost_calls(unit: Unit, wanted: AddressSet) -> list[FunctionInstance | None]:
    """The innermost instance at each address. Its `caller` leads outwards."""
    search = _InstanceSearch(unit, wanted)
    search.walk(skips=True)
    if search.missing and search.has_skipped:
        search.walk(skips=False)  # GCC puts lambdas and local classes inside their function
    return search.found


class _InstanceSearch:
    def __init__(self, unit: Unit, wanted: AddressSet) -> None:
        self.found: list[FunctionInstance | None] = [None] * len(wanted.addresses)
        self.missing = wanted.count
        self.has_skipped = False
        self._unit = unit
        self._wanted = wanted

    def walk(self, skips: bool) -> None:
        """With `skips`, skips the children of types and of functions that cover no address."""
        unit = self._unit
        reader = SectionReader(unit.info, unit.first_child)
        depth: i64 = 1
        call: FunctionInstance | None = None  # the instance being read
        call_depth: i64 = 0
        enclosing: list[tuple[FunctionInstance | None, int]] = []
        while depth > 0 and (self.missing or call) and reader.position() < unit.end:
            offset = reader.position()
            code = reader.uleb()
            if code == 0:
                depth -= 1
                if depth == call_depth and enclosing:
                    call, call_depth = enclosing.pop()
                continue
            abbreviation = unit.abbreviations.of(code)
            tag = abbreviation.tag
            inner: FunctionInstance | None = None
            is_call = tag == codes.SUBPROGRAM or (
                tag == codes.INLINED_SUBROUTINE and call is not None
            )
            if is_call and abbreviation.has_code:
                extent = abbreviation.read_extent(reader)
                sibling = extent.sibling
                inner = self._claim(offset, extent, None if tag == codes.SUBPROGRAM else call)
            else:
                sibling = abbreviation.skip(reader)
            if not abbreviation.has_children:
                continue
            if inner:
                enclosing.append((call, call_depth))
                call, call_depth = inner, depth
            elif skips and unit.start + sibling >= reader.position() and _may_skip(tag, call):
                reader.seek(unit.start + sibling)
                self.has_skipped = True
                continue
            depth += 1

    def _claim(
        self, offset: i64, extent: Extent, caller: FunctionInstance | None
    ) -> FunctionInstance | None:
        """Moves the caller's addresses that the DIE covers to a new instance."""
        if caller and caller.level >= MAX_INLINE_DEPTH:
            return None
        call: FunctionInstance | None = None
        for index in covered(self._unit, extent, self._wanted):
            if self.found[index] is caller:
                call = call or FunctionInstance(offset, extent, caller)
                self.found[index] = call
                if caller is None:
                    self.missing -= 1
        return call


def _may_skip(tag: i64, call: FunctionInstance | None) -> bool:
    if call:  # any kind of block may contain inlined calls
        return tag == codes.INLINED_SUBROUTINE
    return tag not in (codes.NAMESPACE, codes.MODULE)


@mypyc_attr(acyclic=True)
class Declaration:
    """A function's name is `symbol` demangled, followed by `path`. Either may be empty."""

    def __init__(self, symbol: str, path: list[str], line: i64) -> None:
        self.symbol = symbol
        self.path = path
        self.line = line_number(line)


class Declarations:
    """Reads a function's name and first line, which may be spread over several DIEs."""

    def __init__(self, units: UnitCache) -> None:
        self._units = units
        self._cache: dict[tuple[DwarfSections, int, bool], Declaration] = {}

    def of(self, unit: Unit, call: FunctionInstance, with_name: bool) -> Declaration:
        is_c = number_of(unit.root, codes.LANGUAGE) in C_LANGUAGES
        target: Unit | None = unit
        offset = call.offset
        if call.caller and call.origin:  # all inlined calls of a function share it
            target, offset = self._units.follow(unit, call.origin)
        if target is None:
            return Declaration("", [], 0)
        key = (target.sections, int(offset), with_name)
        found = self._cache.get(key)
        if found is None:
            found = self._read(target, offset, with_name, 0 if is_c else _MAX_SCOPES)
            size = len(found.symbol) + sum([len(part) for part in found.path])
            unit.sections.parse_budget.keep(size)
            self._cache[key] = found
        return found

    def _read(self, unit: Unit, offset: i64, with_name: bool, scopes: i64) -> Declaration:
        name = ""
        line: i64 = 0
        for _ in range(_MAX_REFERENCES):
            tag, entry = unit.entry_at(offset)
            line = line or number_of(entry, codes.DECL_LINE)
            if line and not with_name:
                return Declaration("", [], line)
            if with_name:
                # In C, a linkage name is an assembler alias such as __GI_memcpy.
                symbol = unit.text(entry.get(codes.LINKAGE_NAME)) if _is_function(tag) else ""
                if symbol.startswith(("_Z", "_R")):
                    return Declaration(symbol, [], line or self._read(unit, offset, False, 0).line)
                name = name or unit.text(entry.get(codes.NAME))
            reference = entry.get(codes.ABSTRACT_ORIGIN) or entry.get(codes.SPECIFICATION)
            if reference is None:
                if not name and (not with_name or _is_function(tag)):
                    return Declaration("", [], line)
                name = name or ("(anonymous namespace)" if tag == codes.NAMESPACE else "'unnamed'")
                return self._qualified(unit, offset, name, line, scopes)
            target, offset = self._units.follow(unit, reference)
            if target is None:
                return Declaration("", [name] if name else [], line)
            unit = target
        raise BadFileError("entries refer to each other in a cycle")

    def _qualified(self, unit: Unit, offset: i64, name: str, line: i64, scopes: i64) -> Declaration:
        """Builds a name from its scopes, since GCC omits internal functions' linkage names."""
        may_have_scope = scopes > 0 and number_of(unit.root, codes.LANGUAGE) not in C_LANGUAGES
        scope = self._units.scopes(unit).around(offset) if may_have_scope else i64(0)
        if not scope:
            return Declaration("", [name], line)
        outer = self._read(unit, scope, True, scopes - 1)
        if name.startswith("operator()") and outer.path[-1:] == ["'unnamed'"]:
            outer.path[-1] = "'lambda'"
        return Declaration(outer.symbol, [*outer.path, name], line)


def _is_function(tag: i64) -> bool:
    return tag in (codes.SUBPROGRAM, codes.INLINED_SUBROUTINE)
