"""Ruby, PHP, Perl, Lua and the other `LANGUAGES`, whose stacks have native frames only."""

import re
from collections.abc import Callable

from ebpfprof.process.images import Image
from ebpfprof.runtimes.context import Attach
from ebpfprof.runtimes.languages import LANGUAGES, Language, pattern_for
from ebpfprof.runtimes.native_only import (
    WHOLE_FILE,
    Functions,
    is_generated,
    native_only,
    symbol_bounds,
)
from ebpfprof.unwind.sites import Site

_LEAST_CODE_BYTES = 64 << 10


def recognise(image: Image, note: Callable[[str], None]) -> Attach | None:
    if image.elf is None:
        return None
    names = [name for each in LANGUAGES for name in each.evaluators + each.entries]
    found = symbol_bounds(image.elf, names)
    for language in LANGUAGES:
        if re.search(pattern_for(language.files), image.path):
            is_known = any(name in found for name in language.evaluators)
            if is_known or _holds_interpreter(image):
                return _attach(image, language, _own(language, found) if is_known else WHOLE_FILE)
    for language in LANGUAGES:  # built into a program of another name
        if any(name in found for name in language.entries):
            return _attach(image, language, _own(language, found))
    return None


def _holds_interpreter(image: Image) -> bool:
    """A program such as `ruby` may only call the library that does."""
    segments = image.elf.code_segments() if image.elf else []
    return sum(segment.size for segment in segments) >= _LEAST_CODE_BYTES


def _own(language: Language, found: dict[str, tuple[int, int]]) -> list[tuple[int, int]]:
    return [found[name] for name in language.evaluators + language.entries if name in found]


def _attach(image: Image, language: Language, bounds: list[tuple[int, int]]) -> Attach:
    functions = Functions(image.path, bounds)

    def covers_with_jit(site: Site) -> bool:
        return is_generated(site) or functions.covers(site)

    covers = covers_with_jit if language.has_jit else functions.covers
    return native_only(
        covers, f"it runs {language.name}, which ebpfprof cannot read", language.remedy
    )
