"""Reads the compiled methods of one process. Every method may raise BadFileError."""

# Compiled with mypyc.

from bisect import bisect_right
from collections.abc import Callable
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.process.table import put_bounded
from ebpfprof.runtimes.dotnet.code_map import CodeMap, Section
from ebpfprof.runtimes.dotnet.compilation import UNKNOWN_LINE, Compilation
from ebpfprof.runtimes.dotnet.layout import Build, Layout
from ebpfprof.runtimes.dotnet.memory import ConstantMemory, Memory, Read, check
from ebpfprof.runtimes.dotnet.methods import Method, Methods
from ebpfprof.runtimes.dotnet.modules import Modules
from ebpfprof.runtimes.dotnet.pdb import ReadFile
from ebpfprof.runtimes.dotnet.ready_to_run import ReadyToRunImage

_IMAGE_CACHE_BYTES: Final = 8 << 20
_MAX_SECTIONS: Final = 2048
_MAX_COLLECTIBLE: Final = 32


class ProcessReader:
    def __init__(
        self, read: Read, clock: Callable[[], int], build: Build, read_file: ReadFile | None
    ) -> None:
        self._clock = clock
        self._memory = memory = Memory(read)
        self._images = ConstantMemory(read, _IMAGE_CACHE_BYTES)
        self._layout = layout = Layout(memory, build)
        self.code_map = CodeMap(memory, layout)
        self.has_named = False  # so the layout has passed all its checks
        self.naming_error: BadFileError | None = None  # the latest
        self._methods = Methods(memory, layout, Modules(memory, self._images, layout, read_file))
        self._begins: list[int] = []
        self._sections: list[Section] = []  # those that are never freed, in the same order
        self._collectible_ends: dict[int, int] = {}  # by where each such section has begun
        self._precompiled: dict[int, ReadyToRunImage] = {}

    def find_sections(self, addresses: list[int]) -> None:
        """Reads those that exist when the process is first sampled, which checks the range map."""
        sections = [section for address in addresses if (section := self.section_at(address))]
        check(sections, "the range map")
        for section in sections:
            section.valid_from = 0

    def section_at(self, address: int) -> Section | None:
        index = bisect_right(self._begins, address)
        if index and address < self._sections[index - 1].end:
            return self._sections[index - 1]
        section = self.code_map.section_at(address)
        if section and section.is_collectible:
            put_bounded(self._collectible_ends, section.begin, section.end, _MAX_COLLECTIBLE)
        elif section and len(self._begins) < _MAX_SECTIONS:
            if self._may_replace_collectible_code(section):
                section.valid_from = self._clock()
            index = bisect_right(self._begins, section.begin)
            self._begins.insert(index, section.begin)
            self._sections.insert(index, section)
        return section

    def compilation_at(self, section: Section, address: int) -> Compilation | None:
        """None for a stub. A method whose name cannot be read can still be unwound."""
        if section.module:
            code = self._precompiled_image(section).code_at(address)
        else:
            code = self.code_map.compiled_at(section, address) if section.nibble_map else None
        if code is None:
            return None
        try:
            method = self._methods.method_of(code, section.is_collectible)
            self.has_named = self.has_named or not method.is_dynamic
        except BadFileError as error:
            self.naming_error = error.with_traceback(None)
            method = Method(code.start, UNKNOWN_LINE.function)
            method.is_named = False
        compilation = Compilation(method, code.parts, section.is_collectible)
        if section.is_collectible:
            compilation.copy_instructions(self._memory.read)
        return compilation

    def _may_replace_collectible_code(self, section: Section) -> bool:
        """A process that has had many collectible sections also has some that were never seen."""
        ends = self._collectible_ends
        overlaps = any(begin < section.end and section.begin < end for begin, end in ends.items())
        return overlaps or (len(ends) == _MAX_COLLECTIBLE and not section.module)

    def _precompiled_image(self, section: Section) -> ReadyToRunImage:
        image = self._precompiled.get(section.begin)
        if image is None:
            image = ReadyToRunImage(self._memory, self._images, self._layout, section)
            put_bounded(self._precompiled, section.begin, image, _MAX_SECTIONS)
        return image
