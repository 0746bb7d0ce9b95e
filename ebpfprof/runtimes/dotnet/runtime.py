"""Names and unwinds the frames of one .NET process."""

# Compiled with mypyc.

import re
from bisect import bisect_right
from functools import partial
from typing import Final

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.symbols import find_symbols
from ebpfprof.events import MAX_TIME_NS, UPROBES_PAGE, JitFiles, Mapped
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.process.table import put_bounded
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.dotnet.collectible import CollectibleCode, WatchedCode
from ebpfprof.runtimes.dotnet.compilation import PATH, UNKNOWN_LINE, Compilation, exact_rule
from ebpfprof.runtimes.dotnet.frames import layout_in_stub
from ebpfprof.runtimes.dotnet.hijack import HijackHelper, find_hijack_helper
from ebpfprof.runtimes.dotnet.layout import DAC_TABLE_SYMBOL, DESCRIPTOR_SYMBOL, Build
from ebpfprof.runtimes.dotnet.memory import Read, UnreadableError
from ebpfprof.runtimes.dotnet.perf_map import REMEDY, DotnetDialect, OtherDotnetDialect, guess_rule
from ebpfprof.runtimes.dotnet.process import ProcessReader
from ebpfprof.runtimes.jit.runtime import attach_jit
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION, MissingFrames, Outcome
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_OLDEST_VERSION: Final = 8
_VERSION: Final = re.compile(rb"@\(#\)Version (\d{1,4})\.")
_MAX_DATA_BYTES: Final = 1 << 20
_DOUBLE_MAPPED: Final = "/memfd:doublemapper"  # all generated code, unless W^X is turned off

_STUB_LINE: Final = Line(Function("[stub]", ""), 0)
_MAX_COMPILATIONS: Final = 30_000
_MAX_SITES: Final = 200_000
_MAX_STUBS: Final = 4096
_MAX_CHECKED_MAPPINGS: Final = 512


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    version = _version_of(elf)
    found = find_symbols(elf, [DESCRIPTOR_SYMBOL, DAC_TABLE_SYMBOL])
    if elf.machine != X86_64.elf_machine:
        return attach_jit(OtherDotnetDialect(".NET is read on x86_64 only"))
    if 0 < version < _OLDEST_VERSION:
        return attach_jit(OtherDotnetDialect(f"it runs .NET {version}, and 8 is the oldest read"))
    code_end = max([part.offset + part.size for part in elf.code_segments()], default=0)
    hijack = find_hijack_helper(elf)

    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> Runtime:
        bias = image.load_bias(mapping.origin)
        addresses = {name: address + bias for name, (address, _) in found.items()}
        symbols = addresses.get(DESCRIPTOR_SYMBOL, 0), addresses.get(DAC_TABLE_SYMBOL, 0)
        build = Build(version, *symbols, image.path, min(code_end, elf.size))
        listed = attach_jit(DotnetDialect())(context, space, mapping)
        return DotnetRuntime(context, space, build, hijack, listed)

    return attach


def _is_generated(mapped: Mapped) -> bool:
    return not mapped.inode or mapped.path.startswith(_DOUBLE_MAPPED)


def _version_of(elf: Elf) -> int:
    data = elf.section(".data")
    match = _VERSION.search(elf.read(data.offset, min(data.size, _MAX_DATA_BYTES)) if data else b"")
    return int(match[1]) if match else 0


