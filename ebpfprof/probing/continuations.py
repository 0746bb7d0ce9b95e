"""Follows tail calls within a file, so that a call can be timed to its true end."""

from ebpfprof.probing.functions import Function, Functions
from ebpfprof.probing.sites import ExitKind, Sites, sites_of

_MAX_CALLEES = 8  # their other callers pay for the probes too


class Continuations:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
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
                if is_direct and exit_.target not in reached and len(reached) <= _MAX_CALLEES:
                    callee = self._functions.covering(exit_.target)
                    if callee and callee.start == exit_.target and self.sites_of(callee).is_certain:
                        reached[callee.start] = callee
                        waiting.append(callee)
        return reached
