"""Finds the layout of a PHP build in its file, which may be stripped."""

import re
from collections import Counter
from collections.abc import Iterator
from struct import iter_unpack
from typing import NamedTuple

from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import ElfTables

EVALUATOR = "execute_ex"
GLOBALS = "executor_globals"
FILE_GETTER = "zend_get_executed_filename_ex"

_OLDEST = (7, 4)
_VERSION = re.compile(rb"X-Powered-By: PHP/((\d+)\.(\d+)[\w.-]*)")
_MAX_FUNCTION_BYTES = 1 << 20
# Where the two fields that are derived can lie. The getter reads nothing else in these ranges.
_CURRENT_FRAME_OFFSETS = range(384, 1024)
_FILE_OFFSETS = range(112, 256)
# A generator's frame, its parent and its only child. A wrong one fails BPF's check of the links.
_GENERATOR = (56, 152, 168)
_OLD_GENERATORS = {(7, 4): (64, 160, 184), (8, 0): (56, 152, 176)}
_X86_LOAD = re.compile(rb"(?=[\x48\x49\x4c\x4d]\x8b(.)(....))", re.DOTALL)
_X86_JUMP = re.compile(rb"(?:\x0f[\x80-\x8f]|\xe9)(?=(....))", re.DOTALL)
_MIN_COLD_JUMPS = 3


class UnsupportedBuildError(Exception):
    """The message completes "shows native frames only: "."""


class Layout(NamedTuple):
    """`struct php_layout` of bpf/php.h."""

    current_frame: int
    function_file: int
    generator_frame: int
    generator_parent: int
    generator_child: int


class Build(NamedTuple):
    version: str
    layout: Layout


def read_build(elf: Elf, symbols: dict[str, tuple[int, int]]) -> Build:
    if elf.machine not in (X86_64.elf_machine, ARM64.elf_machine):
        raise UnsupportedBuildError("PHP's frames are read only on x86_64 and arm64")
    if GLOBALS not in symbols:
        raise UnsupportedBuildError("it is a thread-safe (ZTS) build of PHP")
    strings = elf.section(".rodata")
    found = _VERSION.search(elf.read(strings.offset, strings.size)) if strings else None
    if found is None:
        raise UnsupportedBuildError("its version of PHP is not in the file")
    version, release = found[1].decode(), (int(found[2]), int(found[3]))
    if release < _OLDEST:
        raise UnsupportedBuildError(f"it is PHP {version}, which is older than 7.4")
    start = symbols[GLOBALS][0]
    offsets = set(_loaded_offsets(elf, *symbols.get(FILE_GETTER, (0, 0)), start))
    frames = [offset for offset in offsets if offset in _CURRENT_FRAME_OFFSETS]
    files = [offset for offset in offsets if offset in _FILE_OFFSETS]
    if len(frames) != 1 or len(files) != 1:
        raise UnsupportedBuildError(f"the layout of this build of PHP {version} is not known")
    generator = _OLD_GENERATORS.get(release, _GENERATOR)
    return Build(version, Layout(start + frames[0], files[0], *generator))


def evaluator_parts(tables: ElfTables, start: int, size: int) -> list[tuple[int, int]]:
    """The start and size of `execute_ex` and of its cold part, which has no exported symbol."""
    jumps: Counter[tuple[int, int]] = Counter()
    if tables.elf.machine == X86_64.elf_machine:  # GCC splits functions only there
        code = tables.elf.read_at(start, min(size, _MAX_FUNCTION_BYTES))
        for jump in _X86_JUMP.finditer(code):
            target = start + jump.end() + 4 + int.from_bytes(jump[1], "little", signed=True)
            if not 0 <= target - start < size and (fde := tables.fde_if_valid(target)):
                jumps[fde.start, fde.end - fde.start] += target > fde.start  # not a tail call
    cold = [part for part, count in jumps.most_common(1) if count >= _MIN_COLD_JUMPS]
    return [(start, size), *cold]


def _loaded_offsets(elf: Elf, start: int, size: int, variable: int) -> Iterator[int]:
    """The offsets in a function's loads of words: from a register, or within the variable."""
    code = elf.read_at(start, min(size, _MAX_FUNCTION_BYTES))
    if elf.machine == X86_64.elf_machine:
        for load in _X86_LOAD.finditer(code):
            operands, offset = load[1][0], int.from_bytes(load[2], "little", signed=True)
            if operands >> 6 == 2:
                yield offset
            elif operands & 0xC7 == 5:  # relative to the next instruction
                yield start + load.start() + 7 + offset - variable
        return
    pages: dict[int, int] = {}  # by register
    for index, (word,) in enumerate(iter_unpack("<I", code[: len(code) & ~3])):
        target, base = word & 31, word >> 5 & 31
        page = pages.pop(base, None) if base == target else pages.get(base)
        if word & 0xFFC00000 == 0xF9400000:  # ldr
            offset = (word >> 10 & 0xFFF) * 8
            yield offset if page is None else page + offset - variable
            pages.pop(target, None)
        elif word & 0x9F000000 == 0x90000000:  # adrp
            distance = (word >> 5 & 0x7FFFF) << 2 | word >> 29 & 3
            distance -= distance >> 20 << 21
            pages[target] = (start + 4 * index & -4096) + distance * 4096
