"""Names and unwinds the frames in one process's JIT code."""

# Compiled with mypyc.

import os
import re
from functools import partial
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.events import MAX_TIME_NS, UPROBES_PAGE, Mapped, Sample
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.generated_names import stable_name
from ebpfprof.runtimes.jit.code_table import AMBIGUOUS, JitCode
from ebpfprof.runtimes.jit.dialect import Dialect
from ebpfprof.runtimes.jit.formats import JitDump, JitFile, PerfMap
from ebpfprof.runtimes.jit.moved_text import restore_moved_text
from ebpfprof.runtimes.jit.unknown_code import UNCLEAR, UnknownCode, may_skip_native_caller
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_DUMP_PATH: Final = re.compile(r"/jit-\d+\.dump$")  # its writer maps it so that profilers find it
_MAP_NAME: Final = "perf-{pid}.map"
_MAX_OWN_FILES: Final = 6
_MAX_INHERITED_FILES: Final = 8

_MAX_UNLISTED: Final = 16384
_MAX_SITES: Final = 100_000
_RENAMING_INTERVAL_NS: Final = 100_000_000
# A reused frame counts as sampled for this long, which is short against a perf map's idle time.
_REUSE_NS: Final = 50_000_000
_CALLER_GUESSED: Final = MissingFrames(Outcome.CALLER_GUESSED)
_NOT_IN_MAP: Final = MissingFrames(Outcome.NOT_IN_JIT_MAP)


def detect(image: Image, warn: Warn) -> Attach | None:
    return None if image.elf else attach_jit(Dialect())


def attach_jit(dialect: Dialect) -> Attach:
    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> Runtime:
        files = _ProcessFiles(context, space.pid, dialect.is_dump_buffered, [])
        for mapped in space.origins():
            files.on_mapped(mapped)
        if dialect.owns_generated_code:  # open the files while the process exists
            files.catch_up(mapping.origin.time)
        runtime = JitRuntime(context, space.pid, dialect, files, space)
        for each in space.mappings.copy():
            runtime.check_for_moved_text(each)
        return runtime

    return attach


class _ProcessFiles:
    """The perf maps and jitdumps of one process, and of those that it was forked from."""

    def __init__(
        self, context: RuntimeContext, pid: int, is_dump_buffered: bool, inherited: list[JitFile]
    ) -> None:
        self._context = context
        self._pid = pid
        self._is_dump_buffered = is_dump_buffered
        self._own: list[JitFile] = [PerfMap(context, pid, f"/tmp/{_MAP_NAME}")]
        self._inherited = inherited
        self._all = self._own + inherited  # in the order in which they are searched
        self._last_match = self._own[0]
        self.found_until = 0  # up to this time, the last `find` would give the same result

    def on_mapped(self, mapped: Mapped) -> None:
        path, known = mapped.path, [file.path for file in self._own]
        if not _DUMP_PATH.search(path) or path in known or len(known) >= _MAX_OWN_FILES:
            return
        index = len(known) if self._is_dump_buffered else 0
        self._own.insert(index, JitDump(self._context, self._pid, path))
        if (map_path := os.path.join(os.path.dirname(path), _MAP_NAME)) not in known:
            self._own.append(PerfMap(self._context, self._pid, map_path))
        self._all = self._own + self._inherited

    def forked(self, pid: int) -> "_ProcessFiles":
        inherited = [file for file in self._all if file.exists][:_MAX_INHERITED_FILES]
        return _ProcessFiles(self._context, pid, self._is_dump_buffered, inherited)

    def catch_up(self, time: int) -> None:
        for file in self._own:
            file.catch_up(time)

    def find(self, address: int, time: int) -> JitCode | None:
        self.found_until = time + _REUSE_NS
        for file in self._all:
            code = file.find(address, time)
            self.found_until = min(self.found_until, file.found_until())
            if code is not None:
                self._last_match = file
                return code
        return None

    def find_without_reading(self, address: int, time: int) -> JitCode | None:
        for file in self._all:
            if code := file.table.find(address, time):
                return code
        return None

    def with_lines(self, code: JitCode, time: int) -> JitCode:
        """A buffered jitdump's record of the same code, if that has been written by now."""
        for file in self._own[1:] if self._is_dump_buffered else []:
            other = file.find(code.start, time)
            if other and (other.start, other.name) == (code.start, code.name):
                return other
        return code

    def instructions(self, code: JitCode, offset: int, size: int) -> bytes:
        """`code` is the last result of `find`."""
        return self._last_match.instructions(code, offset, size)

    def exist(self) -> bool:
        return any(file.exists for file in self._all)

    def exist_at(self, time: int) -> bool:
        for file in self._own:
            if not file.exists and time > file.read_at:
                file.catch_up(time)
        return self.exist()

    def updates(self) -> int:
        return sum(file.updates for file in self._all)

    def finish(self) -> None:
        for file in self._own:
            file.finish()

    def close(self) -> None:
        for file in self._own:
            file.is_closed = True
        if self._context.jit_files:
            self._context.jit_files.release(self._pid)


