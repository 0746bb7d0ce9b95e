"""Makes the sites of one process's Lua frames. A frame's name depends on its caller."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.events import Sample
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.listing.lister import FrameLister
from ebpfprof.runtimes.listing.lists import CODE, FRAME_BYTES, HASH, POSITION, field
from ebpfprof.runtimes.listing.names import UNNAMED
from ebpfprof.runtimes.listing.reader import Code, Memory
from ebpfprof.runtimes.luajit.blocked_threads import FUNCTION_CODE, FUNCTION_KIND
from ebpfprof.runtimes.luajit.prototypes import HEAD_BYTES, Prototype, find_prototype
from ebpfprof.runtimes.luajit.reader import LuaReader
from ebpfprof.runtimes.luajit.traces import InlinedCall, Trace
from ebpfprof.unwind.sites import Site

_INLINED_CALLS: Final = Code(Function("[inlined calls]", ""))
_KEY_MASK: Final = (1 << 56) - 1  # keeps a product within a machine word
_MAX_TRACE_SITES: Final = 1 << 14
_MAX_KNOWN: Final = 4096


class LuaNames:
    def __init__(self, lister: FrameLister, reader: LuaReader) -> None:
        self._lister = lister
        self._reader = reader
        self._names = lister.file.names
        self._in_traces: IntMap[list[Site]] = IntMap()
        self._prototypes: dict[int, Prototype] = {}  # by address

    def site(self, sample: Sample, listed: bytes, offset: i64) -> Site:
        """The site of the frame at this offset of the list. It may be `HIDDEN`."""
        key = _key(listed, offset)
        site = self._names.sites.get(key)
        if site is not None:
            return site
        code, position = self._code(sample, listed, offset), int(field(listed, offset + POSITION))
        called_as = self._called_as(sample, listed, offset)
        if code is None or called_as is None:
            return self._site_of(code, position, "")
        lines = _lines(code, position, called_as)
        return self._names.add_site(key, lines, self._lister.context)

    def sites_in_trace(
        self, sample: Sample, listed: bytes, offset: i64, trace: Trace, pc: int, is_calling: bool
    ) -> list[Site]:
        """The sites of the inlined calls, and then of their caller, which is at this offset."""
        number = trace.snapshot_number(pc, self._reader.build.code_unit)
        key = _key(listed, offset) + i64(trace.key) + i64(2 * number + int(is_calling))
        sites = self._in_traces.get(key)
        if sites is None:
            if self._in_traces.count >= _MAX_TRACE_SITES:
                self._in_traces = IntMap()
            sites = self._name_snapshot(sample, listed, offset, trace, number, is_calling)
            self._in_traces.put(key, sites)
        return sites

    def _name_snapshot(
        self,
        sample: Sample,
        listed: bytes,
        offset: i64,
        trace: Trace,
        number: int,
        is_calling: bool,
    ) -> list[Site]:
        calls, has_tail_call, has_gap = trace.certain_calls(number)
        on_stack, live = self._code(sample, listed, offset), self._lister.memory()
        called_as = self._called_as(sample, listed, offset) or ""
        is_same = isinstance(on_stack, Prototype) and on_stack.position_of(calls[-1].pc) != 0
        if not (is_same or has_tail_call):  # the trace has just moved the base
            return [self.site(sample, listed, offset)]
        sites: list[Site] = []
        shown: set[int] = set()  # prototypes
        is_alive = (is_calling or len(calls) > int(is_same)) and trace.exists_in(live)
        for call in reversed(calls):
            code = on_stack if is_same and not sites else self._inlined(call, live, is_alive)
            position = code.position_of(call.pc) if isinstance(code, Prototype) else 0
            sites.append(self._site_of(code, position, called_as if sites or is_same else ""))
            called_as = code.callee_name(position, live) if isinstance(code, Prototype) else ""
            if isinstance(code, Prototype):
                shown.add(code.address)
        if has_gap or (is_calling and _may_inline_others(trace, shown, live, is_alive)):
            sites.append(self._site_of(_INLINED_CALLS, 0, ""))
        return sites[::-1]

    def _inlined(self, call: InlinedCall, live: Memory, is_alive: bool) -> Code | None:
        """As long as a trace exists, so do the functions that it has inlined."""
        if is_alive:
            kind = live.number(call.function + FUNCTION_KIND, 1) if call.function else 0
            if kind:
                return self._reader.builtin(kind)
            if found := find_prototype(live, call.pc):
                return self._known(found)
        for known in self._prototypes.values():
            if known.position_of(call.pc):
                return known
        return None

    def _called_as(self, sample: Sample, listed: bytes, offset: i64) -> str | None:
        """None if the caller cannot be read yet."""
        at = offset + FRAME_BYTES
        if at + FRAME_BYTES > len(listed) or not field(listed, at + CODE):
            return ""
        caller = self._code(sample, listed, at)
        if isinstance(caller, Prototype):
            return caller.callee_name(int(field(listed, at + POSITION)), self._lister.memory())
        return None if caller is None else ""

    def _code(self, sample: Sample, listed: bytes, offset: i64) -> Code | None:
        code = self._lister.code(sample, listed, offset)
        return self._known(code) if isinstance(code, Prototype) else code

    def _known(self, prototype: Prototype) -> Prototype:
        if len(self._prototypes) >= _MAX_KNOWN:
            self._prototypes.clear()
        self._prototypes[prototype.address] = prototype
        return prototype

    def _site_of(self, code: Code | None, position: int, called_as: str) -> Site:
        lines = [Line(UNNAMED, 0)] if code is None else _lines(code, position, called_as)
        return self._names.add_site(0, lines, self._lister.context)


def _may_inline_others(trace: Trace, shown: set[int], live: Memory, is_alive: bool) -> bool:
    """A call that starts and ends between two snapshots is in neither of them."""
    for address, is_prototype in trace.callees():
        if is_prototype:
            if address not in shown:
                return True
        elif not is_alive:
            return True
        elif live.number(address + FUNCTION_KIND, 1):
            continue  # a built-in function
        elif live.word(address + FUNCTION_CODE) - HEAD_BYTES not in shown:
            return True
    return False


def _lines(code: Code, position: int, called_as: str) -> list[Line]:
    return [code.line(position, called_as)] if isinstance(code, Prototype) else code.lines_at(0)


def _key(listed: bytes, offset: i64) -> i64:
    """Identifies a frame together with its caller."""
    key = field(listed, offset + HASH) + field(listed, offset + POSITION)
    caller = offset + FRAME_BYTES
    if caller + FRAME_BYTES <= len(listed):
        mixed = field(listed, caller + HASH) + (field(listed, caller + POSITION) % (1 << 24) << 24)
        key += 3 * (mixed & _KEY_MASK)
    return key
