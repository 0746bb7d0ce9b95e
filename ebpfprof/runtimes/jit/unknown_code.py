"""Unwinds generated code that no table or file describes.

The stack is never searched for a likely caller, because old return addresses look the same as
the true one. A rule comes from the instructions, or from a frame record that hides no caller.
"""

# Compiled with mypyc.

from typing import TYPE_CHECKING, Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.instructions import decoder_for
from ebpfprof.events import MAX_TIME_NS, SPAN
from ebpfprof.native import i64
from ebpfprof.runtimes.context import RuntimeContext, is_readable
from ebpfprof.unwind.entry_stubs import rule_by_entry_stub
from ebpfprof.unwind.frame import ADDRESS_LIMIT
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule, frame_pointer_rule, guessed_rule
from ebpfprof.unwind.runtime import FrameCursor

if TYPE_CHECKING:
    from ebpfprof.unwind.analysis import FrameAnalyzer

UNCLEAR: Final = ending_rule(Outcome.CODE_UNCLEAR)

_PAGE_BYTES: Final = 4096
_MAX_PAGES: Final = 256
_MAX_ADDRESSES: Final = 16384
_COMPARED_BEFORE: Final = 16  # the bytes around an address that show whether it has new code
_COMPARED_AFTER: Final = 48
_MAX_FRAME_BYTES: Final = 16 << 10

# A large JIT has a new address in nearly every sample, so the steps of analysis are rationed.
_MAX_SAVED_STEPS: Final = 1_000_000
_NS_PER_STEP: Final = 30_000

# What lies on the stack between SP and a frame record.
_NO_CODE_POINTER: Final = 0
_GENERATED_CODE_POINTER: Final = 1
_POSSIBLE_NATIVE_CALLER: Final = 2


class _AnalyzedAddress:
    def __init__(self, code: bytes, rule: Rule | None, valid_from: int, valid_until: int) -> None:
        self.code = code
        self.rule = rule
        self.valid_from = valid_from
        self.valid_until = valid_until


class UnknownCode:
    """One process's rules. Any runtime can return `rule_at` from its `rule_for`."""

    def __init__(self, context: RuntimeContext, pid: int) -> None:
        self._context = context
        self._pid = pid
        self._analyzed: dict[int, _AnalyzedAddress] = {}
        # These are valid for the samples up to `_read_at`.
        self._pages: dict[int, bytes] = {}
        self._analyzer: FrameAnalyzer | None = None
        self._read_at = -1
        self._busy_until = 0  # when the steps that have been spent will have been earned

    def rule_at(self, cursor: FrameCursor) -> Rule:
        """UNCLEAR if the caller is not known. The frame is not repeatable."""
        arch = BY_ELF_MACHINE[cursor.sample.machine]
        by_record = frame_pointer_rule(arch, cursor.pc & arch.instruction_set_mask)
        hidden = _hidden_by(by_record, arch, cursor)
        if hidden == _NO_CODE_POINTER:
            return by_record
        by_code = self._from_instructions(arch, cursor) if "code" in cursor.sites.methods else None
        return by_code or (by_record if hidden == _GENERATED_CODE_POINTER else UNCLEAR)

    def _from_instructions(self, arch: Arch, cursor: FrameCursor) -> Rule | None:
        pc, time = int(cursor.pc), min(int(cursor.sample.time), MAX_TIME_NS)
        key = 2 * pc + cursor.is_interrupted
        known = self._analyzed.get(key)
        if known is None or time > known.valid_until:
            code = self._code_around(pc, time)
            if known is not None and code in (b"", known.code):  # the process may have ended
                known.valid_until = self._read_at
            elif not code or self._busy_until > time + _MAX_SAVED_STEPS * _NS_PER_STEP:
                return None
            else:
                # Samples from before a change was seen may be of the old code or of the new.
                valid_from = 0 if known is None else self._read_at
                rule = self._analyze(arch, cursor, time)
                known = _AnalyzedAddress(code, rule, valid_from, self._read_at)
                if len(self._analyzed) == _MAX_ADDRESSES:
                    self._analyzed.clear()
                self._analyzed[key] = known
        return known.rule if time >= known.valid_from else None

    def _code_around(self, pc: int, time: int) -> bytes:
        if time > self._read_at:
            self._read_at = max(time, self._context.clock())
            self._pages, self._analyzer = {}, None
        offset = pc % _PAGE_BYTES
        return self._page(pc - offset)[max(0, offset - _COMPARED_BEFORE) : offset + _COMPARED_AFTER]

    def _analyze(self, arch: Arch, cursor: FrameCursor, time: int) -> Rule | None:
        pc, is_interrupted = int(cursor.pc), cursor.is_interrupted
        if not (is_interrupted or arch.follows_call(self._read, pc)):
            return None
        analyzer = self._analyzer = self._analyzer or self._new_analyzer(arch)
        if analyzer is None:
            return None
        self._context.report_read()
        steps, rule = analyzer.steps, None
        if layout := analyzer.layout_at(pc, is_interrupted):
            rule = None if layout.is_root else guessed_rule("code", layout, arch)
        elif (change := analyzer.sp_change_until_jump(pc, is_interrupted)) is not None:
            cache, space, stack = cursor.rule_cache, cursor.space, cursor.stack
            rule = rule_by_entry_stub(cache, arch, space, stack, cursor.sp, change)
        self._busy_until = max(self._busy_until, time) + (analyzer.steps - steps) * _NS_PER_STEP
        return rule

    def _new_analyzer(self, arch: Arch) -> "FrameAnalyzer | None":
        from ebpfprof.unwind import analysis  # noqa: PLC0415 - rarely needed

        decoder = decoder_for(arch)
        return analysis.FrameAnalyzer(decoder, self._read, lambda at: None) if decoder else None

    def _read(self, address: int, size: int) -> bytes:
        offset = address % _PAGE_BYTES
        code = self._page(address - offset)[offset : offset + size]
        if 0 < len(code) < size:
            code += self._read(address + len(code), size - len(code))
        return code

    def _page(self, start: int) -> bytes:
        page = self._pages.get(start)
        if page is None:
            if len(self._pages) == _MAX_PAGES:
                self._pages = {}
            page = b""
            if is_readable(start, _PAGE_BYTES):
                page = self._context.reread(self._pid, SPAN.pack(start, _PAGE_BYTES))
            self._pages[start] = page
        return page


