"""Code that a process copies or checksums, and that a breakpoint would therefore break.

The kernel identifies a breakpoint by its file and offset. In a copy, it raises SIGTRAP.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import Symbol, Symbols

_COPIED = "{} copies its code, and a copied breakpoint would kill the process"
_CHECKED = "{} checks its code, and a breakpoint would fail the check"

_V8 = _COPIED.format("V8")
_DOTNET = _COPIED.format(".NET")
_FIPS = _CHECKED.format("a FIPS module")
# .NET's templates lie apart from each other. Each has a label at its end.
_DOTNET_TEMPLATE = re.compile(
    r"(JIT_WriteBarrier_\w+|\w+PrecodeCode\d*|CallCountingStubCode\d*)_End"
)
# The linker defines __stop_NAME only for a program that uses it. tcmalloc and glibc use it only to
# recognise their own frames.
_OWN_SECTION = re.compile(r"(?!google_malloc|malloc_hook|__libc_)\w+")

# Settings by which a process moves whole files to huge pages, and the names of those files.
_PROGRAMS = r"(?!.*\.so\b).*"
_REMAPPING_SETTINGS = (
    (r"--use[-_]largepages[= ](on|silent)", _PROGRAMS),
    (r"HUGETLB_ELFMAP=(?!no)\w+", _PROGRAMS),
    (r"liblppreload\.so", _PROGRAMS),
    (r"opcache\.huge_code_pages=(1|[Oo]n|true)", r"(lib)?php.*"),
)


class _Region(NamedTuple):
    """In a file with the symbol `marker`: the code from the first to the last of `symbols`."""

    marker: str
    symbols: str
    reason: str


_REGIONS = (
    _Region("v8_Default_embedded_blob_", r"Builtins_\w+|v8_Default_embedded_blob_code_", _V8),
    _Region("_ZN2v88internal", r"Builtins_\w+", _V8),  # where only exported symbols are left
    _Region("JIT_PatchedCodeStart", r"JIT_PatchedCode(Start|Last)", _DOTNET),
    _Region("BORINGSSL_bcm_text_", r"BORINGSSL_bcm_text_(start|end)", _FIPS),
    _Region("FIPS_text_start", r"FIPS_text_(start|end)", _FIPS),
    _Region("wolfCrypt_FIPS_first", r"wolfCrypt_FIPS_(first|last)", _FIPS),
)


class CopiedCode:
    def __init__(self, elf: Elf, symbols: Symbols, read_named: Callable[[], list[Symbol]]) -> None:
        self._ranges: list[tuple[int, int, str]] = []
        for section in elf.sections:
            is_suspect = section.is_code and _OWN_SECTION.fullmatch(section.name)
            if is_suspect and symbols.may_contain_any([f"__stop_{section.name}\0"]):
                reason = _COPIED.format(
                    f"the program asks where section {section.name} ends, so it probably"
                )
                self._ranges.append((section.address, section.address + section.size, reason))
        if not symbols.may_contain_any([region.marker for region in _REGIONS]):
            return
        named = read_named()
        for region in _REGIONS:
            is_in = re.compile(region.symbols).fullmatch
            if symbols.may_contain_any([region.marker]) and (
                found := [s for s in named if is_in(s.name)]
            ):
                start, end = min(s.start for s in found), max(s.start + s.size for s in found)
                self._ranges.append((start, end, region.reason))
        ends = {m[1]: s.start for s in named if (m := _DOTNET_TEMPLATE.fullmatch(s.name))}
        self._ranges += [(s.start, ends[s.name], _DOTNET) for s in named if s.name in ends]

    def refusal(self, start: int, end: int) -> str:
        """Why this range of code cannot be probed; empty if it can."""
        end = max(end, start + 1)
        return next((why for low, high, why in self._ranges if start < high and low < end), "")


def moving_refusal(path: str, settings: str) -> str:
    """`settings` has the arguments and the environment of a process that maps the file."""
    for pattern, names in _REMAPPING_SETTINGS:
        if (match := re.search(pattern, settings)) and re.fullmatch(names, os.path.basename(path)):
            return _COPIED.format(f"with {match[0]} the program")
    return ""