class DotnetRuntime(Runtime):
    """`listed` reads the process's perf map and jitdump."""

    def __init__(
        self,
        context: RuntimeContext,
        space: AddressSpace,
        build: Build,
        hijack: HijackHelper | None,
        listed: Runtime,
    ) -> None:
        self._path = build.path
        self._code_end: i64 = build.code_end
        # A single-file program has precompiled assemblies after its own code.
        self._bundle = "" if "/libcoreclr.so" in build.path else build.path
        self._context = context
        self._space = space
        self._read: Read = partial(context.read, space.pid)
        self._build = build
        self._hijack = hijack
        self._listed = listed
        self._is_listed = False  # the current frame
        self._reader: ProcessReader | None = None
        self._collectible: CollectibleCode | None = None
        self._tried_at_change: i64 = -1
        self._unsupported: MissingFrames | None = None
        self._is_double_mapped = False
        # Code that is not collectible stays until the process ends, in every tier.
        self._starts: list[int] = []
        self._compilations: list[Compilation] = []  # in the same order
        self._interrupted: IntMap[Site] = IntMap()
        self._returns: IntMap[Site] = IntMap()
        self._stubs: dict[int, Site] = {}  # by PC

    def describe(self) -> str:
        name = f".NET {self._build.version}" if self._build.version else ".NET"
        return (
            f"{name}. Stacks show its compiled and precompiled methods between the native frames, "
            "with lines where an assembly has a portable PDB."
        )

    def handles(self, sites: ImageSites) -> bool:
        return sites.image.elf is None or sites.image.path == self._bundle

    def site_at(self, cursor: FrameCursor) -> Site | None:
        image = cursor.sites.image
        self._is_listed = False
        if image.elf is not None and (image.path != self._bundle or cursor.offset < self._code_end):
            return self._site_in_elf(cursor, image)
        cursor.repeatable_until = MAX_TIME_NS
        site = (self._interrupted if cursor.is_interrupted else self._returns).get(cursor.pc)
        if site is None:
            site = self._new_site(cursor, image)
        if site is None or site.missing is None or self._is_listed:
            return site
        missing = cursor.missing
        if site.missing is UNKNOWN_FUNCTION and (listed := self._listed_site(cursor)):
            if not cursor.is_marked:
                return listed
            cursor.missing = missing
        self._is_listed = False
        cursor.mark(site.missing if self._has_named() else self._reason())
        return site

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        return self._listed.rule_for(site, cursor) if self._is_listed else site.rule

    def on_mapped(self, mapped: Mapped) -> None:
        self._listed.on_mapped(mapped)
        for pc in [pc for pc in self._stubs if mapped.start <= pc < mapped.end]:
            del self._stubs[pc]

    def close(self) -> None:
        self._listed.close()

    def _site_in_elf(self, cursor: FrameCursor, image: Image) -> Site | None:
        hijack, offset = self._hijack, cursor.offset
        if hijack is None or cursor.is_interrupted or image.path != self._path:
            return None
        if offset == hijack.after_call:
            cursor.native_site().rule = exact_rule(hijack.layout)  # for all later walks too
        elif offset == hijack.start:  # only the runtime knows the true return address
            cursor.mark(UNKNOWN_FUNCTION)
            return self._unknown_site(cursor)
        return None

    def _new_site(self, cursor: FrameCursor, image: Image) -> Site | None:
        reader = self._reader or self._open()
        if reader is None or self._collectible is None:
            if self._unsupported is None:
                return self._listed_site(cursor)
            return self._unknown_site(cursor) if self._is_own(image) else None
        try:
            site = self._read_site(cursor, reader, self._collectible)
        except BadFileError as error:
            reader.naming_error = error.with_traceback(None)
            site = None
        if site is None and self._is_own(image):
            return self._unknown_site(cursor)
        cursor.repeatable_until = cursor.repeatable_until if site else 0
        return site

    def _read_site(
        self, cursor: FrameCursor, reader: ProcessReader, collectible: CollectibleCode
    ) -> Site | None:
        pc, time = int(cursor.pc), int(cursor.sample.time)
        address = pc if cursor.is_interrupted else pc - 1
        index = bisect_right(self._starts, address)
        if index and address < self._compilations[index - 1].end:
            return self._permanent_site(self._compilations[index - 1], cursor)
        if cursor.is_interrupted and (stub := self._stubs.get(pc)):
            return stub
        if watched := collectible.known_at(address, time):
            return self._collectible_site(watched, cursor)
        section = reader.section_at(address)
        if section is not None and section.is_collectible and section.nibble_map:
            watched = collectible.read_at(section, address)
            return self._collectible_site(watched, cursor) if watched else None
        if section is not None and time < section.valid_from:
            return None
        compilation = reader.compilation_at(section, address) if section else None
        if compilation is None:
            is_own = section is not None or self._is_own(cursor.sites.image)
            # Stubs jump to their targets, so a return address there was a collectible method's.
            return self._stub_site(pc) if is_own and cursor.is_interrupted else None
        if reader.has_named and not compilation.method.is_named:  # the next try may succeed
            cursor.repeatable_until = 0
            return compilation.site_at(self._context, self._read, pc, cursor.is_interrupted)
        if len(self._starts) == _MAX_COMPILATIONS:
            self._starts, self._compilations = [], []
        index = bisect_right(self._starts, compilation.start)
        self._starts.insert(index, compilation.start)
        self._compilations.insert(index, compilation)
        return self._permanent_site(compilation, cursor)

    def _permanent_site(self, compilation: Compilation, cursor: FrameCursor) -> Site:
        site = compilation.site_at(self._context, self._read, cursor.pc, cursor.is_interrupted)
        if self._interrupted.count + self._returns.count >= _MAX_SITES:
            self._interrupted, self._returns = IntMap(), IntMap()
        (self._interrupted if cursor.is_interrupted else self._returns).put(cursor.pc, site)
        return site

    def _collectible_site(self, watched: WatchedCode, cursor: FrameCursor) -> Site | None:
        if not watched.covers(cursor.sample.time):
            return None
        cursor.repeatable_until = min(watched.last_seen, MAX_TIME_NS)
        compilation = watched.compilation
        return compilation.site_at(self._context, self._read, cursor.pc, cursor.is_interrupted)

    def _stub_site(self, pc: int) -> Site | None:
        """None if the code is gone, since it may have been a collectible method."""
        if not self._read(pc, 1):
            return None
        rule = exact_rule(layout_in_stub(self._read, pc))
        site = self._context.make_site(PATH, [_STUB_LINE], rule)
        put_bounded(self._stubs, pc, site, _MAX_STUBS)
        return site

    def _unknown_site(self, cursor: FrameCursor) -> Site:
        cursor.repeatable_until = 0
        rule = guess_rule(cursor.pc, cursor.is_interrupted, self._read)
        site = self._context.make_site(PATH, [UNKNOWN_LINE], rule)
        site.missing = UNKNOWN_FUNCTION
        return site

    def _listed_site(self, cursor: FrameCursor) -> Site | None:
        self._is_listed, cursor.repeatable_until = True, 0
        return self._listed.site_at(cursor)

    def _is_own(self, image: Image) -> bool:
        """Whether code that is not in the range map belongs to the runtime."""
        path = image.path
        if path.startswith(_DOUBLE_MAPPED) or path.endswith(".dll") or path == self._bundle:
            return True
        return not (self._is_double_mapped or image.is_unreadable or path == UPROBES_PAGE)

    def _open(self) -> ProcessReader | None:
        """Not done at once, since the runtime fills its tables after it is mapped."""
        if self._tried_at_change == self._space.changes:
            return None
        self._tried_at_change = self._space.changes
        origins = self._space.origins()
        self._is_double_mapped = any(each.path.startswith(_DOUBLE_MAPPED) for each in origins)
        places = [each.start for each in origins if each.path.endswith(".dll")][:1]
        places += [each.start for each in origins if _is_generated(each)]
        files = self._context.jit_files if self._context.with_lines else None
        read_file = partial(_read_file, files, self._space.pid) if files else None
        try:
            reader = ProcessReader(self._read, self._context.clock, self._build, read_file)
            reader.find_sections(places[:_MAX_CHECKED_MAPPINGS])
        except UnreadableError:
            return None
        except BadFileError as error:
            self._unsupported = self._unsupported_for(error)
            return None
        self._reader, self._unsupported = reader, None
        self._collectible = CollectibleCode(self._context, reader)
        return reader

    def _has_named(self) -> bool:
        return self._reader is not None and self._reader.has_named

    def _reason(self) -> MissingFrames:
        """For a frame without a name, while no method has had one."""
        error = self._reader.naming_error if self._reader else None
        if error and self._unsupported is None and self._read(self._build.dac_table, 8):
            self._unsupported = self._unsupported_for(error)
        return self._unsupported or UNKNOWN_FUNCTION

    def _unsupported_for(self, error: BadFileError) -> MissingFrames:
        text = f"runs a .NET whose methods cannot be named: {error}. {REMEDY}"
        return self._context.missing_frames(Outcome.RUNTIME_UNSUPPORTED, text)


def _read_file(files: JitFiles, pid: int, path: str, max_bytes: int) -> bytes:
    size = files.read(pid, path, 0, 0).size
    return files.read(pid, path, 0, size).data if 0 < size <= max_bytes else b""
