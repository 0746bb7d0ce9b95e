"""The rules for LuaJIT's interpreter and traces, where the unwind table is wrong or missing.

They share one native frame:

    | saved registers    |
    | lua_State, PC ...  |
    +--------------------+ <- the C frame, which is the interpreter's usual SP
    | what a trace, its  |
    | exit or a routine  |
    | has added          |
    +--------------------+ <- SP
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.runtimes.luajit.builds import Build
from ebpfprof.unwind.rule import Rule, layout_rule

_MAX_ADDED_BYTES: Final = 4096


class InterpreterRules:
    def __init__(self, build: Build) -> None:
        self._build = build
        # By link address, while a C frame is being built or removed.
        self.partial = {
            build.start + at: layout_rule("luajit", layout, build.arch)
            for at, layout in build.interpreter.partial_frames.items()
        }
        self._by_added: dict[tuple[int, bool], Rule] = {}

    def below_c_frame(self, added: int, is_in_trace: bool) -> Rule | None:
        """The rule for an SP that is so many bytes below the C frame."""
        if not 0 <= added < _MAX_ADDED_BYTES or added % 8:
            return None
        key, c_frame = (added, is_in_trace), self._build.c_frame
        if key not in self._by_added:
            layout = c_frame.layout_in_trace if is_in_trace else c_frame.layout
            layout = layout._replace(size=layout.size + added)
            self._by_added[key] = layout_rule("luajit", layout, self._build.arch)
        return self._by_added[key]
