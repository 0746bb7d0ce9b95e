"""A method's machine code with its name, from which the sites of its frames are made."""

# Compiled with mypyc.

from functools import lru_cache
from typing import Final

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.x86_64 import RBP, RSP, X86_64
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.dotnet.code_map import Part
from ebpfprof.runtimes.dotnet.frames import EPILOGUE_BYTES, layout_in_epilogue
from ebpfprof.runtimes.dotnet.memory import Read
from ebpfprof.runtimes.dotnet.methods import Method
from ebpfprof.runtimes.dotnet.unwind_info import layout_from, prologue_size
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule, layout_rule
from ebpfprof.unwind.sites import Site

PATH: Final = "[dotnet]"
UNKNOWN_LINE: Final = Line(Function("[unknown]", ""), 0)

_MAX_COPIED_BYTES: Final = 2048
_CALLER_GUESSED: Final = MissingFrames(Outcome.CALLER_GUESSED)


class Compilation:
    def __init__(self, method: Method, parts: list[Part], is_collectible: bool) -> None:
        self.method = method
        self.start = parts[0].start
        self.end = parts[-1].end
        self._parts = parts
        self._is_collectible = is_collectible
        self._instructions = b""  # kept for the samples that are read after the process exits
        self._sites: list[tuple[Rule, Line, Site]] = []
        self._collectible_sites: dict[int, Site] = {}  # the runtime caches the others

    def copy_instructions(self, read: Read) -> None:
        if not self._instructions and self.end - self.start <= _MAX_COPIED_BYTES:
            self._instructions = read(self.start, self.end - self.start)

    def identity(self) -> object:
        return self.start, self.end, self.method.function, hash(self._instructions)

    def withdraw_name(self, context: RuntimeContext) -> None:
        """Also for the samples that have been counted, until they are written."""
        for rule, _, site in self._sites:
            site.location = context.make_site(PATH, [UNKNOWN_LINE], rule).location

    def site_at(self, context: RuntimeContext, read: Read, pc: int, is_interrupted: bool) -> Site:
        """Raises BadFileError."""
        if not self._is_collectible:
            return self._find_site(context, read, pc, is_interrupted)
        key = 2 * pc + is_interrupted
        if key not in self._collectible_sites:
            self._collectible_sites[key] = self._find_site(context, read, pc, is_interrupted)
        return self._collectible_sites[key]

    def _find_site(
        self, context: RuntimeContext, read: Read, pc: int, is_interrupted: bool
    ) -> Site:
        address = pc if is_interrupted else pc - 1
        part = self._parts[0]
        for later in self._parts:
            if later.start <= address:
                part = later
        offset, prologue = pc - part.start, prologue_size(part.unwind_info)
        rule = _rule_in_body(part.unwind_info, min(offset, prologue))
        line = self.method.line_at(address)
        if is_interrupted and offset >= prologue:
            instructions = self._instructions_at(read, pc)
            if not instructions:  # it may be in an epilogue
                site = self._new_site(context, rule, line)
                site.missing = site.missing or _CALLER_GUESSED
                return site
            inside = range(self.method.start, self.end)
            if layout := layout_in_epilogue(instructions, pc, inside):
                rule = exact_rule(layout)
        for known_rule, known_line, site in self._sites:
            is_same_line = known_line.number == line.number and known_line.function is line.function
            if known_rule is rule and is_same_line and site.missing is not _CALLER_GUESSED:
                return site
        return self._new_site(context, rule, line)

    def _new_site(self, context: RuntimeContext, rule: Rule, line: Line) -> Site:
        site = context.make_site(PATH, [line], rule)
        site.is_provisional = self._is_collectible
        if not self.method.is_named:
            site.missing = UNKNOWN_FUNCTION
        self._sites.append((rule, line, site))
        return site

    def _instructions_at(self, read: Read, pc: int) -> bytes:
        self.copy_instructions(read)
        if self._instructions:
            return self._instructions[pc - self.start : pc - self.start + EPILOGUE_BYTES]
        return read(pc, min(EPILOGUE_BYTES, self.end - pc))


@lru_cache(4096)
def _rule_in_body(unwind_info: bytes, offset: int) -> Rule:
    return exact_rule(layout_from(unwind_info, offset))


@lru_cache(4096)
def exact_rule(layout: FrameLayout) -> Rule:
    rule = layout_rule("dotnet", layout, X86_64)
    rule.classify(RSP, RBP)
    return rule
