"""Finds the interpreter in a file with LuaJIT, which may be stripped."""

import re
from struct import pack

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import ElfTables
from ebpfprof.runtimes.luajit import arm64, x86_64
from ebpfprof.runtimes.luajit.interpreter import UnsupportedBuildError

_CPUS = {
    X86_64.elf_machine: (x86_64.ENTER_TRACE, x86_64.read_interpreter, x86_64.C_FRAME),
    ARM64.elf_machine: (arm64.ENTER_TRACE, arm64.read_interpreter, arm64.C_FRAME),
}
_BLOCK_BYTES, _BLOCKS = 16, 1536  # as in bpf/luajit.h
_MAX_SEARCHED_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20
_VERSION = re.compile(rb"LuaJIT (2\.[\w.-]+)\0")


class Build:
    """`start` and `end` are the interpreter's link addresses."""

    def __init__(self, tables: ElfTables) -> None:
        elf = tables.elf
        if elf.machine not in _CPUS:
            raise UnsupportedBuildError("LuaJIT's frames are read only on x86_64 and arm64")
        self.arch = BY_ELF_MACHINE[elf.machine]
        self.code_unit = 4 if self.arch is ARM64 else 1  # the bytes that instructions are made of
        enter_trace, read_interpreter, self.c_frame = _CPUS[elf.machine]
        fde = tables.fde_if_valid(_find_in_code(elf, enter_trace))
        if fde is None or fde.end - fde.start > _BLOCK_BYTES * _BLOCKS:
            raise UnsupportedBuildError("its LuaJIT has 32-bit references, or has no compiler")
        self.start, self.end = fde.start, fde.end
        self.interpreter = read_interpreter(elf.read_at(fde.start, fde.end - fde.start))
        if not all(0 < offset < 1 << 16 for offset in self.interpreter[:3]):
            raise UnsupportedBuildError("the layout of its LuaJIT is not known")

    def layout(self) -> bytes:
        """`struct lua_layout` of bpf/luajit.h."""
        blocks = {at // _BLOCK_BYTES for at in self.interpreter.calls_with_unsaved_base}
        bits = sum(1 << block for block in blocks if block < _BLOCKS)
        fields = pack("=Q4I", self.start, self.end - self.start, *self.interpreter[:3])
        return fields + bits.to_bytes(_BLOCKS // 8, "little")


def constant_data(elf: Elf) -> bytes:
    section = elf.section(".rodata")
    return elf.read(section.offset, min(section.size, _MAX_SEARCHED_BYTES)) if section else b""


def version_in(data: bytes) -> str:
    found = _VERSION.search(data)
    return found[1].decode() if found else "2"


def _find_in_code(elf: Elf, pattern: re.Pattern[bytes]) -> int:
    """The first match's link address, or 0. The program around LuaJIT may be large."""
    for segment in elf.code_segments():
        for at in range(0, min(segment.size, _MAX_SEARCHED_BYTES), _PIECE_BYTES):
            size = min(_PIECE_BYTES + 64, segment.size - at)
            if found := pattern.search(elf.read(segment.offset + at, size)):
                return segment.address + at + found.start()
    return 0