class _UnlistedCode:
    """An address that no file lists yet. Compilers buffer their files, so it may be named later."""

    def __init__(self, site: Site, time: int) -> None:
        self.site = site
        self.time = time


class JitRuntime(Runtime):
    def __init__(
        self,
        context: RuntimeContext,
        pid: int,
        dialect: Dialect,
        files: _ProcessFiles,
        space: AddressSpace | None = None,  # not known in a forked child
    ) -> None:
        self._space = space
        self._unknown = UnknownCode(context, pid)
        self._context = context
        self._pid = pid
        self._dialect = dialect
        self._files = files
        self._owns_generated_code: bool = dialect.owns_generated_code
        self._no_map = context.missing_frames(Outcome.NO_JIT_MAP, dialect.no_files_warning)
        self.rule: Rule | None = None  # for the current frame, if its site's does not apply
        self._with_sites: list[JitCode] = []
        self._site_count = 0
        self._has_had_frames = False
        self._unlisted: dict[int, _UnlistedCode] = {}  # by address
        self._reads = self._failed_reads = 0  # of instructions, for the rule being made
        self._file_updates = 0
        self._renaming_due = 0

    def describe(self) -> str:
        """Nothing until a frame is its own, since another runtime may name all generated code."""
        if self._owns_generated_code or not (self._has_had_frames and self.has_files()):
            return ""
        return "A JIT compiler with a perf map or a jitdump, which names its frames."

    def handles(self, sites: ImageSites) -> bool:
        return sites.image.elf is None or self._dialect.has_builtins_in(sites.image)

    def site_at(self, cursor: FrameCursor) -> Site | None:
        self.rule = None
        if not self.handles(cursor.sites):
            return None
        cursor.repeatable_until = min(cursor.sample.time, MAX_TIME_NS) + _REUSE_NS
        if cursor.sites.image.elf is not None:
            return self._dialect.site_in_elf(cursor, self)
        self._has_had_frames = True
        address = cursor.pc if cursor.is_interrupted else cursor.pc - 1
        if code := self.code_at(address, cursor):
            site = self.site_in(code, address, cursor)
            if site.rule.is_frame_record and not self._owns_generated_code:
                cursor.repeatable_until = 0
                if may_skip_native_caller(site.rule, cursor):
                    self.rule = self._unknown.rule_at(cursor)
            return site
        cursor.repeatable_until = 0
        if (mapping := cursor.space.find(address)) and mapping.replaced:
            restore_moved_text(self._context, cursor.space, mapping)
            mapping.replaced = None  # it runs, so its content is final
        return self._unlisted_site(cursor)

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        return self.rule or site.rule

    def prefetch(self, sample: Sample) -> bool:
        """Most processes that make memory executable never run it, and need no unwinding."""
        if self._owns_generated_code or self._has_had_frames:
            return False
        return not self._files.exist_at(sample.time)

    def on_mapped(self, mapped: Mapped) -> None:
        self._files.on_mapped(mapped)
        if self._space and (mapping := self._space.find(mapped.start)):
            self.check_for_moved_text(mapping)

    def check_for_moved_text(self, mapping: CodeMapping) -> None:
        """Before its first sample, which another runtime may take for its own generated code."""
        if self._space and mapping.replaced and not mapping.origin.inode:
            restore_moved_text(self._context, self._space, mapping)

    def forked(self, pid: int) -> Runtime | None:
        return JitRuntime(self._context, pid, self._dialect, self._files.forked(pid))

    def close(self) -> None:
        if self._unlisted:
            self._files.finish()
            self._name_unlisted()
        self._files.close()

    def code_at(self, address: int, cursor: FrameCursor) -> JitCode | None:
        time = cursor.sample.time
        code = self._files.find(address, time)
        until = cursor.repeatable_until = min(self._files.found_until, int(cursor.repeatable_until))
        if code is not None:
            code.sampled_at = max(code.sampled_at, until)
        if self._unlisted and time >= self._renaming_due:
            self._renaming_due = time + _RENAMING_INTERVAL_NS
            self._name_unlisted()
        return code

    def site_in(self, code: JitCode, address: int, cursor: FrameCursor) -> Site:
        key = 2 * i64(address - code.start) + i64(cursor.is_interrupted)
        site = code.sites.get(key) if code.sites else None
        if site is None:
            site = self._make_site(code, address, cursor)
            self._cache(code, key, site)
        if site.missing is not None:
            cursor.mark(site.missing)
        return site

    def has_files(self) -> bool:
        return self._files.exist()

    def mark_if_no_file(self, cursor: FrameCursor) -> bool:
        if self._files.exist():
            return False
        cursor.mark(self._no_map)
        return True

    def _make_site(self, code: JitCode, address: int, cursor: FrameCursor) -> Site:
        dialect, is_interrupted = self._dialect, cursor.is_interrupted
        arch, read = BY_ELF_MACHINE[cursor.sample.machine], partial(self._read_code, code)
        self._reads = self._failed_reads = 0
        rule = dialect.rule(arch, code, cursor.pc, is_interrupted, read)
        if rule.return_register == arch.return_register:
            rule.classify(arch.sp, arch.frame_records[0][0].base)
        line = self._line(self._files.with_lines(code, cursor.sample.time), address)
        site = self._context.make_site(dialect.path, [line], rule)
        is_unreadable = 0 < self._failed_reads == self._reads
        if code.name == AMBIGUOUS:
            site.missing = UNKNOWN_FUNCTION
        elif is_unreadable and not dialect.has_frame_pointer(is_interrupted):
            site.missing = _CALLER_GUESSED
        return site

    def _cache(self, code: JitCode, key: i64, site: Site) -> None:
        if self._site_count == _MAX_SITES:
            while self._with_sites:
                self._with_sites.pop().sites = IntMap()
            self._site_count = 0
        sites = code.sites = code.sites or IntMap()
        if not sites.count:
            self._with_sites.append(code)
        sites.put(key, site)
        self._site_count += 1

    def _line(self, code: JitCode, address: int) -> Line:
        function = code.function
        if function is None:
            function = self._dialect.function(code.name.decode(errors="backslashreplace"))
            name, symbol = stable_name(function.name), stable_name(function.system_name)
            function = code.function = function._replace(name=name, system_name=symbol)
        return self._dialect.line(function, code, address - code.start)

    def _read_code(self, code: JitCode, address: int, size: int) -> bytes:
        """Prefers a jitdump's copy, which cannot have been overwritten and outlives the process."""
        copy = self._files.instructions(code, address - code.start, size)
        data = copy or self._read_memory(address, size)
        self._reads += 1
        self._failed_reads += int(not data)
        return data

    def _read_memory(self, address: int, size: int) -> bytes:
        return self._context.read(self._pid, address, size)

    def _unlisted_site(self, cursor: FrameCursor) -> Site | None:
        dialect, has_files, image = self._dialect, self._files.exist(), cursor.sites.image
        if not dialect.has_code_in(image) or image.path == UPROBES_PAGE:
            return None
        if not (has_files or self._owns_generated_code):
            # On some CPUs the kernel maps the signal trampoline as anonymous code.
            site = cursor.native_site()
            if site.rule.is_signal_frame:
                return None
            cursor.mark(self._no_map)
            site.rule = self._unknown.rule_at(cursor)  # only this runtime uses the site
            return site
        arch, pc, read = BY_ELF_MACHINE[cursor.sample.machine], cursor.pc, self._read_memory
        if self._owns_generated_code:
            rule = self.rule = dialect.unlisted_rule(arch, pc, cursor.is_interrupted, read)
            is_caller_known = dialect.has_frame_pointer(False)
        else:
            rule = self.rule = self._unknown.rule_at(cursor)
            is_caller_known = rule is not UNCLEAR
        if self.mark_if_no_file(cursor):
            site = cursor.native_site()
            if not site.rule.method:  # no native method can unwind a .NET assembly
                site.rule = dialect.unlisted_rule(arch, pc, False, read)
            return site
        address = pc if cursor.is_interrupted else pc - 1
        if address not in self._unlisted:
            if len(self._unlisted) == _MAX_UNLISTED:
                self._unlisted.clear()
            is_precompiled = dialect.is_precompiled(image)
            name = f"[unknown in {os.path.basename(image.path)}]" if is_precompiled else "[unknown]"
            site = self._context.make_site(dialect.path, [Line(Function(name, ""), 0)], rule)
            site.is_provisional = True
            self._unlisted[address] = _UnlistedCode(site, cursor.sample.time)
        unlisted = self._unlisted[address]
        cursor.mark(_NOT_IN_MAP if is_caller_known else _CALLER_GUESSED)
        return unlisted.site

    def _name_unlisted(self) -> None:
        updates = self._files.updates()
        if updates == self._file_updates:
            return
        self._file_updates = updates
        for address, unlisted in list(self._unlisted.items()):
            if code := self._files.find_without_reading(address, unlisted.time):
                site, lines, path = unlisted.site, [self._line(code, address)], self._dialect.path
                site.location = self._context.make_site(path, lines, site.rule).location
                del self._unlisted[address]
