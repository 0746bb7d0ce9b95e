"""Detects PHP, and puts its frames in the place of `execute_ex` and of the JIT's code."""

# Compiled with mypyc.

from struct import pack
from typing import Final

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.symbols import find_symbols
from ebpfprof.binary.tables import ElfTables
from ebpfprof.events import SECTION_PHP_FRAMES, Sample
from ebpfprof.native import i64
from ebpfprof.process.images import Image
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import Attach, Warn
from ebpfprof.runtimes.listing.lister import FrameLister, RuntimeFile
from ebpfprof.runtimes.listing.lists import ListedFrame
from ebpfprof.runtimes.listing.reader import Code, FrameReader, Memory
from ebpfprof.runtimes.listing.runtime import InterpreterRuntime
from ebpfprof.runtimes.php.blocked_threads import list_frames
from ebpfprof.runtimes.php.builds import (
    EVALUATOR,
    FILE_GETTER,
    GLOBALS,
    Build,
    UnsupportedBuildError,
    evaluator_parts,
    read_build,
)
from ebpfprof.runtimes.php.functions import read_function
from ebpfprof.runtimes.php.jit import JitRules
from ebpfprof.runtimes.php.patterns import PatternRules
from ebpfprof.runtimes.unsupported import FunctionSet, attach_unsupported
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import FrameCursor, Runtime
from ebpfprof.unwind.sites import ImageSites, Site

_JIT_CODE: Final = Function("[PHP's JIT code]", "")
_PATTERN_CODE: Final = Function("[regular expression]", "")
_ALWAYS: Final[i64] = 1 << 62


def detect(image: Image, warn: Warn) -> Attach | None:
    elf, tables = image.elf, image.tables
    symbols = find_symbols(elf, [EVALUATOR, GLOBALS, FILE_GETTER]) if elf else {}
    if elf is None or tables is None or EVALUATOR not in symbols:
        return None
    start, size = symbols[EVALUATOR]
    evaluator = FunctionSet(image.path, evaluator_parts(tables, start, size))
    try:
        build = read_build(elf, symbols)
    except UnsupportedBuildError as error:
        return attach_unsupported(evaluator.covers, str(error), "Excimer shows PHP's functions")
    reader = PhpReader(image.path, build, evaluator, tables, (start, size))
    file = RuntimeFile(image, elf, reader)
    return lambda context, space, mapping: PhpRuntime(file.lister(context, space, mapping), reader)


class PhpReader(FrameReader):
    def __init__(
        self,
        path: str,
        build: Build,
        evaluator: FunctionSet,
        tables: ElfTables,
        bounds: tuple[int, int],
    ) -> None:
        shown = "Stacks show its functions, files and lines, also in code from opcache's JIT."
        super().__init__("php", SECTION_PHP_FRAMES, "[php]", f"PHP {build.version}. {shown}")
        self.file_path = path
        self._layout = build.layout
        self._evaluator = evaluator
        self._tables, self._bounds = tables, bounds
        self._jit: JitRules | None = None

    def layout(self) -> bytes:
        return pack("=Q4I", *self._layout)

    def read_code(self, memory: Memory, frame: ListedFrame) -> Code | None:
        function = read_function(memory, frame.code, self._layout.function_file)
        return Code(function) if function else None

    def list_blocked(self, memory: Memory, sample: Sample, thread_pointer: int) -> bytes:
        return list_frames(memory, self._layout)

    def is_evaluator(self, site: Site) -> bool:
        location = site.location
        if site.image is None:
            return location is not None and location.function is _JIT_CODE
        return self._evaluator.covers(site)

    def jit_rules(self) -> JitRules:
        if self._jit is None:
            arch = BY_ELF_MACHINE[self._tables.elf.machine]
            self._jit = JitRules(self._tables, arch, self._bounds[0], self._bounds[1])
        return self._jit


class PhpRuntime(InterpreterRuntime):
    def __init__(self, lister: FrameLister, reader: PhpReader) -> None:
        super().__init__(lister)
        self._php = reader
        self._jit_site = self._make_site(_JIT_CODE)
        self._pattern_site = self._make_site(_PATTERN_CODE)
        self._patterns = PatternRules(lister.context, lister.pid, reader.file_path)
        self._rule: Rule | None = None  # of the current frame

    def forked(self, pid: int) -> Runtime:
        return PhpRuntime(self.lister.forked(pid), self._php)

    def handles(self, sites: ImageSites) -> bool:
        return sites.image.elf is None

    def site_at(self, cursor: FrameCursor) -> Site | None:
        image = cursor.sites.image
        if image.elf is not None or image.is_unreadable:
            return None
        jit = self._php.jit_rules()
        self._rule = jit.rule_at(cursor, self.lister.bias)
        if self._rule is not None:
            if self._rule is jit.rules[0]:
                self._jit_site.rule, cursor.repeatable_until = self._rule, _ALWAYS
            return self._jit_site
        self._rule = self._patterns.rule_at(cursor)
        return self._pattern_site if self._rule else None

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        return self._rule or site.rule

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        """The frames are in a global variable, so BPF lists them for a library's threads too."""
        if sample.thread.tid != sample.thread.pid and not self.evaluators(frame_list, 0):
            self.lister.read_codes(sample, sample.section(SECTION_PHP_FRAMES))
            self.listed = b""
            return None
        return super().merge_frames(sample, frame_list)

    def _make_site(self, function: Function) -> Site:
        return self.lister.context.make_site(self.reader.path, [Line(function, 0)], Rule("php"))
