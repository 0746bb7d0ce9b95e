"""The bound on the work of one question.

It counts work and not time, and is charged whether or not a cache spares that work. So a
question has one answer, in a live recording as in its replay.
"""

# Compiled with mypyc.

from typing import Final

STEPS_PER_QUESTION: Final = 40_000  # a step is about the work of following one instruction


class OverBudgetError(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self.left = STEPS_PER_QUESTION

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise OverBudgetError
