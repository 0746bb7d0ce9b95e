"""Asks the cheap question first, and the other where that leaves a doubt."""

from collections.abc import Callable
from functools import lru_cache, partial

from ebpfprof.arch.descriptor import FrameLayout, ReadCode
from ebpfprof.arch.instructions.effects import Decoder
from ebpfprof.unwind.analysis.from_entry import (
    FrameQuery,
    FunctionSurvey,
    as_function_start,
    from_some_prologue,
    from_start,
)
from ebpfprof.unwind.analysis.search import CodeReader, OverBudgetError, QueryContext, callee_cache
from ebpfprof.unwind.analysis.to_exit import layout_from_exit

_SHORTEST_CALL = 2
_PROLOGUE_REACH = 16
_LARGE_FUNCTION_BYTES = 8192
_CACHED_SURVEYS = 4


class FrameAnalyzer:
    """Serves one ELF file. `function_start` gives None for an address that it cannot place.

    Its caches hold no reference back to it, so they go as soon as the file is forgotten.
    """

    def __init__(
        self, decoder: Decoder, read: ReadCode, function_start: Callable[[int], int | None]
    ) -> None:
        self._code = CodeReader(decoder, read)
        self._callee_cache = callee_cache(self._code)
        self._function_start = function_start
        self._survey = lru_cache(_CACHED_SURVEYS)(
            partial(FunctionSurvey, self._code, self._callee_cache, function_start)
        )

    def layout_at(self, address: int, is_interrupted: bool) -> FrameLayout | None:
        """The frame at an interrupted PC, or else at a return address. None means "not sure".

        A frame that gcc has realigned keeps its caller's SP in a slot, so it lists SP as saved.
        """
        if is_interrupted and self._code.is_in_conditional_epilogue(address):
            return None
        try:
            return self._layout_at(address, is_interrupted)
        except OverBudgetError:
            return None

    def layout_if_called(self, pc: int) -> FrameLayout | None:
        """The frame at an interrupted PC, only if the code ahead shows that there is a caller."""
        callees = QueryContext(self._code, self._callee_cache)
        try:
            ahead = layout_from_exit(self._code, callees, pc, None)
            if ahead is not None and ahead.is_certain:
                return ahead.layout
            return as_function_start(FrameQuery(self._code, callees, pc, True), needs_proof=True)
        except OverBudgetError:
            return None

    def may_be_in_prologue(self, pc: int) -> bool:
        return next(self._code.prologues(pc - _PROLOGUE_REACH, pc), None) is not None

    def _layout_at(self, address: int, is_interrupted: bool) -> FrameLayout | None:
        callees = QueryContext(self._code, self._callee_cache)
        call = None if is_interrupted else self._code.call_before(address)
        ahead = layout_from_exit(self._code, callees, address, call)
        if ahead is not None and ahead.is_certain:
            return ahead.layout

        question = FrameQuery(self._code, callees, address, is_interrupted)
        # A call can be its function's last instruction.
        start = self._function_start(address if is_interrupted else address - _SHORTEST_CALL)
        behind = (
            from_some_prologue(question) if start is None else self._from_start(question, start)
        )
        if behind is not None or ahead is None:
            return behind
        convention = self._code.convention
        is_vital = convention.return_register in ahead.unsaved or convention.sp in ahead.unsaved
        return None if is_vital else ahead.layout

    def _from_start(self, question: FrameQuery, start: int) -> FrameLayout | None:
        is_large = self._function_start(start + _LARGE_FUNCTION_BYTES) == start
        layout = self._survey(start).layout(question) if is_large else None
        return layout or from_start(question, start)
