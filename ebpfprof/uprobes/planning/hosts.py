"""The functions around probes that lie at neither an entry nor an exit."""

from contextlib import suppress

from ebpfprof.binary.elf import BadFileError
from ebpfprof.uprobes.planning.body import Body, DoubtError
from ebpfprof.uprobes.planning.functions import Function, Functions
from ebpfprof.uprobes.planning.sites import refusal_of


class Hosts:
    """It keeps the last one, so ask in the order of addresses."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._last: tuple[Function, Body | None] | None = None

    def around(self, address: int) -> tuple[Function, Body] | None:
        """None unless an instruction starts there, in code that can have probes."""
        if self._last is None or not self._last[0].start <= address < self._last[0].end:
            if (function := self._covering(address)) is None:
                return None
            self._last = function, self._body_of(function)
        function, body = self._last
        return (function, body) if body and address in body.instructions else None

    def _covering(self, address: int) -> Function | None:
        """Symbols are slow to read, and only they tell of Thumb code and Go."""
        tables, arch = self._functions.tables, self._functions.code.arch
        fde = tables.sound_dwarf_entry(address)
        if fde is None or arch.instruction_set_mask or tables.has_go:
            return self._functions.covering(address)
        return Function("", (), fde.start, fde.end, is_global=False, is_thumb=False, is_go=False)

    def _body_of(self, function: Function) -> Body | None:
        if function.start < function.end and not refusal_of(function, self._functions):
            with suppress(DoubtError, BadFileError):
                body = Body(self._functions.code, function.start)
                body.add(function.start, function.end)
                body.check_flow()
                return body
        return None
