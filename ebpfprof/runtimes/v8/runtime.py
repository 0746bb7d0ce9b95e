"""V8's names and frames, and its builtins, which are in the ELF file but have no unwind table."""

# Compiled with mypyc.

import os
import re
from array import array
from functools import partial
from typing import Final

from ebpfprof.arch.descriptor import Arch, FrameLayout, ReadCode
from ebpfprof.arch.x86_64 import RBP, RIP, RSP, X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.frame_table import EhFrame
from ebpfprof.binary.symbols import find_symbols
from ebpfprof.native import i64, vec
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.jit.code_table import JitCode
from ebpfprof.runtimes.jit.dialect import Dialect, unknown_version_warning
from ebpfprof.runtimes.jit.formats import source_line
from ebpfprof.runtimes.jit.lookahead import FRAME_RECORD, Lookahead, rule_from_layout
from ebpfprof.runtimes.jit.runtime import JitRuntime, attach_jit
from ebpfprof.runtimes.unsupported import FunctionSet, symbol_bounds
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION
from ebpfprof.unwind.rule import Rule, guessed_rule
from ebpfprof.unwind.runtime import FrameCursor
from ebpfprof.unwind.sites import Site

_rule: Final = partial(rule_from_layout, "node")
# For each V8 of Node 18 to 26: the offset from a BytecodeArray pointer to its start in the map.
_BYTECODE_HEADERS: Final = {10: 0x37, 11: 0x35, 12: 0x3F, 13: 0x3F, 14: 0x3F}
_BYTECODE_SLOT: Final = -32  # in an interpreted frame, from RBP
_VERSION_SYMBOL: Final = "_ZN2v88internal7Version6major_E"
_HANDWRITTEN: Final = (b"Builtin:", b"BytecodeHandler:", b"RegExp")
_INTERPRETED: Final = re.compile(rb"\w+:~")
_MAX_TRAMPOLINE_BYTES: Final = 4096
_INTERPRETER_ENTRY: Final = b"Builtin:InterpreterEntryTrampoline"
_INTERPRETER_REENTRY: Final = b"Builtin:InterpreterEnterAt"
_TRAMPOLINE: Final = "Builtins_InterpreterEntryTrampoline"
_MIN_BUILTINS_BYTES: Final = 512 << 10
_LINE_TABLE_BIAS: Final = 0x40  # V8 counts from the start of the ELF file that perf would make
_NO_FRAME: Final = FrameLayout(RSP, 8, ((RIP, -8),))

# A kind, the mark of the tier, a name and a path. Both may hold spaces, as `get size` does.
_SCRIPT_FUNCTION: Final = re.compile(
    r"(?:JS|Eval|Script|Function|LazyCompile|InterpretedFunction):(?:[~^]|o?[*+]'?)?"
    r"(?:(.*?) (/.*?|[a-z][\w+.-]*:.*?)|(.*) ([^ ]*?)):(\d{1,9})(?::\d+)?",
    re.DOTALL,
)
_POSITION: Final = re.compile(r":\d{1,9}(?::\d+)?\Z")  # checked first: the above is slow to fail
_WASM: Final = re.compile(r"(?:JS|Function):(.*?)(?:-\d+)?-(?:liftoff|turbofan)")
_REGEXP: Final = re.compile(r"RegExp(?::|\.[<>] src: ')(.*?)(?:' flags: '\w*')?", re.DOTALL)

# A compiled function has its frame record, except this close to a prologue or an epilogue.
_EDGE_BYTES: Final = 48
_PROLOGUE: Final = b"\x55\x48\x89\xe5"  # push rbp; mov rbp, rsp
_EPILOGUE: Final = b"\x48\x8b\xe5\x5d"  # mov rsp, rbp; pop rbp
# Baseline code calls a builtin to make its frame: mov ebx, SIZE; mov r12, BYTECODE; call
_BASELINE_PROLOGUE: Final = re.compile(rb"\xbb....\x49\xbc.{8}", re.DOTALL)


