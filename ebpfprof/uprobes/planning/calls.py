"""Plans the probes of a trace."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ebpfprof import fs
from ebpfprof.binary.elf import Elf
from ebpfprof.uprobes.planning.copied_code import CopiedCode
from ebpfprof.uprobes.planning.dwarf.inlining import TracedInstance
from ebpfprof.uprobes.planning.dwarf.parameters import TypeKind
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions
from ebpfprof.uprobes.planning.inner_sites import EnclosingFunctions, inlined_entry, return_sites
from ebpfprof.uprobes.planning.matches import Chooser, FunctionMatch, FunctionMatcher
from ebpfprof.uprobes.planning.patterns import (
    Argument,
    FunctionPattern,
    Signature,
    by_abi,
    clone_changes,
    result_values,
    types_of,
)
from ebpfprof.uprobes.planning.sites import ExitKind, ProbeSites, probe_sites_of, unwinder_entries
from ebpfprof.uprobes.planning.trace_tables import (
    FunctionCopy,
    ProbePoint,
    TracedFunction,
    TraceTables,
    ValueSlot,
)
from ebpfprof.uprobes.specs import (
    MAX_FETCH_ARGS,
    FetchArg,
    Probe,
    ProbeAction,
    ProbePlan,
    ProbeSpec,
    return_address,
)

_TAIL_CALLS = (ExitKind.TAIL_CALL, ExitKind.COMPUTED)
_MAX_DWARF_SPECS = 2048  # half of the table of specs


class TraceSelection(NamedTuple):
    """What the user has asked to trace."""

    patterns: Sequence[FunctionPattern]
    arguments: Sequence[Signature] = ()
    results: Sequence[Signature] = ()
    choose: Chooser | None = None


class ProbeLimits(NamedTuple):
    """The most probes of each kind in one file."""

    return_sites: int = 1024
    inlined: int = 50_000


FOR_SINGLE_PROBES = ProbeLimits(return_sites=32, inlined=1000)


class CallPlanner:
    """Plans a trace file by file, and fills in the tables that explain each probe's hits."""

    def __init__(self, selection: TraceSelection, warn: Callable[[str], None]) -> None:
        self.selection = selection
        self.warn = warn
        self.limits = ProbeLimits()
        with_parameters = bool(selection.arguments or selection.results)
        self.matches = FunctionMatcher(selection.patterns, with_parameters, selection.choose)
        self.tables = TraceTables()
        self.traced = self.tables.traced
        self.with_tail_calls: set[str] = set()  # symbols that other files may call
        self.dwarf_specs: set[ProbeSpec] = set()  # specs whose arguments were located by DWARF
        self._copied_code: dict[tuple[str, int, str], CopiedCode] = {}

    def plan(self, functions: FileFunctions, refusal: str) -> ProbePlan:
        matches = self.matches.find_in(functions)
        if refusal:
            for match in matches:
                self.add(match, functions).refusal = refusal
            return ProbePlan({})
        file = _FilePlan(self, functions)
        has_probes = file.trace(matches)
        file.add_unwinders()
        return ProbePlan(file.probes(), not has_probes, file.return_probes())

    def return_probe(self, functions: FileFunctions, address: int) -> Probe | None:
        """The probe for a return address that a hit has reported. None if it cannot be probed."""
        elf = functions.tables.elf
        key = functions.path, elf.size, elf.build_id
        functions.copied = self._copied_code[key] = self._copied_code.get(key) or functions.copied
        caller = EnclosingFunctions(functions).caller_at(address)
        return _FilePlan(self, functions).return_probe(address, caller) if caller else None

    def add(self, match: FunctionMatch, functions: FileFunctions) -> TracedFunction:
        is_go = any(function.is_go for function, _ in match.out_of_line)
        traced = TracedFunction(len(self.traced), match.name, functions.path, match.start, is_go)
        traced.source = match.source
        self.traced.append(traced)
        return traced

    def has_probes(self) -> bool:
        return any(not traced.refusal for traced in self.traced)


