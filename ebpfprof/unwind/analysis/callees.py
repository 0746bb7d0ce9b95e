"""What a look into a called function tells about the call."""

from collections.abc import Callable
from functools import lru_cache, partial

from ebpfprof.arch.instructions.effects import Flow, Instruction
from ebpfprof.unwind.analysis.budget import Budget
from ebpfprof.unwind.analysis.code import Code
from ebpfprof.unwind.analysis.entry import entering, is_balanced
from ebpfprof.unwind.analysis.machine import Value
from ebpfprof.unwind.analysis.paths import UNKNOWN_CALLEE, Call, Callee, Search

_STEPS = 300
_CALLS_PER_STEP = 16
_CACHED_CALLEES = 4096


def callee_cache(code: Code) -> Callable[[int], Callee]:
    return lru_cache(_CACHED_CALLEES)(partial(_study, code))


class Callees:
    """Those that one question meets. It pays for each of them once."""

    def __init__(self, code: Code, cache: Callable[[int], Callee]) -> None:
        self.budget = Budget()
        self._code = code
        self._convention = code.convention
        self._cache = cache
        self._paid_for: dict[int, Callee] = {}

    def search(self, steps: int) -> Search:
        return Search(self._code, self.budget, self._glance_at, steps)

    def _glance_at(self, call: Instruction) -> Callee:
        """Looks only where calls move SP. Elsewhere the answer seldom matters, and costs."""
        return self._of(call) if self._convention.passes_on_stack else UNKNOWN_CALLEE

    def is_aligned(self, call: Call, cfa: Value) -> bool:
        distance = cfa.offset - call.sp.offset
        return call.sp.origin != cfa.origin or distance % self._convention.stack_alignment == 0

    def are_plausible(self, calls: tuple[Call, ...], cfa: Value) -> bool:
        """Whether a frame with this CFA would make these calls.

        A misaligned call betrays a path that has strayed into another function, unless the
        callee is in the same file: then the compiler may have known that it does not mind.
        """
        self.budget.spend(len(calls) // _CALLS_PER_STEP)
        return all(self.is_aligned(call, cfa) or self._may_not_mind(call, cfa) for call in calls)

    def may_all_return(self, calls: tuple[Call, ...]) -> bool:
        self.budget.spend(len(calls) // _CALLS_PER_STEP)
        return all(self._of(call.instruction).returns is not False for call in calls)

    def _may_not_mind(self, call: Call, cfa: Value) -> bool:
        callee = self._of(call.instruction)
        # To run on into the next function is to find that this one has no frame at all.
        is_frameless = cfa.offset - call.sp.offset <= self._convention.word_size
        if is_frameless and self._code.looks_final(call.instruction, follows_push=False):
            return callee.is_leaf
        return callee.returns is True

    def _of(self, call: Instruction) -> Callee:
        if not call.targets:
            return UNKNOWN_CALLEE
        start = call.targets[0]
        callee = self._paid_for.get(start)
        if callee is None:
            callee = self._paid_for[start] = self._cache(start)
            self.budget.spend(callee.steps)
        return callee


def _study(code: Code, start: int) -> Callee:
    search = Search(code, Budget(), lambda call: UNKNOWN_CALLEE, _STEPS)
    search.add(entering(code.convention, start))
    is_leaf, may_return = True, code.at(start) is None
    for path, instruction in search:
        if instruction.flow is Flow.RETURN and is_balanced(path, instruction):
            return Callee(True, instruction.popped_arguments, is_leaf, _STEPS - search.steps_left)
        is_leaf &= instruction.flow is not Flow.CALL
        may_return |= instruction.flow in (Flow.COMPUTED_JUMP, Flow.TAIL_CALL)
    returns = None if may_return or not search.steps_left else False
    return Callee(returns, steps=_STEPS - search.steps_left)
