"""What a look into a called function tells about the call."""

from functools import lru_cache
from typing import NamedTuple

from ebpfprof.arch.instructions.effects import Flow, Instruction
from ebpfprof.unwind.analysis.code import Code
from ebpfprof.unwind.analysis.entry import entering, is_balanced
from ebpfprof.unwind.analysis.machine import Value
from ebpfprof.unwind.analysis.paths import Call, Search

_STEPS = 300
_CACHED_CALLEES = 4096


class _Callee(NamedTuple):
    returns: bool | None  # None if there is no telling
    popped_arguments: int = 0


class Callees:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._convention = code.convention
        self._at = lru_cache(_CACHED_CALLEES)(self._study)

    def popped_by(self, call: Instruction) -> int | None:
        """Looks only where the convention makes it necessary: most calls are soon forgotten."""
        if not self._convention.callee_may_pop:
            return 0
        callee = self._of(call)
        return None if callee.returns is False else callee.popped_arguments

    def is_aligned(self, call: Call, cfa: Value) -> bool:
        distance = cfa.offset - call.sp.offset
        return call.sp.origin != cfa.origin or distance % self._convention.stack_alignment == 0

    def are_plausible(self, calls: tuple[Call, ...], cfa: Value) -> bool:
        """Whether a frame with this CFA would make these calls.

        A misaligned call betrays a path that has strayed into another function, unless the
        callee is in the same file: then the compiler may have known that it does not mind.
        """
        return all(
            self.is_aligned(call, cfa) or self._of(call.instruction).returns for call in calls
        )

    def _of(self, call: Instruction) -> _Callee:
        return self._at(call.targets[0]) if call.targets else _Callee(None)

    def _study(self, start: int) -> _Callee:
        search = Search(self._code, lambda call: 0, _STEPS)
        search.add(entering(self._convention, start))
        may_return = self._code.at(start) is None
        for path, instruction in search:
            if instruction.flow is Flow.RETURN and is_balanced(path, instruction):
                return _Callee(True, instruction.popped_arguments)
            may_return |= instruction.flow in (Flow.COMPUTED_JUMP, Flow.TAIL_CALL)
        return _Callee(None if may_return or not search.steps_left else False)
