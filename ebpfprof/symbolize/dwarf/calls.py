"""The function, and the calls inlined into it, at each address of a unit."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf import codes
from ebpfprof.symbolize.dwarf.abbreviations import Entry
from ebpfprof.symbolize.dwarf.ranges import Wanted, covered
from ebpfprof.symbolize.dwarf.reader import Reader
from ebpfprof.symbolize.dwarf.unit import Unit, number_of

MAX_INLINE_DEPTH: Final = 256


class Call:
    """An inlined call, or with no caller, a function's own code."""

    def __init__(self, offset: i64, entry: Entry, caller: "Call | None") -> None:
        self.offset = offset
        self.origin = entry.get(codes.ABSTRACT_ORIGIN)
        self.file = number_of(entry, codes.CALL_FILE)
        self.line = number_of(entry, codes.CALL_LINE)
        self.caller = caller
        self.level: i64 = caller.level + 1 if caller else 0


def innermost_calls(unit: Unit, wanted: Wanted) -> list[Call | None]:
    search = _Search(unit, wanted)
    search.walk(leaps=True)
    if search.missing and search.has_leapt:
        search.walk(leaps=False)  # GCC puts lambdas and local classes inside their function
    return search.found


class _Search:
    def __init__(self, unit: Unit, wanted: Wanted) -> None:
        self.found: list[Call | None] = [None] * len(wanted.addresses)
        self.missing = wanted.count
        self.has_leapt = False
        self._unit = unit
        self._wanted = wanted

    def walk(self, leaps: bool) -> None:
        """With `leaps`, passes over the children of types and of functions that are not wanted."""
        unit = self._unit
        reader = Reader(unit.info, unit.first_child)
        depth: i64 = 1
        call: Call | None = None  # that we are inside
        call_depth: i64 = 0
        around: list[tuple[Call | None, int]] = []
        while depth > 0 and (self.missing or call) and reader.position() < unit.end:
            offset = reader.position()
            code = reader.uleb()
            if code == 0:
                depth -= 1
                if depth == call_depth and around:
                    call, call_depth = around.pop()
                continue
            abbreviation = unit.abbreviations.of(code)
            tag = abbreviation.tag
            inner: Call | None = None
            is_call = tag == codes.SUBPROGRAM or (
                tag == codes.INLINED_SUBROUTINE and call is not None
            )
            if is_call and abbreviation.has_code:
                entry = abbreviation.read(reader)
                sibling = number_of(entry, codes.SIBLING)
                inner = self._claim(offset, entry, None if tag == codes.SUBPROGRAM else call)
            else:
                sibling = abbreviation.skip(reader)
            if not abbreviation.has_children:
                continue
            if inner:
                around.append((call, call_depth))
                call, call_depth = inner, depth
            elif leaps and unit.start + sibling >= reader.position() and _may_leap(tag, call):
                reader.seek(unit.start + sibling)
                self.has_leapt = True
                continue
            depth += 1

    def _claim(self, offset: i64, entry: Entry, caller: Call | None) -> Call | None:
        """Takes those of the caller's addresses that the entry covers."""
        if caller and caller.level >= MAX_INLINE_DEPTH:
            return None
        call: Call | None = None
        for index in covered(self._unit, entry, self._wanted):
            if self.found[index] is caller:
                call = self.found[index] = call or Call(offset, entry, caller)
                if caller is None:
                    self.missing -= 1
        return call


def _may_leap(tag: i64, call: Call | None) -> bool:
    if call:  # any kind of block may hold inlined calls
        return tag == codes.INLINED_SUBROUTINE
    return tag not in (codes.NAMESPACE, codes.MODULE)