def detect(image: Image, warn: Warn) -> Attach | None:
    tables = image.tables
    if tables is None or tables.eh_frame is None:
        return None
    builtins = _widest_gap(tables.eh_frame)
    if len(builtins) < _MIN_BUILTINS_BYTES:  # as in a program that only loads libnode
        return None
    if tables.elf.machine == X86_64.elf_machine:
        if (version := _version_of(tables.elf)) in _BYTECODE_HEADERS:
            return attach_jit(V8Dialect(image, builtins, _BYTECODE_HEADERS[version]))
        warn(unknown_version_warning(image.path, "Node with V8", version))
    return attach_jit(_GenericV8Dialect(image, builtins))


def _version_of(elf: Elf) -> int:
    found = find_symbols(elf, [_VERSION_SYMBOL]).get(_VERSION_SYMBOL)
    return int.from_bytes(elf.read_at(found[0], 4), "little") if found else 0


def _widest_gap(table: EhFrame) -> range:
    """The link addresses of the builtins. Distributions strip their symbols."""
    index = table.index()
    starts = array("i", index.rows)[::2]
    if len(starts) < 2:
        return range(0)
    width, start = max(zip(map(int.__sub__, starts[1:], starts), starts, strict=False))
    before = table.find(index.function_base + start)
    return range(before.end, index.function_base + start + width) if before else range(0)


def parse_function(name: str) -> Function:
    if _POSITION.search(name) and (match := _SCRIPT_FUNCTION.fullmatch(name)):
        plain, file = match[1] or match[3] or "(anonymous)", match[2] or match[4]
        if file.startswith("file:///"):
            from urllib.parse import unquote  # noqa: PLC0415 - only for ES modules

            file = unquote(file.removeprefix("file://"))
        return Function(plain, plain, file, int(match[5]))
    kind, _, rest = name.partition(":")
    if match := _WASM.fullmatch(name):
        name = match[1]
    elif match := _REGEXP.fullmatch(name):
        name = f"RegExp: {match[1]}"
    elif kind == "Builtin":  # as its symbol reads
        name = f"Builtins_{rest}"
    elif kind == "BytecodeHandler":
        name = f"Builtins_{rest.replace('.', '')}Handler"
    return Function(name, name)


def _interpreted_rule() -> Rule:
    """A frame record, for a frame that is named by its bytecode."""
    rule = guessed_rule("node", FRAME_RECORD, X86_64)
    rule.is_frame_record, rule.other_slots = True, vec[i64]([_BYTECODE_SLOT - rule.size])
    rule.classify(RSP, RBP)
    return rule


class _GenericV8Dialect(Dialect):
    """For an unknown version of V8, or a CPU other than x86_64."""

    owns_generated_code = True
    no_files_warning = (
        "has JavaScript frames that lack names: start Node with "
        "NODE_OPTIONS='--perf-basic-prof --interpreted-frames-native-stack', "
        "or launch it with --jit-maps on. "
        "It must then be able to write in /tmp and in its working folder."
    )

    def __init__(self, image: Image, builtins: range) -> None:
        self._image = image
        self._builtins_start, self._builtins_end = builtins.start, builtins.stop

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        return True

    def has_builtins_in(self, image: Image) -> bool:
        return image.path == self._image.path

    def site_in_elf(self, cursor: FrameCursor, runtime: JitRuntime) -> Site | None:
        if self._is_in_builtins(cursor):
            runtime.mark_if_no_file(cursor)
        return None

    def _is_in_builtins(self, cursor: FrameCursor) -> bool:
        """Builtins run interpreted functions, so a stack may have no generated code at all."""
        address = cursor.sites.image.address_of(cursor.offset)
        return self._builtins_start <= address < self._builtins_end


