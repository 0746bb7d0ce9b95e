"""Names, lines and inlined calls in Go code, as Go's own profiler gives them."""

# Compiled with mypyc.

from ebpfprof.binary.parse_budget import ParseBudget
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.go.pclntab_records import GoCode, GoFunction, GoSymbol


class GoNamer:
    def __init__(self, code: GoCode, with_lines: bool, parse_budget: ParseBudget) -> None:
        self._code = code
        self._with_lines = with_lines
        self._parse_budget = parse_budget
        self._files: dict[int, str] = {}
        self._functions: dict[tuple[int, int], Function] = {}

    def frames_at(self, addresses: list[int]) -> dict[int, list[Line]]:
        """Those in Go code. They are in order, so each function's entry is decoded once."""
        frames = {}
        for address in addresses:
            self._parse_budget.tick()
            if function := self._code.function_at(address):
                frames[address] = self._lines(function, address)
        return frames

    def _lines(self, function: GoFunction, address: int) -> list[Line]:
        calls = function.calls_at(address)
        calls = [call for call in calls if not call[0].is_wrapper] or calls[-1:]
        if not self._with_lines:
            return [Line(self._function(symbol, -1), 0) for symbol, _ in calls]
        return [
            Line(self._function(symbol, function.file_at(at)), function.line_at(at))
            for symbol, at in calls
        ]

    def _function(self, symbol: GoSymbol, file: int) -> Function:
        function = self._functions.get((symbol.name_offset, file))
        if function is None:
            if file not in self._files:
                self._files[file] = self._code.file_name(file)
            name, path = self._code.name_of(symbol), self._files[file]
            self._parse_budget.keep(len(name) + len(path))
            function = Function(name, name, path, max(symbol.start_line, 0) if path else 0)
            self._functions[symbol.name_offset, file] = function
        return function
