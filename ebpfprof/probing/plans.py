"""The probes that a file is to get, and the protocol of those who choose them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ebpfprof.probing.functions import Function, Functions
from ebpfprof.probing.recipes import Recipe
from ebpfprof.probing.sites import ExitKind, Sites, sites_of

# Frames are left through these without a return.
UNWINDERS = (
    "_Unwind_RaiseException",
    "longjmp",
    "_longjmp",
    "siglongjmp",
    "__longjmp_chk",
    "runtime.gopanic",
)


class Probe(NamedTuple):
    number: int
    recipe: Recipe


class Plan(NamedTuple):
    probes: dict[int, Probe]  # by link address. Entries come last, so that none lacks its exits.
    is_auxiliary: bool = False  # of use only in a process that has other probes


class Planner(Protocol):
    def plan(self, functions: Functions, refusal: str) -> Plan:
        """`refusal` is why the kernel can probe nothing in this file, if so."""


def unwinders(functions: Functions) -> Iterator[tuple[Function, int]]:
    """Each with the address of its entry probe."""
    found = {f.start: f for named in functions.named(UNWINDERS).values() for f in named}
    for function in found.values():
        if not (sites := sites_of(function, functions)).refusal:
            yield function, sites.entry


class Continuations:
    """The functions in which calls end, when they go on by tail calls within the file."""

    def __init__(self, functions: Functions, limit: int) -> None:
        self._functions = functions
        self._limit = limit
        self._sites: dict[int, Sites] = {}

    def sites_of(self, function: Function) -> Sites:
        if function.start not in self._sites:
            self._sites[function.start] = sites_of(function, self._functions)
        return self._sites[function.start]

    def reached_from(self, function: Function) -> dict[int, Function]:
        """By their starts: the function, and up to a limit those whose exits are certain."""
        reached = {function.start: function}
        waiting = [function]
        while waiting:
            for exit_ in self.sites_of(waiting.pop()).exits:
                is_direct = exit_.kind is ExitKind.TAIL_CALL and exit_.target
                if is_direct and exit_.target not in reached and len(reached) < self._limit:
                    callee = self._functions.covering(exit_.target)
                    if callee and callee.start == exit_.target and self.is_certain(callee):
                        reached[callee.start] = callee
                        waiting.append(callee)
        return reached

    def is_certain(self, function: Function) -> bool:
        sites = self.sites_of(function)
        return not (sites.doubt or sites.refusal)
