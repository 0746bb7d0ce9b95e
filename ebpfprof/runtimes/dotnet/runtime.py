"""The names and frames of .NET's methods and stubs, from its jitdump or perf map."""

# Compiled with mypyc.

import re
from functools import partial
from typing import Final

from ebpfprof.arch.descriptor import Arch, ReadCode
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.dotnet.frames import layout_at
from ebpfprof.runtimes.jit.code_table import JitCode
from ebpfprof.runtimes.jit.dialect import Dialect, unknown_version_warning
from ebpfprof.runtimes.jit.lookahead import Lookahead, rule_from_layout
from ebpfprof.runtimes.jit.runtime import attach_jit
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule

_rule: Final = partial(rule_from_layout, "dotnet")
_KNOWN_VERSIONS: Final = range(8, 11)
_VERSION: Final = re.compile(rb"@\(#\)Version (\d{1,4})\.")
_MAX_DATA_BYTES: Final = 1 << 20
_NO_FILES: Final = (
    "has .NET frames that lack names and may hide callers: start it with DOTNET_PerfMapEnabled=1 "
    "and DOTNET_PerfMapStubGranularity=2, or launch it with --jit-maps on"
)

_STUB: Final = re.compile(r"stub(?:<\d+>)? (?:\w*<(\w+)>|(\S+))")
_OWNER: Final = re.compile(r"\[[^\[\]]*\] ((?:(?!\] ).)*?)::(.*)")
_SIGNATURE: Final = re.compile(r"\((?!.*\)[^()]*>\.)")  # an interface's name may hold a tuple


def detect(image: Image, warn: Warn) -> Attach | None:
    if image.elf is None:
        return None
    if image.elf.machine == X86_64.elf_machine:
        if (version := _version_of(image.elf)) in _KNOWN_VERSIONS:
            return attach_jit(DotnetDialect())
        warn(unknown_version_warning(image.path, ".NET", version))
    return attach_jit(_GenericDotnetDialect())


def _version_of(elf: Elf) -> int:
    data = elf.section(".data")
    match = _VERSION.search(elf.read(data.offset, min(data.size, _MAX_DATA_BYTES)) if data else b"")
    return int(match[1]) if match else 0


def parse_function(name: str) -> Function:
    """Turns "void [Assembly] Space.Box`1[System.Int32]::Add(!0)[Tier]" into "Space.Box`1.Add".

    The system name adds the parameters, which distinguish overloads, but not the tier.
    """
    parameters = ""
    if match := _OWNER.search(name):
        owner, method = match[1].partition("[")[0], match[2]
        if signature := _SIGNATURE.search(method):
            start = signature.start()
            method, parameters = method[:start], method[start : method.rfind(")") + 1]
        name = method if owner == "dynamicClass" else f"{owner}.{method}"
    elif match := _STUB.match(name):
        name = f"[stub {match[1] or match[2]}]"
    return Function(name, name + parameters)


class _GenericDotnetDialect(Dialect):
    """For an unknown version of .NET, or a CPU other than x86_64."""

    owns_generated_code = True
    no_files_warning = _NO_FILES + "."


class DotnetDialect(Dialect):
    path = "[dotnet]"
    can_request_files = True
    owns_generated_code = True
    no_files_warning = _NO_FILES + ", or add --ask-dotnet, which has crashed some processes."
    precompiled_warning = (
        "Precompiled .NET methods lack names, which only a whole jitdump has: start it with "
        "DOTNET_PerfMapEnabled=1 and DOTNET_PerfMapStubGranularity=2."
    )

    def function(self, name: str) -> Function:
        return parse_function(name)

    def line(self, function: Function, code: JitCode, offset: int) -> Line:
        return Line(function, 0)

    def rule(
        self, arch: Arch, code: JitCode, pc: int, is_interrupted: bool, read: ReadCode
    ) -> Rule:
        if code.name.startswith(b"stub") and b"::" not in code.name:
            return self.unlisted_rule(arch, pc, is_interrupted, read)
        if not read(code.start, 1):  # the process has exited, and there is no jitdump
            return _rule(None)
        layout = layout_at(read, code.start, code.end, pc, is_interrupted)
        return _rule(layout) if layout else ending_rule(Outcome.CODE_UNCLEAR)

    def unlisted_rule(self, arch: Arch, pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
        return _rule(Lookahead(read).layout_at(pc) if is_interrupted else None)

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        return not is_interrupted

    def has_code_in(self, image: Image) -> bool:
        return super().has_code_in(image) or self.is_precompiled(image)

    def is_precompiled(self, image: Image) -> bool:
        return image.path.endswith(".dll")
