"""Caches the site and the rule of each PC in compiled code and stubs."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.int_map import IntMap
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.hotspot.code_cache import (
    NO_SCOPE,
    CodeBlob,
    Nmethod,
    shared_calls,
)
from ebpfprof.runtimes.hotspot.cpu import AHEAD_BYTES, PROLOGUE_BYTES, FrameDepth
from ebpfprof.runtimes.hotspot.loops import NO_SCOPES, PolledLoops, Scopes
from ebpfprof.runtimes.hotspot.methods import NO_INDEX, JavaMethod, ScopeFrame
from ebpfprof.runtimes.hotspot.rules import UNREADABLE
from ebpfprof.runtimes.hotspot.vm import Vm
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import Site

UNKNOWN: Final = "[unknown Java method]"
FROZEN: Final = "[frozen frames]"

_PATH: Final = "[java]"
_SWEEP_INTERVAL_NS: Final = 20_000_000_000
_UNUSED_EXPIRY_NS: Final = 60_000_000_000
_MAX_ENTRIES: Final = 200_000
_MAX_KEPT_BYTES: Final = 64 << 20
_MAX_SEARCHED_BYTES: Final = 256 << 10
# The cost of a search for loops grows with the code's size, so larger methods need more samples.
_MIN_SAMPLES: Final = 3
_BYTES_PER_SAMPLE: Final = 256
_TRAP_BLOB: Final = "UncommonTrapBlob"
_MISSING_BY_NAME: Final = {UNKNOWN: UNKNOWN_FUNCTION, FROZEN: MissingFrames(Outcome.FROZEN_FRAMES)}
_NOT_READ: Final = -2
_NOT_BETWEEN: Final = -1
_BETWEEN: Final = " [or code inlined in it]"
_BETWEEN_WARNING: Final = (
    "Java frames that end in [or code inlined in it] lie between safepoints, where the JVM keeps "
    "no record: start it with -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints."
)


@mypyc_attr(acyclic=True)
class PcInfo:
    """What is known about one PC. `next` can form cycles, which PcCache must break."""

    def __init__(self, blob: CodeBlob, pc: int) -> None:
        # The fields that every frame uses come first, to share a cache line.
        self.blob = blob
        self.pc = pc
        self.next: PcInfo | None = None  # the return address that was last asked for after it
        self.rule: Rule | None = None  # in compiled code
        self.site: Site | None = None  # made on first use: a search never names most PCs
        self.depth = 0  # in compiled code: from SP to the return address
        self.is_described = False  # it has its own record, as every call of a method does
        self.is_in_wrapper = False
        self.is_deoptimised = False  # this PC replaces the real return address
        self.awaits_loops = False  # loops are searched only in hot methods
        self.scope = NO_SCOPE
        # For a PC between two safepoints, which has no record: the scope of the earlier one.
        self.earlier_scope = _NOT_BETWEEN
        self.loop_scopes = NO_SCOPES  # for such a PC: the scopes in its loop
        self.call_target = _NOT_READ
        self.ahead = b""  # in stubs: the code from here on


class PcCache:
    def __init__(self, vm: Vm) -> None:
        self._vm = vm
        self._cpu = vm.cpu
        self._returns: IntMap[PcInfo] = IntMap()
        self._interrupted: IntMap[PcInfo] = IntMap()
        self._rules: dict[int, Rule] = {}
        self._plain_sites: dict[tuple[str, ...], Site] = {}
        self._between: dict[Function, Function] = {}
        self._interpreted_sites = 0
        self._sweep_due = 0
        self._trap = 0
        self._last: PcInfo | None = None
        self._context = vm.memory.context

    def begin_sample(self, now: int) -> None:
        vm = self._vm
        entries = int(self._returns.count + self._interrupted.count) + len(vm.methods)
        is_full = (
            entries + self._interpreted_sites > _MAX_ENTRIES
            or vm.code_cache.kept_bytes > _MAX_KEPT_BYTES
        )
        if is_full or now >= self._sweep_due:
            self._sweep_due = now + _SWEEP_INTERVAL_NS
            oldest = 1 << 64 if is_full else now - _UNUSED_EXPIRY_NS
            vm.code_cache.expire(oldest)
            vm.methods.expire(oldest)
            self.unlink()
            self._returns = self._returns.only(lambda info: not info.blob.is_freed)
            self._interrupted = self._interrupted.only(lambda info: not info.blob.is_freed)
            self._rules, self._plain_sites, self._between = {}, {}, {}
            self._interpreted_sites = 0

    def unlink(self) -> None:
        """Breaks the reference cycles that recursion makes, which would outlive their code."""
        for info in [*self._returns.values(), *self._interrupted.values()]:
            info.next = None

    def at(self, pc: int, is_interrupted: bool) -> PcInfo | None:
        """Most frames have the same caller as the last time, which saves a lookup."""
        validator, last = self._vm.code_validator, None if is_interrupted else self._last
        info = None if last is None else last.next
        if info is None or info.pc != pc or not validator.is_valid(info.blob, info.is_described):
            info = self._look_up(pc, is_interrupted)
            if last is not None:
                last.next = info
        self._last = info
        if info is not None and info.awaits_loops:
            self._count_for_loops(info, is_interrupted)
        return info if info is not None and validator.now >= info.blob.valid_since else None

    def call_target(self, info: PcInfo) -> int:
        if info.call_target == _NOT_READ:
            size = self._cpu.call_bytes
            target = self._cpu.call_target(self._vm.memory.read(info.pc - size, size), info.pc)
            info.call_target = self._past_trampoline(info.blob, target)
        return info.call_target

    def ahead(self, info: PcInfo) -> bytes:
        info.ahead = info.ahead or self._code_from(info.pc, info.blob)
        return info.ahead

    def site_of(self, info: PcInfo) -> Site:
        site, blob = info.site, info.blob
        if site is not None:
            return site
        if isinstance(blob, Nmethod):
            if info.earlier_scope == _NOT_BETWEEN:
                site = self._compiled_site(blob, info.scope)
            else:
                site = self._site_between(blob, info.earlier_scope, info.scope, info.loop_scopes)
            if site is None:
                return self.plain_site(UNKNOWN)
        else:
            start, name = self._vm.stub_names.around(info.pc)
            site = blob.sites.get(start)
            if site is None:
                site = blob.sites[start] = self.plain_site(self._vm.memory.text(name) or blob.name)
        info.site = site
        return site

    def method_site(self, method: JavaMethod, index: int) -> Site:
        if index == NO_INDEX or not self._context.with_lines:
            if method.site is None:
                method.site = self._site([method.line_at(NO_INDEX)])
            return method.site
        site = method.sites.get(index)
        if site is None:
            site = method.sites[index] = self._site([method.line_at(index)])
            self._interpreted_sites += 1
        return site

    def plain_site(self, *names: str) -> Site:
        """For code without a source file. The names start innermost."""
        site = self._plain_sites.get(names)
        if site is None:
            lines = [Line(Function(name, name), 0) for name in names]
            site = self._plain_sites[names] = self._site(lines)
            site.missing = _MISSING_BY_NAME.get(names[0])
        return site

    def _look_up(self, pc: int, is_interrupted: bool) -> PcInfo | None:
        pcs = self._interrupted if is_interrupted else self._returns
        info = pcs.get(pc)
        if info is None or not self._vm.code_validator.is_valid(info.blob, info.is_described):
            blob = self._vm.code_cache.blob_at(pc, not is_interrupted)
            if blob is None:
                return None
            if info is not None:
                info.next = None
            info = PcInfo(blob, pc)
            pcs.put(pc, info)
            if isinstance(blob, Nmethod):
                self._describe(info, blob, is_interrupted)
        return info

    def _compiled_site(self, blob: Nmethod, scope: int) -> Site | None:
        methods = self._vm.methods
        if scope == NO_SCOPE:
            if blob.site is None and (method := methods.at(blob.method, blob.read_at)):
                blob.site = self.method_site(method, NO_INDEX)
            return blob.site
        site = blob.sites.get(scope)
        if site is None and (lines := self._lines_of(blob, blob.calls_in(scope))):
            site = blob.sites[scope] = self._site(lines)
        return site

    def _site_between(self, blob: Nmethod, earlier: int, later: int, loop: Scopes) -> Site | None:
        """The code between two records may belong to either, or to a method that has none."""
        site = blob.shared_sites.get((earlier, later, loop))
        if site is not None:
            return site
        before, after = blob.calls_in(earlier), blob.calls_in(later)
        shared = shared_calls(before, after)
        has_deeper_record = len(shared) < max(len(before), len(after))
        looping = _shared_by_all(blob, loop)
        if len(looping) > len(shared):
            shared, has_deeper_record = looping, False
        lines = self._lines_of(blob, shared)
        if not lines:
            return None
        function = lines[0].function
        if shared[0].index == NO_INDEX:
            lines[0] = Line(function, 0)
        if has_deeper_record or blob.inlines_into(shared[0].method):
            lines.insert(0, Line(self._with_inlined(function), 0))
        site = blob.shared_sites[earlier, later, loop] = self._site(lines)
        return site

    def _with_inlined(self, function: Function) -> Function:
        """Stands for a method, or for any code that is inlined in it."""
        found = self._between.get(function)
        if found is None:
            name, symbol = function.name + _BETWEEN, function.system_name + _BETWEEN
            found = self._between[function] = Function(name, symbol)
            self._context.warn(_BETWEEN_WARNING)
        return found

    def _lines_of(self, blob: Nmethod, calls: list[ScopeFrame]) -> list[Line]:
        """Empty if any of the methods cannot be read."""
        lines = []
        for call in calls:
            method = self._vm.methods.at(call.method, blob.read_at)
            if method is None:
                return []
            lines.append(method.line_at(call.index))
        return lines

    def _site(self, lines: list[Line]) -> Site:
        return self._context.make_site(_PATH, lines, UNREADABLE)

    def _describe(self, info: PcInfo, blob: Nmethod, is_interrupted: bool) -> None:
        cpu, pc, info.is_in_wrapper = self._cpu, info.pc, blob.is_wrapper
        is_handler = pc in (blob.deopt_handler, blob.handle_deopt_handler)
        if is_handler and not (is_interrupted or blob.is_wrapper):
            info.is_deoptimised = True
            return
        info.scope, is_exact = blob.scope_from(pc + 1 if is_interrupted else pc)
        info.is_described = is_exact and not is_interrupted
        depth = self._depth_on_entry(blob, pc) if is_interrupted else None
        if depth is not None:
            info.scope = NO_SCOPE
        elif info.is_described:
            depth = (blob.frame_bytes - 8 + cpu.extra_bytes_in_call(self._vm.memory.read, pc), True)
        else:
            depth = cpu.depth_from_code_ahead(self._code_from(pc, blob), blob.frame_bytes)
            if not (blob.records_all_pcs or blob.is_wrapper):
                info.earlier_scope = blob.scope_before(pc + 1 if is_interrupted else pc)
                info.awaits_loops = True
        if is_interrupted and not blob.is_wrapper and blob.call_stubs <= pc < blob.handlers:
            depth, info.site = cpu.no_frame, self.plain_site("static call stub")
        info.depth, has_record = max(depth[0], cpu.no_frame[0]), depth[1]
        key = 2 * info.depth + int(has_record)
        info.rule = self._rules.get(key)
        if info.rule is None:
            info.rule = self._rules[key] = cpu.sized_rule(info.depth + 8, has_record)

    def _count_for_loops(self, info: PcInfo, is_interrupted: bool) -> None:
        blob = info.blob
        if not isinstance(blob, Nmethod):
            return
        if not blob.are_loops_read:
            blob.samples_between += 1
            size = blob.call_stubs - blob.entry
            if blob.samples_between < _MIN_SAMPLES + size // _BYTES_PER_SAMPLE:
                return
            blob.loops, blob.are_loops_read = self._read_loops(blob), True
        info.awaits_loops = False
        if blob.loops is not None and info.pc < blob.call_stubs:
            pc = info.pc if is_interrupted else info.pc - 1
            info.loop_scopes, info.site = blob.loops.scopes_around(pc - blob.entry), None

    def _read_loops(self, blob: Nmethod) -> PolledLoops | None:
        """Only a poll in an inlined method gives more detail than the neighbouring records."""
        records, size = blob.records(), blob.call_stubs - blob.entry
        inlined = [at for at, scope in records.items() if blob.is_inlined(scope)]
        if not inlined or size > _MAX_SEARCHED_BYTES:
            return None
        code = self._vm.memory.read(blob.entry, size)
        if not any(self._cpu.is_poll(code, at) for at in inlined):
            return None
        blob.kept_bytes += size
        entry = blob.osr_entry - blob.entry if blob.entry < blob.osr_entry < blob.end else 0
        return PolledLoops(
            self._cpu,
            code,
            entry,
            records,
            lambda at: self._is_trap(self._past_trampoline(blob, blob.entry + at)),
        )

    def _past_trampoline(self, blob: CodeBlob, target: int) -> int:
        is_own = blob.contains(target)
        return self._cpu.trampoline_target(self._vm.memory.read, target) if is_own else target

    def _is_trap(self, address: int) -> bool:
        """The VM has one such routine, and never moves it."""
        if not self._trap:
            blob = self._vm.code_cache.blob_at(address)
            if blob is not None and blob.name == _TRAP_BLOB:
                self._trap = address
        return address == self._trap

    def _code_from(self, pc: int, blob: CodeBlob) -> bytes:
        return self._vm.memory.read(pc, min(AHEAD_BYTES, blob.end - pc))

    def _depth_on_entry(self, blob: Nmethod, pc: int) -> FrameDepth | None:
        if pc < blob.entry or not blob.frame_bytes:
            return self._cpu.no_frame
        entry = blob.osr_entry if blob.entry < blob.osr_entry <= pc else blob.entry
        if pc - entry >= PROLOGUE_BYTES:
            return None
        if blob.prologue is None or blob.prologue.entry != entry:
            blob.prologue = self._cpu.prologue(
                entry, self._vm.memory.read_some(entry, PROLOGUE_BYTES)
            )
        return self._cpu.depth_in(blob.prologue, pc, blob.frame_bytes)


def _shared_by_all(blob: Nmethod, scopes: Scopes) -> list[ScopeFrame]:
    shared: list[ScopeFrame] | None = None
    for scope in scopes:
        calls = blob.calls_in(scope)
        shared = calls if shared is None else shared_calls(shared, calls)
        if len(shared) <= 1:
            break
    return shared or []
