"""V8's perf maps and jitdumps. They name what the heap cannot, if a process writes them."""

# Compiled with mypyc.

import os
import re
from typing import Final

from ebpfprof.arch.descriptor import Arch, ReadCode
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.jit.code_table import JitCode
from ebpfprof.runtimes.jit.dialect import Dialect
from ebpfprof.runtimes.jit.formats import source_line
from ebpfprof.runtimes.jit.runtime import JitRuntime
from ebpfprof.runtimes.v8.functions import ANONYMOUS, file_of
from ebpfprof.runtimes.v8.rules import Rules
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor
from ebpfprof.unwind.sites import Site

PATH: Final = "[node]"

_HANDWRITTEN: Final = (b"Builtin:", b"BytecodeHandler:", b"RegExp")
_INTERPRETED: Final = re.compile(rb"\w+:~")
_MAX_TRAMPOLINE_BYTES: Final = 4096
_LINE_TABLE_BIAS: Final = 0x40  # V8 counts from the start of the ELF file that perf would make

# A kind, the mark of the tier, a name and a path. Both may hold spaces, as `get size` does.
_SCRIPT_FUNCTION: Final = re.compile(
    r"(?:JS|Eval|Script|Function|LazyCompile|InterpretedFunction):(?:[~^]|o?[*+]'?)?"
    r"(?:(.*?) (/.*?|[a-z][\w+.-]*:.*?)|(.*) ([^ ]*?)):(\d{1,9})(?::\d+)?",
    re.DOTALL,
)
_POSITION: Final = re.compile(r":\d{1,9}(?::\d+)?\Z")  # checked first: the above is slow to fail
_WASM: Final = re.compile(r"(?:JS|Function):(.*?)(?:-\d+)?-(?:liftoff|turbofan)")
_REGEXP: Final = re.compile(r"RegExp(?::|\.[<>] src: ')(.*?)(?:' flags: '\w*')?", re.DOTALL)


def parse_function(name: str) -> Function:
    if _POSITION.search(name) and (match := _SCRIPT_FUNCTION.fullmatch(name)):
        plain = match[1] or match[3] or ANONYMOUS
        return Function(plain, plain, file_of(match[2] or match[4]), int(match[5]))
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


class UnknownV8Dialect(Dialect):
    """For a build whose heap cannot be read. `cause` says why."""

    owns_generated_code = True

    def __init__(self, image: Image, builtins: range, cause: str) -> None:
        self.no_files_warning = (
            f"has JavaScript frames that lack names: {cause}. Start Node with "
            "NODE_OPTIONS='--perf-basic-prof --interpreted-frames-native-stack'. "
            "It must then be able to write in /tmp and in its working folder."
        )
        self._path = image.path
        self._builtins = builtins

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        return True

    def has_builtins_in(self, image: Image) -> bool:
        return image.path == self._path

    def site_in_elf(self, cursor: FrameCursor, runtime: JitRuntime) -> Site | None:
        """Builtins run interpreted functions, so a stack may have no generated code at all."""
        if cursor.sites.image.address_of(cursor.offset) in self._builtins:
            runtime.mark_if_no_file(cursor)
        return None


class V8Dialect(Dialect):
    path = PATH
    owns_generated_code = True
    is_dump_buffered = True  # by up to 2 MiB

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._trampoline = b""

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        return True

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
            return self._rules.frame_record
        if _INTERPRETED.match(code.name) and (body := self._trampoline_for(code, read)):
            return self._rules.in_stub(lambda at, size: body[max(at, 0) :][:size], pc - code.start)
        if code.name.startswith(_HANDWRITTEN):
            return self._rules.in_stub(read, pc)
        return self._rules.in_function(read, code.start, pc)

    def unlisted_rule(self, arch: Arch, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        return self._rules.in_function(read, 0, pc) if is_interrupted else self._rules.frame_record

    def _trampoline_for(self, code: JitCode, read: ReadCode) -> bytes:
        """Every interpreted function has a copy of the same trampoline, so one is read for all."""
        size = code.end - code.start
        if len(self._trampoline) != size <= _MAX_TRAMPOLINE_BYTES:
            self._trampoline = read(code.start, size) or self._trampoline
        return self._trampoline if len(self._trampoline) == size else b""
