"""The rules for LuaJIT's interpreter and traces, where the unwind table is wrong or missing.

| return address     |
| rbp, rbx, r15, r14 |
| lua_State, PC ...  |
+--------------------+ <- the C frame, which is the interpreter's usual SP
| what a trace, its  |
| exit or a routine  |
| has added          |
+--------------------+ <- SP
"""

# Compiled with mypyc.

from typing import Final

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.runtimes.luajit.builds import C_FRAME_BYTES, Build
from ebpfprof.unwind.rule import Rule, layout_rule

_RETURN_ADDRESS: Final = (X86_64.return_register, -8)
_PUSHED: Final = ((6, -16), (3, -24), (15, -32), (14, -40))
_SAVED_FOR_TRACES: Final = ((12, -C_FRAME_BYTES), (13, -C_FRAME_BYTES - 8))
_MAX_ADDED_BYTES: Final = 4096


class InterpreterRules:
    def __init__(self, build: Build) -> None:
        rules = [_rule(8 + 8 * count, _PUSHED[:count]) for count in range(len(_PUSHED) + 1)]
        # By link address, while a C frame is being built or removed.
        self.partial = {at: rules[count] for at, count in build.pushed_registers().items()}
        self._by_added: dict[tuple[int, bool], Rule] = {}

    def below_c_frame(self, added: int, is_in_trace: bool) -> Rule | None:
        """The rule for an SP that is so many bytes below the C frame."""
        if not 0 <= added < _MAX_ADDED_BYTES or added % 8:
            return None
        key = added, is_in_trace
        if key not in self._by_added:
            saved = (*_PUSHED, *_SAVED_FOR_TRACES) if is_in_trace else _PUSHED
            self._by_added[key] = _rule(added + C_FRAME_BYTES, saved)
        return self._by_added[key]


def _rule(size: int, saved: tuple[tuple[int, int], ...]) -> Rule:
    return layout_rule("luajit", FrameLayout(X86_64.sp, size, (_RETURN_ADDRESS, *saved)), X86_64)
