"""One run through all of a large function, which later questions take up near their addresses.

An interpreter's loop has thousands of hot addresses, from few of which a return is in reach.
"""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from ebpfprof.arch.descriptor import FrameLayout
from ebpfprof.unwind.analysis.behind import Question, WayIn, is_assumed
from ebpfprof.unwind.analysis.budget import STEPS_PER_QUESTION, OverBudgetError
from ebpfprof.unwind.analysis.callees import Callees
from ebpfprof.unwind.analysis.code import Code
from ebpfprof.unwind.analysis.paths import Callee, Path

_STEPS_FROM_A_BLOCK: Final = 300


class Survey:
    def __init__(
        self,
        code: Code,
        callee_cache: Callable[[int], Callee],
        function_start: Callable[[int], int | None],
        start: int,
    ) -> None:
        question = Question(code, Callees(code, callee_cache), start, False)
        self._start = start
        self._blocks: dict[int, list[Path]] = {}
        whole = WayIn(question, start, STEPS_PER_QUESTION, is_guess=False)
        whole.search.blocks = self._blocks
        self._sp_drifts = False
        with suppress(OverBudgetError):  # what it has seen by then still serves
            for path, _ in whole.steps(lambda gap: function_start(gap) == start):
                if not is_assumed(path):  # some supposed cases are data, and move SP at random
                    self._sp_drifts = whole.search.sp_drifts
        self._addresses = sorted(self._blocks)
        self._has_returned = whole.has_returned
        self._sp_sources = whole.search.sp_sources

    def layout(self, question: Question) -> FrameLayout | None:
        # The block of a return address is that of its call.
        index = bisect_right(self._addresses, question.address - (not question.is_interrupted))
        block = self._addresses[max(index - 1, 0)]
        paths = [path.fork(block) for path in self._blocks[block]]
        way_in = WayIn(question, self._start, _STEPS_FROM_A_BLOCK, is_guess=False, paths=paths)
        way_in.has_returned = self._has_returned
        way_in.search.sp_drifts = self._sp_drifts
        way_in.search.sp_sources |= self._sp_sources
        return way_in.layout(may_assume_cases=False)