class _FilePlan:
    def __init__(self, planner: CallPlanner, functions: FileFunctions) -> None:
        self._planner = planner
        self._functions = functions
        self._arch = functions.code.arch
        self._call_bytes = functions.code.scanner.pushed_by_call
        self._enclosing = EnclosingFunctions(functions)
        self._points: dict[int, ProbePoint] = {}
        self._entered: dict[FunctionCopy, tuple[ElfFunction, ProbeSites]] = {}
        self._arguments: dict[FunctionCopy, list[Argument]] = {}
        self._dwarf_points: set[ProbePoint] = set()
        self._constants: Elf | None = None

    def trace(self, matches: list[FunctionMatch]) -> bool:
        traced = [(self._add(match), match) for match in matches]
        refusals = {
            function: [self._add_entry(function, *each) for each in match.out_of_line]
            for function, match in traced
        }
        for copy, (_, sites) in self._entered.items():
            self._add_exits(copy, sites)
        self._mark_tail_calls()

        room = self._planner.limits.inlined
        inlined = [(at, f, c) for f, match in traced for c in match.inlined for at in c.entries]
        for number, (at, function, instance) in enumerate(sorted(inlined, key=lambda e: e[0])):
            is_probed = number < room and self._add_inlined_entry(function, instance, at)
            refusals[function].append(
                "" if is_probed else "none of its inlined copies can be probed"
            )
        for function, reasons in refusals.items():
            if all(reasons):
                function.refusal = reasons[0]
            else:
                function.unprobed = sum(map(bool, reasons))
        return bool(self._points)

    def add_unwinders(self) -> None:
        """Their hits give the end time of the calls that an exception or longjmp leaves."""
        for function, entry in unwinder_entries(self._functions):
            self._point(entry, function).is_unwinder = True

    def probes(self) -> dict[int, Probe]:
        points = sorted(self._points.values(), key=lambda point: point.is_entry)
        return {point.address: self._probe(point, _action_at(point)) for point in points}

    def return_probes(self) -> dict[int, Probe]:
        """Return sites come first, since a tail callee's exits may be far hotter."""
        planner = self._planner
        callees = [f for copy, (f, _) in self._entered.items() if copy.has_tail_calls]
        planner.with_tail_calls |= {name for f in callees if f.is_global for name in f.aliases}
        starts, limit = {function.start for function in callees}, planner.limits.return_sites
        sites, unreached = return_sites(self._functions, starts, planner.with_tail_calls, limit)
        probes = {address: self.return_probe(address, caller) for address, caller in sites.items()}
        return probes | self._callee_probes(unreached, limit - len(probes))

    def _callee_probes(self, starts: set[int], room: int) -> dict[int, Probe]:
        """Probes tail callees where no return site is known, so that first calls get a time.

        Like those on return sites, these probes are removed when they are hit too often.
        """
        jumps: dict[int, list[ProbePoint]] = {}
        for point in self._points.values():
            copy, exit_ = point.copy, point.exit
            if copy and copy.start in starts and exit_ and exit_.kind is ExitKind.TAIL_CALL:
                jumps.setdefault(exit_.target, []).append(point)
        probes: dict[int, Probe] = {}
        for target in [target for target in jumps if target and target not in self._points][:room]:
            exits = self._enclosing.callee_returns(target)
            addresses = [each.address for each in exits]
            if len(probes) + len(exits) > room or any(at in self._points for at in addresses):
                continue
            for jump in jumps[target]:
                jump.callee_returns = addresses
            for each in exits:
                point = ProbePoint(each.address, False, self._call_bytes)
                point.exit = each
                probes[each.address] = self._probe(point, ProbeAction.REPORT_RETURN)
        return probes

    def return_probe(self, address: int, caller: ElfFunction) -> Probe:
        point = ProbePoint(address, caller.is_go, self._call_bytes)
        return self._probe(point, ProbeAction.REPORT_RETURN)

    def _add(self, match: FunctionMatch) -> TracedFunction:
        traced, selection = self._planner.add(match, self._functions), self._planner.selection
        traced.word_size = self._arch.word_size
        traced.argument_types = types_of(match.names, selection.arguments)
        traced.result_type = "".join(types_of(match.names, selection.results))
        if "str" in (*traced.argument_types, traced.result_type):
            if self._constants is None:  # hits are still decoded after the file is closed
                self._constants = Elf(fs.content_for(self._planner, self._functions.tables.elf.fd))
            traced.constants = self._constants
        return traced

    def _point(self, address: int, function: ElfFunction) -> ProbePoint:
        point = ProbePoint(address, function.is_go, self._call_bytes)
        return self._points.setdefault(address, point)

    def _add_entry(
        self, traced: TracedFunction, function: ElfFunction, instance: TracedInstance | None
    ) -> str:
        """Returns why the copy gets no probe; empty if it gets one."""
        sites = probe_sites_of(function, self._functions)
        if sites.refusal or sites.entry in self._points:
            return sites.refusal or "it begins where another function does"
        copy, changes = FunctionCopy(traced, function.start, sites), clone_changes(function.name)
        copy.aliases, copy.has_result = function.aliases, changes <= {"constprop", "specialized"}
        if function.name != traced.name:
            traced.clones += 1
            copy.is_part = "part" in changes
            copy.is_counted = not (copy.is_part and instance)
        if instance and instance.prototype and instance.prototype.result.kind is TypeKind.FLOAT:
            copy.has_result = False
        traced.entry_only = traced.entry_only or sites.entry_only
        point = self._point(sites.entry, function)
        point.copy, point.is_entry = copy, True
        self._entered[copy] = function, sites
        if instance and instance.prototype and instance.prototype.parameters and not traced.is_go:
            self._locate_arguments(copy, instance, point, follows_abi=not changes)
        elif not changes:
            self._arguments[copy] = by_abi(self._arch, traced.argument_types, function.is_go)
        return ""

    def _add_inlined_entry(self, traced: TracedFunction, instance: TracedInstance, at: int) -> bool:
        traced.inlined += 1
        traced.may_lack_repeats |= not instance.has_entry
        if (around := self._enclosing.around(at)) is None:
            return False
        function, body = around
        address = inlined_entry(at, instance, body)
        if address is None:
            return False
        copy, point = FunctionCopy(traced, address, None), self._point(address, function)
        point.inlined.append(copy)
        if instance.entries.count(at) == 1 and address >= at and not function.is_go:
            self._locate_arguments(copy, instance, point, follows_abi=False)
        return True

    def _locate_arguments(
        self, copy: FunctionCopy, instance: TracedInstance, point: ProbePoint, follows_abi: bool
    ) -> None:
        count = len(copy.function.argument_types)
        if count and instance.prototype:
            from ebpfprof.uprobes.planning.dwarf.locations import ArgumentLocator  # noqa: PLC0415 - pyelftools is slow

            code, is_entry = self._functions.code, not copy.is_inlined
            locations = ArgumentLocator(code, instance.prototype, point.address, is_entry)
            self._arguments[copy] = locations.arguments(count, follows_abi)
            if not follows_abi:
                self._dwarf_points.add(point)

    def _add_exits(self, copy: FunctionCopy, sites: ProbeSites) -> None:
        points = (self._points.get(exit_.address) for exit_ in sites.exits)
        if any(point and point.copy is not copy for point in points):
            copy.function.entry_only = copy.entry_only = "it shares code with another function"
            return
        for exit_ in sites.exits:
            point = self._point(exit_.address, self._entered[copy][0])
            point.copy, point.exit = copy, exit_

    def _mark_tail_calls(self) -> None:
        """Skips tail calls that only reach traced functions, whose own probes see the end."""
        timed = {copy.start: copy for copy in self._entered if not copy.entry_only}
        callers: dict[int, list[FunctionCopy]] = {}
        for copy in timed.values():
            for exit_ in self._entered[copy][1].exits:
                if exit_.kind in _TAIL_CALLS:
                    callee = timed.get(exit_.target)
                    is_seen = callee and (callee.is_counted or callee.function is copy.function)
                    callers.setdefault(exit_.target if is_seen else 0, []).append(copy)
        waiting = [start for start in callers if start not in timed]
        while waiting:
            for copy in callers.pop(waiting.pop(), []):
                copy.has_tail_calls = True
                waiting.append(copy.start)

    def _probe(self, point: ProbePoint, action: ProbeAction) -> Probe:
        arch, exit_, points = self._arch, point.exit, self._planner.tables.points
        values = [FetchArg(arch.pc)]
        if action is ProbeAction.REPORT_WITH_CALLER:
            values.append(return_address(arch))
        if point.is_go and (goroutine := arch.calling.goroutine) >= 0:
            # Go moves stacks, and moves goroutines between threads. The depth stays the same.
            point.goroutine_value = len(values)
            stack_top = FetchArg(goroutine, displacement=arch.word_size, is_memory=True)
            values += [FetchArg(goroutine), stack_top]
        if exit_ and (exit_.condition >= 0 or exit_.operand):
            point.exit_value = len(values)
            values.append(FetchArg(*exit_.operand or (arch.calling.flags,)))
        # Any probe except an entry probe may also be on a return site.
        results = self._planner.selection.results
        if results and (not point.is_entry or (exit_ and exit_.kind is ExitKind.RETURN)):
            is_string = any("str" in signature.types for signature in results)
            if found := result_values(arch, is_string, point.is_go):
                point.result_value = len(values)
                values += found

        dwarf_specs = self._planner.dwarf_specs
        if point not in self._dwarf_points or len(dwarf_specs) < _MAX_DWARF_SPECS:
            for copy in [point.copy, *point.inlined] if point.is_entry else point.inlined:
                if copy in self._arguments:
                    copy.arguments = _slots(copy.function, self._arguments[copy], values)
        spec = ProbeSpec(action, tuple(values), exit_.sp_offset if exit_ else 0)
        if point in self._dwarf_points:
            dwarf_specs.add(spec)
        points.append(point)
        return Probe(len(points) - 1, spec)


def _action_at(point: ProbePoint) -> ProbeAction:
    if point.is_entry and point.copy and point.copy.has_tail_calls:
        return ProbeAction.REPORT_WITH_CALLER
    return ProbeAction.REPORT_WITH_STACK if point.is_entry or point.inlined else ProbeAction.REPORT


def _slots(
    function: TracedFunction, arguments: list[Argument], values: list[FetchArg]
) -> list[ValueSlot]:
    """Appends the arguments to `values`, and returns where each of them is."""
    slots = []
    for name, each in zip(function.argument_types, arguments, strict=False):
        needed = [each.value._replace(is_string=name == "str")] if each.value else []
        needed += [each.length] if each.length else []
        if name == "_" or len(values) + len(needed) > MAX_FETCH_ARGS:
            needed = []
        position = len(values) if needed else -1
        slots.append(ValueSlot(position, each.constant, each.size, each.is_signed))
        values += needed
    return slots
