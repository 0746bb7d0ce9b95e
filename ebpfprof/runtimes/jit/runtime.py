"""Frames in one process's JIT code."""

# Compiled with mypyc.

import os
from functools import partial
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import UPROBES_PAGE, Mapped, Sample
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.generated_names import stable_name
from ebpfprof.runtimes.jit.dialect import Dialect, text
from ebpfprof.runtimes.jit.sources import Sources
from ebpfprof.runtimes.jit.table import IN_DOUBT, Code
from ebpfprof.unwind.gaps import UNKNOWN_FUNCTION, MissingFrames
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import Cursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_MAX_AWAITED: Final = 16384
_FEW_FRAMES: Final = 500  # so that a stray one in a short recording brings no advice
_MAX_SITES: Final = 100_000
_RENAMING_INTERVAL_NS: Final = 100_000_000
_ASKING_INTERVAL_NS: Final = 100_000_000
_GUESSED: Final = MissingFrames(Outcome.CALLER_GUESSED)
_NOT_LISTED: Final = MissingFrames(Outcome.NOT_IN_JIT_MAP)


class _Awaited:
    """Code that has run before it was announced, as it does where a compiler buffers its file."""

    def __init__(self, site: Site, time: int, is_precompiled: bool) -> None:
        self.site = site
        self.time = time
        self.is_precompiled = is_precompiled
        self.frames = 0


