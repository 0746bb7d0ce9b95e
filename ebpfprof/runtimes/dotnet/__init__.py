""".NET: compiled and precompiled methods and stubs, from the runtime's own jitdump or perf map."""

import re
from collections.abc import Callable
from functools import partial
from typing import Final

from ebpfprof.arch.descriptor import Arch, ReadCode
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.events import JitFiles
from ebpfprof.process.images import Image
from ebpfprof.process.space import Mapping
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.dotnet.frames import layout_at
from ebpfprof.runtimes.dotnet.names import parameter_list, plain_name
from ebpfprof.runtimes.jit.dialect import Dialect, note_on_version
from ebpfprof.runtimes.jit.lookahead import Lookahead, rule_of
from ebpfprof.runtimes.jit.runtime import JitRuntime
from ebpfprof.runtimes.jit.table import Code
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule

_METHOD: Final = "dotnet"
_KNOWN_VERSIONS: Final = range(8, 11)
_VERSION: Final = re.compile(rb"@\(#\)Version (\d{1,4})\.")
_MAX_DATA_BYTES: Final = 1 << 20
_ADVICE: Final = (
    "has .NET frames that lack names and may hide callers: start it with DOTNET_PerfMapEnabled=1 "
    "and DOTNET_PerfMapStubGranularity=2, or launch it with --jit-maps on"
)


def recognise(image: Image, note: Callable[[str], None]) -> Attach | None:
    if image.elf is None:
        return None
    if image.elf.machine != X86_64.elf_machine:
        return partial(_attach, _AnyClr())
    version = _version_of(image.elf)
    if version not in _KNOWN_VERSIONS:
        note(note_on_version(image.path, f".NET {version or 'of no stated version'}"))
        return partial(_attach, _AnyClr())
    return partial(_attach, _CoreClr())


def _version_of(elf: Elf) -> int:
    data = elf.section(".data")
    match = _VERSION.search(elf.read(data.offset, min(data.size, _MAX_DATA_BYTES)) if data else b"")
    return int(match[1]) if match else 0


def _attach(dialect: Dialect, host: RuntimeContext, pid: int, mapping: Mapping) -> JitRuntime:
    runtime = JitRuntime(host, pid, dialect)
    runtime.open_files(mapping.origin.time)
    return runtime


class _AnyClr(Dialect):
    """One of an unknown version, or on another CPU."""

    claims_all = True
    advice = _ADVICE + "."


class _CoreClr(Dialect):
    path = "[dotnet]"
    claims_all = True
    advice = _ADVICE + ", or add --ask-dotnet, which has crashed some processes."
    advice_on_precompiled = (
        "Precompiled .NET methods lack names, which only a whole jitdump has: start it with "
        "DOTNET_PerfMapEnabled=1 and DOTNET_PerfMapStubGranularity=2."
    )

    def function(self, name: str) -> Function:
        plain = plain_name(name)
        return Function(plain, plain + parameter_list(name))  # which tells overloads apart

    def line(self, function: Function, code: Code, offset: int) -> Line:
        return Line(function, 0)

    def rule(self, arch: Arch, code: Code, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        if code.name.startswith(b"stub") and b"::" not in code.name:
            return self.nameless_rule(arch, pc, is_interrupted, read)
        if not read(code.start, 1):  # a map has no copy, and the process is gone
            return rule_of(_METHOD, None)
        layout = layout_at(read, code.start, code.end, pc, is_interrupted)
        return rule_of(_METHOD, layout) if layout else ending_rule(Outcome.CODE_UNCLEAR)

    def nameless_rule(self, arch: Arch, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        return rule_of(_METHOD, Lookahead(read).layout_at(pc) if is_interrupted else None)

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        return not is_interrupted

    def has_code_in(self, image: Image) -> bool:
        return super().has_code_in(image) or self.is_precompiled(image)

    def is_precompiled(self, image: Image) -> bool:
        return image.path.endswith(".dll")

    def ask_for_files(self, files: JitFiles, pid: int) -> bool:
        files.ask_dotnet(pid)
        return True
