"""Unwinds regular expressions, which PHP has PCRE compile to machine code."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.unknown_code import UnknownCode
from ebpfprof.runtimes.php.jit import return_address_by
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor

_MAX_KNOWN_FRAMES: Final = 16


class PatternRules:
    def __init__(self, context: RuntimeContext, pid: int, php_path: str) -> None:
        self._code = UnknownCode(context, pid)
        self._php_path = php_path  # it may have its own copy of PCRE
        self._known: dict[int, tuple[Rule, int]] = {}  # by size, with the return address

    def rule_at(self, cursor: FrameCursor) -> Rule | None:
        """None unless PCRE has called the code.

        A pattern's frame keeps its size. Where its instructions do not show that size, as in its
        subroutines, an earlier frame's rule counts if it leads to the same caller.
        """
        rule = self._code.rule_at(cursor)
        caller = return_address_by(rule, cursor)
        if not caller:
            for known, its_caller in self._known.values():
                if return_address_by(known, cursor) == its_caller:
                    return known
            return None
        if not self._is_in_pcre(cursor, caller):
            return None
        if len(self._known) == _MAX_KNOWN_FRAMES:
            del self._known[next(iter(self._known))]
        self._known[int(rule.size)] = rule, int(caller)
        return rule

    def _is_in_pcre(self, cursor: FrameCursor, address: i64) -> bool:
        mapping = cursor.space.find(address)
        path = mapping.origin.path if mapping else ""
        return path == self._php_path or "/libpcre" in path
