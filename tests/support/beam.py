"""Checks the stacks of programs/beam/chain.erl."""

import re
from collections import Counter

from support.tools import PROGRAMS

SOURCE = PROGRAMS / "beam" / "chain.erl"
CASES = ["calls", "garbage", "builtins", "throws", "deep", "nif", "dirty"]


def own_frames(stack):
    """Without their module and arity, or the stubs of NIFs. Recursion is counted once."""
    matches = [re.fullmatch(r"chain:(?!native_)(\w+)/\d", name) for name in stack.user]
    names = [match[1] for match in matches if match]
    return [name for n, name in enumerate(names) if name != "deep" or names[n - 1] != name]


def misplaced(recorded):
    """The samples in which some a_b is not called by a, and the number of all in Erlang."""
    wrong, total = Counter(), 0
    for stack in recorded.stacks:
        chain, outcome = own_frames(stack), stack.labels["unwind"]
        if chain or outcome not in ("complete", "kernel-only"):
            total += stack.samples
            callers = [name.rpartition("_")[0] or "run" for name in chain[1:]]
            is_rooted = stack.user[5:6] == ("chain:run/1",)  # after the scheduler's frames
            if outcome != "complete" or not is_rooted or callers != chain[:-1]:
                wrong[outcome, *chain, "|", *stack.user[-2:]] += stack.samples
    return wrong, total


def assert_exact(recorded, at_least=500):
    wrong, total = misplaced(recorded)
    assert total >= at_least
    assert wrong.total() <= 0.01 * total, wrong