def may_skip_native_caller(rule: Rule, cursor: FrameCursor) -> bool:
    """For a rule that assumes a frame record."""
    arch = BY_ELF_MACHINE[cursor.sample.machine]
    return _hidden_by(rule, arch, cursor) == _POSSIBLE_NATIVE_CALLER


def _hidden_by(rule: Rule, arch: Arch, cursor: FrameCursor) -> int:
    """If the record belongs to a caller, then the frame's own return address lies under it."""
    registers, stack = cursor.registers, cursor.stack
    record = registers.values[rule.base] if registers.has(rule.base) else i64(0)
    is_near = 0 < cursor.sp <= record < ADDRESS_LIMIT and record - cursor.sp <= _MAX_FRAME_BYTES
    if not is_near or "fp" not in cursor.sites.methods:
        return _POSSIBLE_NATIVE_CALLER
    hidden, slot = _NO_CODE_POINTER, cursor.sp
    if cursor.is_interrupted and arch.return_register != arch.pc:
        hidden = _kind_of(registers.values[arch.return_register], cursor)
    # On riscv64, the frame pointer points above its record.
    end = record + min(i64(0), rule.size - 2 * stack.word_size)
    while slot < end and hidden != _POSSIBLE_NATIVE_CALLER:
        if stack.has_word(slot):
            hidden = max(hidden, _kind_of(stack.word(slot), cursor))
        slot += stack.word_size
    return hidden


def _kind_of(word: i64, cursor: FrameCursor) -> int:
    mapping = cursor.space.find(word - 1) if word > 0 else None
    if mapping is None:
        return _NO_CODE_POINTER
    sites = cursor.rule_cache.sites_in(cursor.space, mapping)
    if sites.image.elf is None:
        return _POSSIBLE_NATIVE_CALLER if sites.image.is_unreadable else _GENERATED_CODE_POINTER
    is_return_address = sites.is_after_call(word + mapping.to_offset)
    return _POSSIBLE_NATIVE_CALLER if is_return_address else _NO_CODE_POINTER
