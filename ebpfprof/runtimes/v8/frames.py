"""Finds the function, the line and the rule of each frame of JavaScript or WebAssembly."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.events import MAX_TIME_NS, Sample
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64, read_i32_le, read_i64_le
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.listing.lister import FrameLister
from ebpfprof.runtimes.listing.lists import (
    ADDRESS,
    CODE,
    DETAILS,
    FRAME_BYTES,
    HASH,
    HEAD_BYTES,
    POSITION,
    field,
)
from ebpfprof.runtimes.v8.code import LEAD_BYTES, Code, CodeSpace
from ebpfprof.runtimes.v8.functions import Functions, JsFunction
from ebpfprof.runtimes.v8.heap import ADDRESS_MASK, Heap, HeapError, HeapObject
from ebpfprof.runtimes.v8.layout import Layout
from ebpfprof.runtimes.v8.perf_maps import PATH
from ebpfprof.runtimes.v8.rules import CONTEXT_SLOT, FUNCTION_SLOT, Rules
from ebpfprof.runtimes.v8.wasm import WRAPPER, WasmModules
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor
from ebpfprof.unwind.sites import Site

# How long code is taken to be unchanged. It is freed only by a full collection after its last use.
TRUST_NS: Final = 100_000_000

_MAX_CACHE_BYTES: Final = 32 << 20
_SITE_BYTES: Final = 400
_MAX_MISSES: Final = 4096
_PC_MASK: Final = (1 << 28) - 1  # of the PC in a listed frame's position
_X86_REGISTERS: Final = (0, 2, 1, 3, 7, 6, 4, 5)  # DWARF's numbers, by the CPU's
_REGEXP_SLOTS: Final = 40  # its arguments, and its caller's frame
_REGEXP_ATTEMPTS: Final = 20
_REGEXP: Final = Function("RegExp", "RegExp")
_STUB: Final = Function("(V8 stub)", "(V8 stub)")


class _CodeSite:
    def __init__(self, code: Code, site: Site, instructions: i64) -> None:
        self.code = code
        self.site = site
        self.instructions = instructions  # the 4 bytes before the PC


class Frames:
    """Those of one process. Its methods raise HeapError for a frame that they cannot name."""

    def __init__(
        self, lister: FrameLister, layout: Layout, rules: Rules, bytecode_sizes: bytes
    ) -> None:
        self._lister = lister
        self._context: RuntimeContext = lister.context
        self._layout = layout
        self._rules = rules
        self._heap = Heap(lister.context, lister.pid, layout)
        self.functions = Functions(self._heap)
        self._codes = CodeSpace(self._heap, self.functions, bytecode_sizes)
        self._wasm = WasmModules(self._heap)
        self._sites: IntMap[_CodeSite] = IntMap()  # by PC, and whether it was interrupted
        self._site_count: i64 = 0
        self._misses: dict[int, int] = {}  # until when not to search for a PC again
        self.slots_rule = rules.reading(
            [CONTEXT_SLOT, FUNCTION_SLOT, layout.bytecode_slot, layout.offset_slot]
        )
        import_rule = rules.reading([CONTEXT_SLOT])
        self._wasm_import = self._context.make_site(PATH, [Line(WRAPPER, 0)], import_rule)
        self.is_stub = False  # about the last result of `compiled_site`
        self._sample: Sample | None = None
        self._listed = b""

    def frame_pointer(self, cursor: FrameCursor) -> i64:
        """0 if it is not known."""
        registers, number = cursor.registers, self._rules.frame_pointer
        return registers.values[number] & ADDRESS_MASK if registers.has(number) else i64(0)

    def is_interpreted(self, cursor: FrameCursor, frame: i64) -> bool:
        """No other frame has a context, a function, an array and a small integer in these slots."""
        layout = self._layout
        return (
            cursor.sp <= frame + layout.offset_slot
            and (offset := _slot(cursor, frame + layout.offset_slot)) & 0xFFFFFFFF == 0
            and offset >> 32 >= layout.bytecode_start - 2
            and _slot(cursor, frame + CONTEXT_SLOT)
            & _slot(cursor, frame + FUNCTION_SLOT)
            & _slot(cursor, frame + layout.bytecode_slot)
            & 1
            == 1
        )

    def interpreted_site(self, cursor: FrameCursor, frame: i64, is_running: bool) -> Site | None:
        """None if it is a builtin's frame after all. `is_running`: its callee is the leaf."""
        layout, listed = self._layout, self._listed_at(cursor.sample, frame)
        key = field(self._listed, listed + HASH) if listed else i64(0)
        function = self.functions.by_key.get(key)
        bytecode = _slot(cursor, frame + layout.bytecode_slot)
        if function is None or function.positions is None:
            shared = self._shared_of(cursor, frame, listed)
            if not listed and self.functions.bytecode_of(shared).address + 1 != bytecode:
                raise HeapError
            function = self._function_of(cursor, shared, listed)
            if function.script is None:
                return None
            if function.positions is None:
                self.functions.read_positions(function, self.functions.bytecode_of(shared))
        base = i64(layout.bytecode_start - 1)
        offset = (_slot(cursor, frame + layout.offset_slot) >> 32) - base
        # The frame has the offset of the last call. A bytecode's handler keeps it in a register.
        if is_running and self._register(cursor, layout.bytecode_register) == bytecode:
            current = self._register(cursor, layout.offset_register) - base
            offset = current if 0 <= current < function.bytecode_length else offset
        offset = min(offset, function.bytecode_length)
        site = function.sites.get(offset + 1) if function.sites else None
        if site is None:
            site = self._make_site([function.bytecode_line(offset)], self.slots_rule)
            sites = function.sites = function.sites or IntMap()
            sites.put(offset + 1, site)
        return site

    def compiled_site(self, cursor: FrameCursor, frame: i64) -> Site:
        key = 2 * cursor.pc + i64(cursor.is_interrupted)
        known = self._sites.get(key)
        if known is not None and self._is_current(known, cursor, frame):
            self.is_stub = known.code.stub is _STUB
            return known.site
        self.is_stub = False
        if self._is_wasm_import(cursor, frame):
            return self._wasm_import
        address = int(cursor.pc if cursor.is_interrupted else cursor.pc - 1)
        code = self._codes.known_at(address)
        entry: _CodeSite | None = None
        if code is not None and (known is None or known.code is not code):
            with suppress(HeapError):
                entry = self._site_in(code, cursor, frame)
        if entry is None or not self._is_current(entry, cursor, frame):
            entry = self._site_in(self._read_code(cursor, frame, address), cursor, frame)
            if not self._is_current(entry, cursor, frame):
                raise HeapError
        if entry.code.attempts_left:
            cursor.repeatable_until = 0
        else:
            self._sites.put(key, entry)
        self.is_stub = entry.code.stub is _STUB
        return entry.site

    def listed_function(self, cursor: FrameCursor, frame: i64) -> JsFunction:
        """For a frame whose code is gone."""
        listed = self._listed_at(cursor.sample, frame)
        if not listed:
            raise HeapError
        known = self.functions.by_key.get(field(self._listed, listed + HASH))
        return known or self._function_of(cursor, self._shared_of(cursor, frame, listed), listed)

    def _is_wasm_import(self, cursor: FrameCursor, frame: i64) -> bool:
        """The code that calls an import belongs to no module."""
        if _slot(cursor, frame + CONTEXT_SLOT) != self._layout.wasm_import_marker:
            return False
        if not cursor.is_interrupted:
            return True
        rule = self._rules.in_function(self.read, 0, cursor.pc)
        return rule.is_frame_record

    def _listed_at(self, sample: Sample, frame: i64) -> i64:
        """The frame's offset in BPF's list, or 0."""
        if sample is not self._sample:
            self._sample, self._listed = sample, self._lister.frames_of(sample)
        listed = self._listed
        low: i64 = 0
        high: i64 = max(len(listed) - HEAD_BYTES, 0) // FRAME_BYTES
        while low < high:
            middle = (low + high) >> 1
            at = HEAD_BYTES + FRAME_BYTES * middle
            address = field(listed, at + ADDRESS)
            if address == frame:
                return at
            if address < frame:
                low = middle + 1
            else:
                high = middle
        return 0

    def _is_current(self, known: _CodeSite, cursor: FrameCursor, frame: i64) -> bool:
        """Whether the code was at this address at the time of the sample."""
        code, sample = known.code, cursor.sample
        if code.is_stale:
            return False
        function, listed = code.function, self._listed_at(sample, frame)
        if function is not None and self._listed:
            if cursor.callee is None:
                position = field(self._listed, DETAILS)
            else:
                position = field(self._listed, listed + POSITION) if listed else i64(0)
            has_bytes = position >> 32 == cursor.pc & _PC_MASK and not code.is_erased
            if has_bytes and position & 0xFFFFFFFF != known.instructions:
                return False
            is_own = listed != 0 and field(self._listed, listed + HASH) == function.key
            if is_own and has_bytes:
                return True
            if listed and not (is_own or cursor.is_interrupted):  # a leaf may have no frame
                return False
        return self._is_unchanged(code, sample)

    def _is_unchanged(self, code: Code, sample: Sample) -> bool:
        if sample.time > code.trusted_until:
            if self._context.reread(self._lister.pid, code.spans) != code.content:
                return False
            code.trusted_until = min(sample.time, MAX_TIME_NS) + TRUST_NS
        return True

    def _read_code(self, cursor: FrameCursor, frame: i64, address: int) -> Code:
        time = int(min(cursor.sample.time, MAX_TIME_NS))
        if time < self._misses.get(address, 0):
            raise HeapError
        code: Code | None = None
        is_wasm = _slot(cursor, frame + CONTEXT_SLOT) == self._layout.wasm_marker
        with suppress(HeapError):
            if is_wasm:
                code = self._wasm.code_at(address, _slot(cursor, frame + FUNCTION_SLOT))
        with suppress(HeapError):
            code = code or self._codes.read_at(address)
        code = code or (None if is_wasm else self._wasm.code_at(address, 0))
        if code is None:
            if len(self._misses) == _MAX_MISSES:
                self._misses.clear()
            self._misses[address] = time + TRUST_NS
            raise HeapError
        if header := code.header:
            self._name(code, header, cursor, frame)
        code.trusted_until = time + TRUST_NS
        self._codes.add(code)
        return code

    def _name(self, code: Code, header: HeapObject, cursor: FrameCursor, frame: i64) -> None:
        kind, baseline = self._codes.kind_of(header), self._layout.baseline_kind
        if kind > baseline and self._codes.has_inlinings(header):
            self._codes.name_optimized(code, header, cursor.sample.thread.tid)
        elif kind > baseline:
            if self._rule_in(code, cursor) is not self._rules.frame_record:
                raise HeapError
            self._codes.set_function(code, header, self.listed_function(cursor, frame))
        elif kind == baseline:
            self._codes.name_baseline(code, header, self._owner_of(header, cursor, frame))
        else:
            code.is_regexp = kind == self._layout.regexp_kind
            code.stub = _REGEXP if code.is_regexp else _STUB
            code.attempts_left = _REGEXP_ATTEMPTS if code.is_regexp else 0

    def _owner_of(self, baseline: HeapObject, cursor: FrameCursor, frame: i64) -> JsFunction:
        """Baseline code leads only to its bytecode, so a function from the frame is checked."""
        functions, bytecode = self.functions, self.functions.bytecode_in(baseline)
        listed = self._listed_at(cursor.sample, frame)
        with suppress(HeapError):
            shared = self._shared_of(cursor, frame, listed)
            if functions.bytecode_of(shared).address == bytecode.address:
                return functions.function_of(shared, cursor.sample.thread.tid)
        # In the prologue, the function is still in its register.
        shared = functions.shared_of(self._register(cursor, self._layout.function_register))
        if functions.bytecode_of(shared).address != bytecode.address:
            raise HeapError
        return functions.function_of(shared, cursor.sample.thread.tid)

    def _shared_of(self, cursor: FrameCursor, frame: i64, listed: i64) -> HeapObject:
        """Without BPF's list, as for a blocked thread, the closure is read now."""
        if listed:
            return self.functions.shared_at(field(self._listed, listed + CODE))
        return self.functions.shared_of(_slot(cursor, frame + FUNCTION_SLOT))

    def _function_of(self, cursor: FrameCursor, shared: HeapObject, listed: i64) -> JsFunction:
        function = self.functions.function_of(shared, cursor.sample.thread.tid)
        if listed and function.script and function.key != field(self._listed, listed + HASH):
            raise HeapError
        return function

    def _rule_in(self, code: Code, cursor: FrameCursor) -> Rule:
        pc, start, rules = int(cursor.pc), int(code.start), self._rules
        if not cursor.is_interrupted:
            return rules.frame_record
        if code.header is None:
            return rules.in_function(self.read, start, pc)
        if code.is_regexp:
            return rules.in_regexp(code.read, start, pc)
        return (
            rules.in_stub(code.read, pc) if code.stub else rules.in_function(code.read, start, pc)
        )

    def _site_in(self, code: Code, cursor: FrameCursor, frame: i64) -> _CodeSite:
        pc, start, rule = int(cursor.pc), int(code.start), self._rule_in(code, cursor)
        if (header := code.header) and code.attempts_left and rule.is_frame_record:
            self._find_pattern(code, header, cursor, frame)
        if function := code.function:
            lines = code.lines(function, pc - start - (not cursor.is_interrupted))
            before = i64(read_i32_le(code.instructions, pc - start + LEAD_BYTES - 4)) & 0xFFFFFFFF
            return _CodeSite(code, self._make_site(lines, rule), before)
        return _CodeSite(code, self._make_site([Line(code.stub or _STUB, 0)], rule), 0)

    def _find_pattern(
        self, code: Code, header: HeapObject, cursor: FrameCursor, frame: i64
    ) -> None:
        """The code does not lead to its regular expression, but the stack does."""
        code.attempts_left -= 1
        for slot in range(i64(_REGEXP_SLOTS)):
            if pattern := self._codes.pattern_of(header, _slot(cursor, frame + 16 + 8 * slot)):
                code.stub = Function(f"RegExp: {pattern}", f"RegExp: {pattern}")
                code.attempts_left = 0
                return

    def _make_site(self, lines: list[Line], rule: Rule) -> Site:
        self._site_count += 1
        size = int(self._site_count) * _SITE_BYTES + self._codes.size + self.functions.size
        if size > _MAX_CACHE_BYTES:
            self._sites, self._site_count = IntMap(), 0
            self._codes.clear()
            self.functions.clear()
        return self._context.make_site(PATH, lines, rule)

    def _register(self, cursor: FrameCursor, number: int) -> i64:
        """At the sample. It takes V8's number."""
        sample = cursor.sample
        if sample.machine == X86_64.elf_machine and 0 <= number < len(_X86_REGISTERS):
            number = _X86_REGISTERS[number]
        if not 0 <= number < len(sample.registers) // 8:
            return 0
        return read_i64_le(sample.registers, 8 * number) & ADDRESS_MASK

    def read(self, address: int, size: int) -> bytes:
        return self._context.read(self._lister.pid, address, size)


def _slot(cursor: FrameCursor, address: i64) -> i64:
    """0 if the copy does not have it."""
    return cursor.stack.word(address) & (1 << 60) - 1 if cursor.stack.has_word(address) else i64(0)
