"""Runs the cheap analysis to the exit first, and the one from the entry if that is uncertain."""

from collections.abc import Callable
from functools import lru_cache, partial

from ebpfprof.arch.descriptor import FrameLayout, ReadCode
from ebpfprof.arch.instructions.effects import Decoder
from ebpfprof.unwind.analysis.from_entry import (
    FrameQuery,
    FunctionSurvey,
    as_function_start,
    from_guessed_start,
    from_start,
)
from ebpfprof.unwind.analysis.search import (
    STEPS_PER_QUERY,
    CodeReader,
    OverBudgetError,
    QueryContext,
    summarize_callee,
)
from ebpfprof.unwind.analysis.threaded import entry_stub_layout, sp_change_until_jump
from ebpfprof.unwind.analysis.to_exit import layout_from_exit

_SHORTEST_CALL = 2
_PROLOGUE_REACH = 16
_LARGE_FUNCTION_BYTES = 8192
_CACHED_SURVEYS = 4
_CACHED_CALLEES = 4096


class FrameAnalyzer:
    """Analyzes one ELF file. `function_start` returns None where it knows of no function.

    The caches do not refer back to the analyzer, so they are freed as soon as it is.
    """

    def __init__(
        self, decoder: Decoder, read: ReadCode, function_start: Callable[[int], int | None]
    ) -> None:
        self.code = CodeReader(decoder, read)
        self._callee_cache = lru_cache(_CACHED_CALLEES)(partial(summarize_callee, self.code))
        self.steps = 0  # that `layout_at` has spent so far
        self._function_start = function_start
        self._survey = lru_cache(_CACHED_SURVEYS)(
            partial(FunctionSurvey, self.code, self._callee_cache, function_start)
        )

    def layout_at(self, address: int, is_interrupted: bool) -> FrameLayout | None:
        """The frame at an interrupted PC, or else at a return address. None means "not sure".

        A frame that gcc has realigned keeps its caller's SP in a slot, so it lists SP as saved.
        """
        if is_interrupted and self.code.is_in_conditional_epilogue(address):
            return None
        context = QueryContext(self.code, self._callee_cache)
        try:
            return self._layout_at(context, address, is_interrupted)
        except OverBudgetError:
            return None
        finally:
            self.steps += STEPS_PER_QUERY - context.budget.left

    def sp_change_until_jump(self, address: int, is_interrupted: bool) -> int | None:
        """What threaded code adds to SP before its next computed jump."""
        call = None if is_interrupted else self.code.call_before(address)
        try:
            return sp_change_until_jump(QueryContext(self.code, self._callee_cache), address, call)
        except OverBudgetError:
            return None

    def stub_called_before(self, return_address: int) -> FrameLayout | None:
        """The callee's frame, if it is a stub that enters threaded code."""
        for callee in self.code.call_before(return_address).targets:
            return entry_stub_layout(QueryContext(self.code, self._callee_cache), callee)
        return None

    def layout_if_called(self, pc: int) -> FrameLayout | None:
        """The frame at an interrupted PC, if the following code proves that it has a caller."""
        context = QueryContext(self.code, self._callee_cache)
        try:
            by_exit = layout_from_exit(context, pc, None)
            if by_exit is not None and by_exit.is_certain:
                return by_exit.layout
            return as_function_start(FrameQuery(context, pc, True), needs_proof=True)
        except OverBudgetError:
            return None

    def may_be_in_prologue(self, pc: int) -> bool:
        return next(self.code.prologues(pc - _PROLOGUE_REACH, pc), None) is not None

    def _layout_at(
        self, context: QueryContext, address: int, is_interrupted: bool
    ) -> FrameLayout | None:
        call = None if is_interrupted else self.code.call_before(address)
        by_exit = layout_from_exit(context, address, call)
        if by_exit is not None and by_exit.is_certain:
            return by_exit.layout

        query = FrameQuery(context, address, is_interrupted)
        # A call can be its function's last instruction.
        start = self._function_start(address if is_interrupted else address - _SHORTEST_CALL)
        by_entry = from_guessed_start(query) if start is None else self._from_start(query, start)
        if by_entry is not None or by_exit is None:
            return by_entry
        essentials = {self.code.convention.return_register, self.code.convention.sp}
        return by_exit.layout if essentials.isdisjoint(by_exit.unsaved) else None

    def _from_start(self, query: FrameQuery, start: int) -> FrameLayout | None:
        is_large = self._function_start(start + _LARGE_FUNCTION_BYTES) == start
        layout = self._survey(start).layout(query) if is_large else None
        return layout or from_start(query, start)
