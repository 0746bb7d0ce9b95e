"""Detects V8, and sends each frame to what can name it: the heap, the builtins or a perf map."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.events import MAX_TIME_NS, SECTION_V8_FRAMES, UPROBES_PAGE, Mapped, Sample
from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.process.space import AddressSpace, CodeMapping
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.jit.lookahead import Lookahead
from ebpfprof.runtimes.jit.runtime import JitRuntime, attach_jit
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import pack_list
from ebpfprof.runtimes.listing.reader import FrameReader, Memory
from ebpfprof.runtimes.unsupported import unsupported_reason
from ebpfprof.runtimes.v8.builtins import BuiltinNames, find_builtins, start_of_copy
from ebpfprof.runtimes.v8.frames import TRUST_NS, Frames
from ebpfprof.runtimes.v8.heap import ADDRESS_MASK, PAGE_BYTES, HeapError
from ebpfprof.runtimes.v8.layout import (
    Layout,
    LayoutError,
    read_bytecode_sizes,
    read_constants,
    read_version,
)
from ebpfprof.runtimes.v8.perf_maps import PATH, UnknownV8Dialect, V8Dialect
from ebpfprof.runtimes.v8.rules import METHOD, Rules, rules_for
from ebpfprof.unwind.outcome import UNKNOWN_FUNCTION
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_UNKNOWN: Final = Function("[unknown]", "")
_MAX_NAMED_BUILTINS: Final = 100_000
_MAX_COPIES: Final = 256  # each worker may have one
_MAX_PADDING: Final = 64 << 10


def detect(image: Image, warn: Warn) -> Attach | None:
    tables = image.tables
    builtins = find_builtins(tables.eh_frame) if tables and tables.eh_frame else range(0)
    if tables is None or not builtins:
        return None
    elf, version = tables.elf, read_version(tables.elf)
    try:
        if (rules := rules_for(elf.machine)) is None:
            raise LayoutError("ebpfprof reads V8's heap only on x86_64 and arm64")
        layout = Layout(read_constants(elf), version[0])
    except LayoutError as error:
        return attach_jit(UnknownV8Dialect(image, builtins, str(error)))
    build = _Build(image, elf, builtins, layout, rules, f"V8 {version[0]}.{version[1]}")
    file, attach_maps = RuntimeFile(image, elf, build), attach_jit(V8Dialect(rules))

    def attach(context: RuntimeContext, space: AddressSpace, mapping: CodeMapping) -> Runtime:
        maps = attach_maps(context, space, mapping)
        assert isinstance(maps, JitRuntime)
        runtime = V8Runtime(build, file.lister(context, space, mapping), maps)
        for mapped in space.origins():
            runtime.note_if_copy(mapped)
        return runtime

    return attach


class _Build(FrameReader):
    """The file that holds V8."""

    def __init__(
        self, image: Image, elf: Elf, builtins: range, layout: Layout, rules: Rules, version: str
    ) -> None:
        description = (
            f"Node.js, with {version}. Stacks show JavaScript with its lines and inlined "
            "functions, regular expressions, WebAssembly, and the native frames between them."
        )
        super().__init__(METHOD, SECTION_V8_FRAMES, PATH, description)
        self.image = image
        self.builtins = builtins
        self.heap_layout = layout
        self.rules = rules
        self.version = version
        self.bytecode_sizes = read_bytecode_sizes(elf)
        self.has_symbols = elf.section(".symtab") is not None
        segment = elf.segment_at(builtins.start)
        self.to_offset: i64 = segment.offset - segment.address if segment else 0
        self.first_offset: i64 = builtins.start + self.to_offset
        self.end_offset: i64 = builtins.stop + self.to_offset
        self._lookahead: Lookahead | None = None
        self._names: BuiltinNames | None = None
        self._named: IntMap[Site] = IntMap()

    def layout(self) -> bytes:
        return self.heap_layout.for_bpf()

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        """Its frames are on the copied stack, and its closures do not move while it waits."""
        return pack_list([])

    def builtin_rule(self, address: int, is_interrupted: bool) -> Rule:
        if not is_interrupted:
            return self.rules.frame_record
        lookahead = self._lookahead = self._lookahead or Lookahead(self._read)
        return self.rules.in_stub(self._read, address, lookahead)

    def _read(self, address: int, size: int) -> bytes:
        return self.image.elf.read_at(address, size) if self.image.elf else b""

    def named_builtin(
        self, context: RuntimeContext, address: i64, is_interrupted: bool
    ) -> Site | None:
        key = 2 * address + i64(is_interrupted)
        site, elf = self._named.get(key), self.image.elf
        if site is None and elf is not None:
            names = self._names = self._names or BuiltinNames(elf, self.builtins)
            if not (name := names.name_at(address)):
                return None
            rule = self.builtin_rule(address, is_interrupted)
            site = context.make_site(PATH, [Line(Function(name, name), 0)], rule)
            if self._named.count == _MAX_NAMED_BUILTINS:
                self._named = IntMap()
            self._named.put(key, site)
        return site


class _Copy:
    """Anonymous code of the size of the builtins."""

    def __init__(self, mapped: Mapped) -> None:
        self.start: i64 = mapped.start
        self.end: i64 = mapped.end
        self.source: i64 = -1  # once it is read: a link address, or 0 if it is something else


class V8Runtime(Runtime):
    def __init__(self, build: _Build, lister: FrameLister, maps: JitRuntime) -> None:
        self._build = build
        self._lister = lister
        self._context = lister.context
        self._maps = maps
        self._frames = Frames(lister, build.heap_layout, build.rules, build.bytecode_sizes)
        self._rule: Rule | None = None  # for the current frame, if its site's does not apply
        self._leaf_builtin: Site | None = None
        self._copies: list[_Copy] = []
        self._unknown = self._context.make_site(PATH, [Line(_UNKNOWN, 0)], build.rules.frame_record)
        cause = f"the heap of its {build.version} is not laid out as its constants suggest"
        self._unsupported = unsupported_reason(
            self._context, cause, "Start Node with --perf-basic-prof, or update ebpfprof"
        )

    def describe(self) -> str:
        return self._build.description

    def handles(self, sites: ImageSites) -> bool:
        image = sites.image
        return image.elf is None or image.path == self._build.image.path

    def site_at(self, cursor: FrameCursor) -> Site | None:
        if not self.handles(cursor.sites):
            return None
        self._rule = None
        cursor.repeatable_until = min(cursor.sample.time, MAX_TIME_NS) + TRUST_NS
        build, image = self._build, cursor.sites.image
        if image.elf is None:
            is_code = not image.is_unreadable and image.path != UPROBES_PAGE
            return self._in_generated_code(cursor) if is_code else None
        if not build.first_offset <= cursor.offset < build.end_offset:
            return None
        build.image = image  # it may have been closed, and opened again
        return self._in_builtin(cursor, self._builtin_site(cursor))

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        return self._rule or site.rule

    def on_mapped(self, mapped: Mapped) -> None:
        self._maps.on_mapped(mapped)
        self.note_if_copy(mapped)

    def note_if_copy(self, mapped: Mapped) -> None:
        self._copies = [c for c in self._copies if c.end <= mapped.start or mapped.end <= c.start]
        surplus = mapped.end - mapped.start - len(self._build.builtins)
        if not mapped.inode and abs(surplus) <= _MAX_PADDING and mapped.end < ADDRESS_MASK:
            self._copies = [*self._copies[-_MAX_COPIES:], _Copy(mapped)]

    def forked(self, pid: int) -> Runtime | None:
        maps = self._maps.forked(pid)
        assert isinstance(maps, JitRuntime)
        child = V8Runtime(self._build, self._lister.forked(pid), maps)
        child._copies = self._copies
        return child

    def close(self) -> None:
        self._maps.close()

    def _builtin_site(self, cursor: FrameCursor) -> Site:
        build, sites, is_interrupted = self._build, cursor.sites, cursor.is_interrupted
        site = sites.site_with_rule(build.builtin_rule, cursor.offset, is_interrupted)
        # The deoptimizer makes frames that return to a builtin's start, where no call is.
        if build.has_symbols and (is_interrupted or sites.follows_call(site)):
            return site
        address = cursor.offset - build.to_offset
        return build.named_builtin(self._context, address, is_interrupted) or site

    def _in_builtin(self, cursor: FrameCursor, site: Site) -> Site:
        """The interpreter is a builtin, and its frames are named by their functions."""
        frames = self._frames
        frame = frames.frame_pointer(cursor)
        if site.rule.is_frame_record:
            self._rule = frames.slots_rule
        if not (site.rule.is_frame_record and frames.is_interpreted(cursor, frame)):
            if cursor.callee is None:
                self._leaf_builtin = site
            return site
        is_running = cursor.callee is not None and cursor.callee is self._leaf_builtin
        if is_running:
            cursor.repeatable_until = 0
        try:
            return frames.interpreted_site(cursor, frame, is_running) or site
        except HeapError:
            return self._interpreted_in_map(cursor, frame) or self._unnamed(cursor, site)

    def _in_generated_code(self, cursor: FrameCursor) -> Site | None:
        frames, rules = self._frames, self._build.rules
        frame = frames.frame_pointer(cursor)
        if site := self._in_copy_of_builtins(cursor):
            return self._in_builtin(cursor, site)
        try:
            site = frames.compiled_site(cursor, frame)
            if not frames.is_stub:
                return site
            # With --interpreted-frames-native-stack, each function has a copy of the interpreter.
            return self._in_builtin(cursor, site)
        except HeapError:
            pass
        if self._maps.has_files():
            site = self._maps.site_at(cursor)
            self._rule = self._maps.rule
            return site
        rule = rules.in_function(frames.read, 0, cursor.pc) if cursor.is_interrupted else None
        self._rule, site = rule, self._unknown
        with suppress(HeapError):  # its code has been freed, with the list of inlined functions
            if rule is None or rule.is_frame_record:
                line = Line(frames.listed_function(cursor, frame).function, 0)
                site = self._context.make_site(PATH, [line], rules.frame_record)
        return self._unnamed(cursor, site)

    def _in_copy_of_builtins(self, cursor: FrameCursor) -> Site | None:
        build, pc = self._build, cursor.pc
        for copy in self._copies:
            if copy.start <= pc < copy.end:
                if copy.source < 0 and (elf := build.image.elf):
                    head = self._frames.read(copy.start, PAGE_BYTES)
                    copy.source = start_of_copy(elf, build.builtins, head)
                if copy.source > 0:
                    address = copy.source + pc - copy.start
                    return build.named_builtin(self._context, address, cursor.is_interrupted)
        return None

    def _interpreted_in_map(self, cursor: FrameCursor, frame: i64) -> Site | None:
        """A perf map lists bytecode too."""
        layout, stack = self._build.heap_layout, cursor.stack
        if not (self._maps.has_files() and stack.has_word(frame + layout.bytecode_slot)):
            return None
        start = int(stack.word(frame + layout.bytecode_slot)) + layout.bytecode_start - 1
        bytecode = self._maps.code_at(start, cursor)
        if bytecode is None or bytecode.start != start:
            return None
        return self._maps.site_in(bytecode, start + 1, cursor)

    def _unnamed(self, cursor: FrameCursor, site: Site) -> Site:
        is_unsupported = self._frames.functions.has_wrong_layout()
        cursor.mark(self._unsupported if is_unsupported else UNKNOWN_FUNCTION)
        return site
