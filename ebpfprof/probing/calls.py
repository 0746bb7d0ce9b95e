"""Where a trace's probes go."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.binary.elf import Elf
from ebpfprof.probing.continuations import Continuations
from ebpfprof.probing.functions import Function, Functions
from ebpfprof.probing.matches import Matches
from ebpfprof.probing.patterns import Pattern
from ebpfprof.probing.plans import Plan, Probe, unwinders
from ebpfprof.probing.points import Point, Traced, TraceTables
from ebpfprof.probing.recipes import Action, Recipe, Value
from ebpfprof.probing.signatures import Signature, argument_values, result_values, types_of
from ebpfprof.probing.sites import ExitKind, Sites


class Selection(NamedTuple):
    patterns: Sequence[Pattern]
    arguments: Sequence[Signature] = ()
    results: Sequence[Signature] = ()


class CallPlanner:
    def __init__(self, selection: Selection, tell: Callable[[str], None]) -> None:
        self.selection = selection
        self.tell = tell
        self.matches = Matches(selection.patterns)
        self.tables = TraceTables()
        self.traced = self.tables.traced

    def plan(self, functions: Functions, refusal: str) -> Plan:
        matched = self.matches.among(functions)
        if refusal:
            for function in matched:
                self.add(function, Sites(0, (), (), refusal=refusal), functions.path)
            return Plan({})
        file = _FilePlan(self, functions)
        has_probes = file.trace(matched)
        file.watch_unwinders()
        return Plan(file.probes(), is_auxiliary=not has_probes)

    def add(self, function: Function, sites: Sites, path: str) -> Traced:
        self.traced.append(traced := Traced(len(self.traced), function, sites, path))
        return traced

    def has_probes(self) -> bool:
        return any(not traced.refusal for traced in self.traced)


class _FilePlan:
    def __init__(self, planner: CallPlanner, functions: Functions) -> None:
        self._planner = planner
        self._functions = functions
        self._arch = functions.code.arch
        self._continuations = Continuations(functions)
        self._points: dict[int, Point] = {}
        self._with_exits: dict[int, tuple[Function, Traced]] = {}
        self._returning_strings: set[int] = set()
        self._constants: Elf | None = None

    def trace(self, matched: list[Function]) -> bool:
        entered = [(function, self._enter(function)) for function in matched]
        certain = [(f, traced) for f, traced in entered if not (traced.doubt or traced.refusal)]
        self._with_exits = {function.start: (function, traced) for function, traced in certain}
        for function, traced in certain:
            for start, callee in self._continuations.reached_from(function).items():
                if start not in self._with_exits:
                    self._with_exits[start] = (callee, self._silent(callee))
                if traced.result_type == "str":
                    self._returning_strings.add(start)
        for function, traced in self._with_exits.values():
            self._leave(function, traced)
        return bool(self._points)

    def watch_unwinders(self) -> None:
        """A hit tells how long the frames that are about to be left have lasted."""
        for function, entry in unwinders(self._functions):
            self._points.setdefault(entry, Point(self._silent(function), entry)).is_unwinder = True

    def probes(self) -> dict[int, Probe]:
        probes, points = {}, self._planner.tables.points
        for point in sorted(self._points.values(), key=lambda point: point.is_entry):
            probes[point.address] = Probe(len(points), self._recipe(point))
            points.append(point)
        return probes

    def _enter(self, function: Function) -> Traced:
        sites, selection = self._continuations.sites_of(function), self._planner.selection
        if sites.entry in self._points:
            sites = sites._replace(refusal="it begins where another function does")
        traced = self._planner.add(function, sites, self._functions.path)
        traced.word_size = self._arch.word_size
        traced.argument_types = types_of(function, selection.arguments)
        traced.result_type = "".join(types_of(function, selection.results))
        if "str" in (*traced.argument_types, traced.result_type):
            if self._constants is None:  # hits are still read when the file has been let go of
                self._constants = Elf(fs.content_for(self._planner, self._functions.tables.elf.fd))
            traced.constants = self._constants
        if not sites.refusal:
            self._points[sites.entry] = point = Point(traced, sites.entry)
            point.is_entry = True
        return traced

    def _leave(self, function: Function, traced: Traced) -> None:
        exits = self._continuations.sites_of(function).exits
        if any(
            self._points[e.address].function is not traced
            for e in exits
            if e.address in self._points
        ):
            traced.doubt = "it shares code with another function"
            return
        for exit_ in exits:
            point = self._points.setdefault(exit_.address, Point(traced, exit_.address))
            point.exit = exit_
            point.is_followed = (
                exit_.kind is ExitKind.TAIL_CALL and exit_.target in self._with_exits
            )

    def _silent(self, function: Function) -> Traced:
        return Traced(-1, function, self._continuations.sites_of(function), self._functions.path)

    def _recipe(self, point: Point) -> Recipe:
        arch, function = self._arch, point.function
        values = [Value(arch.pc)]
        if function.is_go and (goroutine := arch.calling.goroutine) >= 0:
            # Go moves stacks, and goroutines between threads. What lasts is the depth.
            point.has_goroutine = True
            values += [Value(goroutine), Value(goroutine, -1, 1, arch.word_size, is_memory=True)]
        point.exit_values = len(values)
        values += self._exit_values(point)
        point.argument_values = len(values)
        if point.is_entry:
            values += argument_values(arch, function.argument_types, function.is_go)
        action = Action.REPORT_WITH_STACK if point.is_entry else Action.REPORT
        return Recipe(action, tuple(values), point.exit.sp_offset if point.exit else 0)

    def _exit_values(self, point: Point) -> list[Value]:
        exit_, function = point.exit, point.function
        if exit_ is None:
            return []
        if exit_.condition >= 0:
            return [Value(self._arch.calling.flags)]
        if exit_.operand:
            return [Value(*exit_.operand)]
        if exit_.kind is ExitKind.RETURN and self._planner.selection.results:
            is_string = function.start in self._returning_strings
            return result_values(self._arch, is_string, function.is_go)
        return []