class JitRuntime(Runtime):
    def __init__(
        self, host: RuntimeContext, pid: int, dialect: Dialect, parent: "JitRuntime | None" = None
    ) -> None:
        self._host = host
        self._pid = pid
        self._dialect = dialect
        self._claims_all: bool = dialect.claims_all
        self._no_map: MissingFrames = host.gap(Outcome.NO_JIT_MAP, dialect.advice)
        legacy = parent._sources.legacy() if parent else []
        self._sources: Sources = Sources(host, pid, dialect.dump_is_late, legacy)
        for mapped in [] if parent else host.mappings_of(pid):
            self._sources.follow(mapped)
        self._rule: Rule | None = None  # for the site at hand, if not its own
        self._sampled: list[dict[int, Site]] = []
        self._site_count = 0
        self._awaited: dict[int, _Awaited] = {}  # by address
        self._named_frames = 0
        self._reads = self._failed_reads = 0  # of instructions, for the rule at hand
        self._growths = 0
        self._renaming_due = 0
        self._asking_due = 0

    def open_files(self, time: int) -> None:
        """While the process is there."""
        self._sources.catch_up(time)

    def handles(self, sites: ImageSites) -> bool:
        return self._claims_all or sites.image.elf is None

    def site_at(self, cursor: Cursor) -> Site | None:
        self._rule = None
        if cursor.sites.image.elf is not None:
            return self._dialect.site_in_elf(cursor, self) if self._claims_all else None
        address = cursor.pc if cursor.is_interrupted else cursor.pc - 1
        code = self.code_at(address, cursor)
        return self.site_in(code, address, cursor) if code else self._nameless_site(cursor)

    def rule_for(self, site: Site, cursor: Cursor) -> Rule:
        return self._rule or site.rule

    def prefetch(self, sample: Sample) -> bool:
        """Most processes that make memory executable list no code."""
        return not (self._claims_all or self._sources.exist_at(sample.time))

    def follow(self, mapped: Mapped) -> None:
        self._sources.follow(mapped)

    def forked(self, pid: int) -> Runtime | None:
        return JitRuntime(self._host, pid, self._dialect, self)

    def close(self) -> None:
        if self._awaited:
            self._sources.finish()
            self._name_the_awaited()
        missed = sum(each.frames for each in self._awaited.values() if each.is_precompiled)
        if missed * 50 > self._named_frames + _FEW_FRAMES:
            self._host.warn(self._dialect.advice_on_precompiled)
        self._sources.close()

    def code_at(self, address: int, cursor: Cursor) -> Code | None:
        time = cursor.sample.time
        code = self._sources.find(address, time)
        if self._awaited and time >= self._renaming_due:
            self._renaming_due = time + _RENAMING_INTERVAL_NS
            self._name_the_awaited()
        return code

    def site_in(self, code: Code, address: int, cursor: Cursor) -> Site:
        self._named_frames += 1
        if code.sites is None:
            code.sites = {}
        key = address if cursor.is_interrupted else -address
        site = code.sites.get(key)
        if site is None:
            site = self._make_site(code, address, cursor)
            self._keep(code.sites, key, site)
        if site.gap is not None:
            cursor.mark(site.gap)
        return site

    def mark_if_no_file(self, cursor: Cursor) -> bool:
        if self._sources.exist():
            return False
        cursor.mark(self._no_map)
        return True

    def _make_site(self, code: Code, address: int, cursor: Cursor) -> Site:
        arch, read = BY_ELF_MACHINE[cursor.sample.machine], partial(self._instructions, code)
        self._reads = self._failed_reads = 0
        rule = self._dialect.rule(arch, code, cursor.pc, cursor.is_interrupted, read)
        described = self._sources.with_lines(code, cursor.sample.time)
        site = self._host.site(self._dialect.path, [self._line(described, address)], rule)
        if code.name == IN_DOUBT:
            site.gap = UNKNOWN_FUNCTION
        elif self._is_guess(cursor):
            site.gap = _GUESSED
        return site

    def _is_guess(self, cursor: Cursor) -> bool:
        """Of the rule that has just been made."""
        is_gone = 0 < self._failed_reads == self._reads
        return is_gone and not self._dialect.has_frame_pointer(cursor.is_interrupted)

    def _keep(self, sites: dict[int, Site], key: int, site: Site) -> None:
        if self._site_count == _MAX_SITES:
            while self._sampled:
                self._sampled.pop().clear()
            self._site_count = 0
        if not sites:
            self._sampled.append(sites)
        sites[key] = site
        self._site_count += 1

    def _line(self, code: Code, address: int) -> Line:
        function = code.function
        if function is None:
            function = self._dialect.function(text(code.name))
            name, symbol = stable_name(function.name), stable_name(function.system_name)
            function = code.function = function._replace(name=name, system_name=symbol)
        return self._dialect.line(function, code, address - code.start)

    def _instructions(self, code: Code, address: int, size: int) -> bytes:
        """A dump's copy is of the right moment, and outlives the process."""
        copy = self._sources.instructions(code, address - code.start, size)
        data = copy or self._memory(address, size)
        self._reads += 1
        self._failed_reads += int(not data)
        return data

    def _memory(self, address: int, size: int) -> bytes:
        return self._host.read(self._pid, address, size)

    def _nameless_site(self, cursor: Cursor) -> Site | None:
        has_files, image = self._sources.exist(), cursor.sites.image
        if not self._dialect.has_code_in(image) or image.path == UPROBES_PAGE:
            return None
        if not (has_files or self._claims_all):
            if not cursor.native_site().rule.is_signal_frame:  # some CPUs' kernels map such code
                cursor.mark(self._no_map)
            return None
        arch, pc = BY_ELF_MACHINE[cursor.sample.machine], cursor.pc
        rule = self._rule = self._dialect.nameless_rule(
            arch, pc, cursor.is_interrupted, self._memory
        )
        if not has_files:
            self._ask_for_files(cursor.sample.time)
        if self.mark_if_no_file(cursor):
            site = cursor.native_site()
            if not site.rule.method:  # an assembly, in which no native method finds its way
                site.rule = self._dialect.nameless_rule(arch, pc, False, self._memory)
            return site
        address = pc if cursor.is_interrupted else pc - 1
        if address not in self._awaited:
            if len(self._awaited) == _MAX_AWAITED:
                self._awaited.clear()
            is_assembly = self._dialect.is_precompiled(image)
            name = f"[unknown in {os.path.basename(image.path)}]" if is_assembly else "[unknown]"
            line = Line(Function(name, ""), 0)
            site = self._host.site(self._dialect.path, [line], rule)
            site.is_provisional = True
            self._awaited[address] = _Awaited(site, cursor.sample.time, is_assembly)
        awaited = self._awaited[address]
        awaited.frames += 1
        cursor.mark(_NOT_LISTED if self._dialect.has_frame_pointer(False) else _GUESSED)
        return awaited.site

    def _name_the_awaited(self) -> None:
        growths = self._sources.growths()
        if growths == self._growths:
            return
        self._growths = growths
        for address, awaited in list(self._awaited.items()):
            if code := self._sources.find_known(address, awaited.time):
                site, lines = awaited.site, [self._line(code, address)]
                site.location = self._host.site(self._dialect.path, lines, site.rule).location
                del self._awaited[address]

    def _ask_for_files(self, time: int) -> None:
        """Only once its code has been seen to run: a .NET that is asked as it starts crashes."""
        files = self._host.jit_files
        if files and time >= self._asking_due and self._dialect.ask_for_files(files, self._pid):
            self._asking_due = time + _ASKING_INTERVAL_NS
            self._sources.catch_up(time)
