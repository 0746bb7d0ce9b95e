"""Unwinds regular expressions, which PHP has PCRE compile to machine code."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.unknown_code import UnknownCode
from ebpfprof.runtimes.php.jit import return_address_by
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor

_MAX_MAPPINGS: Final = 1024


class PatternRules:
    def __init__(self, context: RuntimeContext, pid: int, php_path: str) -> None:
        self._code = UnknownCode(context, pid)
        self._php_path = php_path  # it may have its own copy of PCRE
        self._mappings: set[int] = set()  # the starts of those in which a pattern has run

    def rule_at(self, cursor: FrameCursor) -> Rule | None:
        """None unless PCRE has called the code, or a pattern has, as one of its subroutines."""
        rule = self._code.rule_at(cursor)
        own, callers = (
            cursor.space.find(cursor.pc),
            cursor.space.find(return_address_by(rule, cursor)),
        )
        if own is None or callers is None:
            return None
        path = callers.origin.path
        if path != self._php_path and "/libpcre" not in path:
            return rule if int(callers.start) in self._mappings else None
        if len(self._mappings) < _MAX_MAPPINGS:
            self._mappings.add(int(own.start))
        return rule
