"""Reads what a listed frame of LuaJIT runs: a prototype, a built-in function or a trace."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.events import SECTION_LUAJIT_FRAMES, Sample
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.listing.lists import ListedFrame
from ebpfprof.runtimes.listing.reader import Code, FrameReader, Memory
from ebpfprof.runtimes.luajit.blocked_threads import IS_TRACE, list_frames
from ebpfprof.runtimes.luajit.builds import Build, constant_data, version_in
from ebpfprof.runtimes.luajit.builtins import builtin_names
from ebpfprof.runtimes.luajit.prototypes import read_prototype
from ebpfprof.runtimes.luajit.traces import read_trace
from ebpfprof.runtimes.unsupported import FunctionSet
from ebpfprof.unwind.sites import Site

TRACE_CODE: Final = Function("[LuaJIT's compiled code]", "")
BUILTINS: Final = 256  # a lower code is a function's kind, and not an address

_C_FUNCTION: Final = 1


class _CFunction(Code):
    """Its native frame shows it."""

    def lines_at(self, position: int) -> list[Line]:
        return []


class LuaReader(FrameReader):
    def __init__(self, path: str, elf: Elf, build: Build) -> None:
        data = constant_data(elf)
        shown = "Stacks show Lua's functions, files and lines, also in compiled traces."
        description = f"LuaJIT {version_in(data)}. {shown}"
        super().__init__("luajit", SECTION_LUAJIT_FRAMES, "[lua]", description)
        self.build = build
        self._interpreter = FunctionSet(path, [(build.start, build.end - build.start)])
        self._builtins = builtin_names(data)

    def layout(self) -> bytes:
        return self.build.layout()

    def read_code(self, memory: Memory, frame: ListedFrame) -> Code | None:
        if frame.code < BUILTINS:
            return self.builtin(frame.code)
        if frame.code & IS_TRACE:
            return read_trace(memory, frame.code - IS_TRACE)
        return read_prototype(memory, frame.code)

    def builtin(self, kind: int) -> Code:
        name = self._builtins.get(kind, f"builtin#{kind}")
        function = Function(name, name)
        return _CFunction(function) if kind == _C_FUNCTION else Code(function)

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        return list_frames(memory, self.build, sample)

    def is_evaluator(self, site: Site) -> bool:
        location = site.location
        if site.image is None:
            return location is not None and location.function is TRACE_CODE
        return self._interpreter.covers(site)