class V8Dialect(_GenericV8Dialect):
    path = "[node]"
    is_dump_buffered = True  # by up to 2 MiB

    def __init__(self, image: Image, builtins: range, bytecode_header: int) -> None:
        super().__init__(image, builtins)
        self._bytecode_header = bytecode_header
        self._trampolines: dict[int, Lookahead] = {}  # by size
        self._lookahead: Lookahead | None = None  # in the builtins
        self._interpreter: FunctionSet | None = None
        self._interpreted_rule = _interpreted_rule()
        self._has_symbols = image.elf is not None and image.elf.section(".symtab") is not None

    def function(self, name: str) -> Function:
        return parse_function(name)

    def line(self, function: Function, code: JitCode, offset: int) -> Line:
        file, number = source_line(code, offset + _LINE_TABLE_BIAS)
        is_own = number and os.path.basename(file) == os.path.basename(function.file)
        return Line(function, number if is_own else function.start_line)

    def rule(
        self, arch: Arch, code: JitCode, pc: int, is_interrupted: bool, read: ReadCode
    ) -> Rule:
        if not is_interrupted:
            return _rule(None)
        if _INTERPRETED.match(code.name) and (copy := self._trampoline_for(code, read)):
            return _rule(copy.layout_at(pc - code.start))
        if pc - code.start < _EDGE_BYTES:
            prologue = _BASELINE_PROLOGUE.match(read(code.start, _EDGE_BYTES))
            if prologue and pc - code.start <= prologue.end():
                return _rule(_NO_FRAME)
        elif not code.name.startswith(_HANDWRITTEN):
            return self.unlisted_rule(arch, pc, True, read)
        return _rule(Lookahead(read).layout_at(pc))

    def _trampoline_for(self, code: JitCode, read: ReadCode) -> Lookahead | None:
        """Every interpreted function has a copy of the same trampoline, so one is read for all."""
        size = code.end - code.start
        is_new = size not in self._trampolines and size <= _MAX_TRAMPOLINE_BYTES
        if is_new and (body := read(code.start, size)):
            self._trampolines = {size: Lookahead(lambda at, count: body[max(at, 0) :][:count])}
        return self._trampolines.get(size)

    def unlisted_rule(self, arch: Arch, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        around = read(pc - _EDGE_BYTES, 2 * _EDGE_BYTES) if is_interrupted else b""
        if _EPILOGUE in around[:_EDGE_BYTES] or _PROLOGUE in around[_EDGE_BYTES - 1 :]:
            return _rule(Lookahead(read).layout_at(pc))
        return _rule(None)

    def site_in_elf(self, cursor: FrameCursor, runtime: JitRuntime) -> Site | None:
        if not self._is_in_builtins(cursor):
            return None
        if cursor.sites.image is not self._image:  # it has been closed, and opened again
            self._image, self._lookahead = cursor.sites.image, None
        builtin = runtime.code_at(cursor.pc, cursor)
        if builtin is None:
            has_file = not runtime.mark_if_no_file(cursor)
            if has_file and self._is_interpreter(cursor.native_site()):
                cursor.mark(UNKNOWN_FUNCTION)
        else:
            name = builtin.name
            if name.startswith(_INTERPRETER_ENTRY) or name.startswith(_INTERPRETER_REENTRY):  # noqa: PIE810
                if bytecode := self._running_bytecode(cursor, runtime):
                    runtime.rule = self._interpreted_rule
                    return runtime.site_in(bytecode, bytecode.start, cursor)
                cursor.mark(UNKNOWN_FUNCTION)
            # The deoptimiser makes frames that return to a builtin's start, where no call is.
            if not self._has_symbols or (builtin.start == cursor.pc and not cursor.is_interrupted):
                return runtime.site_in(builtin, cursor.pc, cursor)
        return cursor.sites.site_with_rule(self._builtin_rule, cursor.offset, cursor.is_interrupted)

    def _running_bytecode(self, cursor: FrameCursor, runtime: JitRuntime) -> JitCode | None:
        """A function that has been deoptimised runs in the shared trampoline, not its own copy."""
        if cursor.is_interrupted:
            return None
        registers, stack = cursor.registers, cursor.stack
        if not (registers.has(RBP) and stack.has_word(slot := registers.get(RBP) + _BYTECODE_SLOT)):
            return None
        start = stack.word(slot) + self._bytecode_header
        bytecode = runtime.code_at(start, cursor)
        return bytecode if bytecode and bytecode.start == start else None

    def _builtin_rule(self, address: int, is_interrupted: bool) -> Rule:
        elf = self._image.elf
        if elf is None or not is_interrupted:
            return _rule(None)
        self._lookahead = self._lookahead or Lookahead(elf.read_at)
        return _rule(self._lookahead.layout_at(address))

    def _is_interpreter(self, site: Site) -> bool:
        """Finds the interpreter's trampoline by its symbol, for a map that lists no builtins."""
        if self._interpreter is None:
            elf = self._image.elf
            bounds = symbol_bounds(elf, [_TRAMPOLINE]) if elf else {}
            self._interpreter = FunctionSet(self._image.path, bounds.values())
        return self._interpreter.covers(site)
