"""The names and frames of .NET's methods and stubs, from a jitdump or perf map."""

# Compiled with mypyc.

import re
from functools import partial
from typing import Final

from ebpfprof.arch.descriptor import Arch, ReadCode
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.dotnet.frames import layout_at
from ebpfprof.runtimes.jit.code_table import JitCode
from ebpfprof.runtimes.jit.dialect import Dialect
from ebpfprof.runtimes.jit.lookahead import Lookahead, rule_from_layout
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, ending_rule

REMEDY: Final = "Start it with DOTNET_PerfMapEnabled=1 and DOTNET_PerfMapStubGranularity=2."

_rule: Final = partial(rule_from_layout, "dotnet")

_STUB: Final = re.compile(r"stub(?:<\d+>)? (?:\w*<(\w+)>|(\S+))")
_OWNER: Final = re.compile(r"\[[^\[\]]*\] ((?:(?!\] ).)*?)::(.*)")
_SIGNATURE: Final = re.compile(r"\((?!.*\)[^()]*>\.)")  # an interface's name may hold a tuple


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


def guess_rule(pc: int, is_interrupted: bool, read: ReadCode) -> Rule:
    """For code without unwind info or known bounds, such as a stub."""
    return _rule(Lookahead(read).layout_at(pc) if is_interrupted else None)


class OtherDotnetDialect(Dialect):
    """For a .NET whose memory and frames are not understood."""

    owns_generated_code = True

    def __init__(self, cause: str) -> None:
        self.no_files_warning = f"has .NET frames that lack names: {cause}. {REMEDY}"


class DotnetDialect(Dialect):
    path = "[dotnet]"
    owns_generated_code = True
    no_files_warning = (
        "has .NET frames that lack names and may hide callers: it had exited, or its memory cannot "
        f"be read. {REMEDY}"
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
        return guess_rule(pc, is_interrupted, read)

    def has_frame_pointer(self, is_interrupted: bool) -> bool:
        return not is_interrupted

    def has_code_in(self, image: Image) -> bool:
        return super().has_code_in(image) or self.is_precompiled(image)

    def is_precompiled(self, image: Image) -> bool:
        return image.path.endswith(".dll")
