"""Who calls a function, and whom it calls."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from ebpfprof.profile.model import Profile
from ebpfprof.report.stacks import named_stacks


class Neighbours(NamedTuple):
    own: int
    total: int
    callers: Counter[str]
    callees: Counter[str]


def neighbours(profile: Profile, function: str) -> Neighbours:
    """By the weight of the stacks that hold each call.

    As in pprof, a stack counts once for a call that it repeats, and direct recursion is no call.
    """
    own = total = 0
    callers: Counter[str] = Counter()
    callees: Counter[str] = Counter()
    for names, weight in named_stacks(profile, through=function):
        total += weight
        if names[0] == function:
            own += weight
        first = names.index(function)
        around = names[max(first - 1, 0) : first + 2] if names.count(function) == 1 else names
        for callee, caller in set(pairwise(around)):
            if callee == function != caller:
                callers[caller] += weight
            elif caller == function != callee:
                callees[callee] += weight
    return Neighbours(own, total, callers, callees)
