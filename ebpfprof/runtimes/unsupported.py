"""Runtimes whose frames cannot be read. Their stack traces are marked as incomplete.

`detect` finds the interpreters in `languages`. Other runtimes use `attach_unsupported` for a
version or a CPU that they do not support.
"""

# Compiled with mypyc.

import re
from collections.abc import Callable, Iterable
from typing import Final

from ebpfprof.arch.arm import ARM
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import own_symbols
from ebpfprof.events import Sample
from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach, RuntimeContext, Warn
from ebpfprof.runtimes.languages import LANGUAGES, Language, path_pattern
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import MissingFrames, Outcome
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

WHOLE_FILE: Final = [(0, 1 << 60)]

_MIN_INTERPRETER_BYTES: Final = 64 << 10  # a smaller `lua` only calls liblua
_IN_LUAJIT: Final = "luaJIT_setmode"  # it also exports Lua's entry points, but has its own runtime


class FunctionSet:
    """Some functions of one file, each given by its start and size."""

    def __init__(self, path: str, bounds: Iterable[tuple[int, int]]) -> None:
        self._path = path
        self._bounds = [(start, start + size) for start, size in bounds]

    def covers(self, site: Site) -> bool:
        address, image = site.address, site.image
        for start, end in self._bounds:
            if start <= address < end:
                return image is not None and image.path == self._path
        return False


class UnsupportedRuntime(Runtime):
    """`hides_frames` says whether a native frame is running code of the language."""

    def __init__(
        self, hides_frames: Callable[[Site], bool], missing: MissingFrames, cause: str
    ) -> None:
        self._cause = cause
        self._hides_frames = hides_frames
        self._missing = missing

    def describe(self) -> str:
        return f"Stacks show native frames only: {self._cause}."

    def merges_frames(self) -> bool:
        return True

    def missing_frames_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        return self._missing if frame_list.has(self._hides_frames) else None

    def prefetch(self, sample: Sample) -> bool:
        return True

    def can_wait(self) -> bool:
        return True

    def forked(self, pid: int) -> Runtime | None:
        return self


def attach_unsupported(hides_frames: Callable[[Site], bool], cause: str, remedy: str) -> Attach:
    """`cause` and `remedy` are sentences without their full stops."""
    return lambda context, space, mapping: UnsupportedRuntime(
        hides_frames, unsupported_reason(context, cause, remedy), cause
    )


def unsupported_reason(context: RuntimeContext, cause: str, remedy: str) -> MissingFrames:
    text = f"shows native frames only: {cause}. {remedy}."
    return context.missing_frames(Outcome.RUNTIME_UNSUPPORTED, text)


def symbol_bounds(elf: Elf, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The start, without the Thumb bit, and the size of each function that the file has."""
    table = own_symbols(elf)
    found = table.find(names) if table else {}
    mask = ~1 if elf.machine == ARM.elf_machine else -1
    return {name: (start & mask, size) for name, (start, size) in found.items() if size}


def is_generated(site: Site) -> bool:
    """Whether the site is in code that has no ELF file and no name from a perf map."""
    image = site.image
    return image is not None and image.elf is None and not image.is_unreadable


def detect(image: Image, warn: Warn) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    names = [name for each in LANGUAGES for name in each.evaluators + each.entry_points]
    found = symbol_bounds(elf, [*names, _IN_LUAJIT])
    if _IN_LUAJIT in found:
        return None
    for language in LANGUAGES:
        if re.search(path_pattern(language.files), image.path):
            if any(name in found for name in language.evaluators):
                return _attach_language(image, language, found)
            if sum([segment.size for segment in elf.code_segments()]) >= _MIN_INTERPRETER_BYTES:
                return _attach_language(image, language, {})
    for language in LANGUAGES:  # linked into a program of another name
        if any(name in found for name in language.entry_points):
            return _attach_language(image, language, found)
    return None


def _attach_language(image: Image, language: Language, found: dict[str, tuple[int, int]]) -> Attach:
    bounds = [found[name] for name in language.evaluators + language.entry_points if name in found]
    functions = FunctionSet(image.path, bounds or WHOLE_FILE)

    def covers_with_jit(site: Site) -> bool:
        return is_generated(site) or functions.covers(site)

    covers = covers_with_jit if language.has_jit else functions.covers
    cause = f"it runs {language.name}, which ebpfprof cannot read"
    return attach_unsupported(covers, cause, language.remedy)
