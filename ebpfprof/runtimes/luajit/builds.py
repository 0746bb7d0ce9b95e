"""Finds the layout of a LuaJIT build in the code of its interpreter, which is written in assembly.

So the instructions are the same in every build, and only their offsets differ.
"""

import re
from struct import pack

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import ElfTables

C_FRAME_BYTES = 80

_BLOCK_BYTES, _BLOCKS = 16, 1536  # as in bpf/luajit.h
_MAX_CODE_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20

# r14 points into the structure that also holds global_State and the compiler's state.
_ENTER_TRACE = re.compile(
    rb"\x49\x8b\x8e(....)"  # mov rcx, [r14 + traces]
    rb"\x48\x8b\x04\xc1"  # mov rax, [rcx + 8 * rax]
    rb"\x48\x8b\x40\x58"  # mov rax, [rax + machine code]
    rb"\x48\x8b\x6c\x24\x10"  # mov rbp, [rsp + lua_State]
    rb"\x49\x89\x96(....)",  # mov [r14 + base of the trace], rdx
    re.DOTALL,
)
_SET_R14 = re.compile(rb"\x4c\x8b\x75\x10\x49\x81\xc6(....)", re.DOTALL)  # from global_State
_SET_INTERPRETING = re.compile(rb"\x41\xc7\x86(....)\xff\xff\xff\xff", re.DOTALL)
_PROTECTED_CALL = re.compile(rb"\xff\xd1()\x48\x85\xc0")  # call rcx; test rax, rax
_EXIT_HANDLER = re.compile(
    rb"\x41\x55\x41\x54\x41\x53\x41\x52.*?\x4c\x8b\x21\x48\x89\xcc", re.DOTALL
)
_PROLOGUE = re.compile(rb"(\x55?)(\x53)(\x41\x57)(\x41\x56)(\x48\x83\xec\x28)")
_EPILOGUE = re.compile(rb"\x48\x83\xc4\x28(\x41\x5e)(\x41\x5f)(\x5b)(\x5d)()")
# A call, and then `mov rdx, rbp` before any other call or any load of the base from lua_State.
_CALL_WITH_BASE_IN_RBP = re.compile(
    rb"(?=(?:\xe8|\xff\x15)....()(?:(?!\x48\x8b\x55\x20).){0,8}?\x48\x89\xea)", re.DOTALL
)
_VERSION = re.compile(rb"LuaJIT (2\.[\w.-]+)\0")


class UnsupportedBuildError(Exception):
    """The message completes "shows native frames only: "."""


class Build:
    """Addresses are link addresses."""

    def __init__(self, tables: ElfTables) -> None:
        elf = tables.elf
        if elf.machine != X86_64.elf_machine:
            raise UnsupportedBuildError("LuaJIT's frames are read only on x86_64")
        fde = tables.fde_if_valid(_find_in_code(elf, _ENTER_TRACE))
        if fde is None or fde.end - fde.start > _BLOCK_BYTES * _BLOCKS:
            raise UnsupportedBuildError("its LuaJIT has 32-bit references, or has no compiler")
        self.start, self.end = fde.start, fde.end
        code = self._code = elf.read_at(fde.start, fde.end - fde.start)
        r14, enter = _offset(_search(_SET_R14, code)[1]), _search(_ENTER_TRACE, code)
        # Offsets from global_State.
        self.traces, self.trace_base = r14 + _offset(enter[1]), r14 + _offset(enter[2])
        self.vm_state = r14 + _offset(_search(_SET_INTERPRETING, code)[1])
        self.protected_return = self.start + _search(_PROTECTED_CALL, code).start(1)
        exit_handler = _search(_EXIT_HANDLER, code)
        self.exit_start, self.exit_end = (self.start + at for at in exit_handler.span())
        _search(_PROLOGUE, code)
        if not all(0 < each < 1 << 16 for each in (self.traces, self.trace_base, self.vm_state)):
            raise UnsupportedBuildError("the layout of its LuaJIT is not known")

    def layout(self) -> bytes:
        """`struct lua_layout` of bpf/luajit.h."""
        blocks = {at.start(1) // _BLOCK_BYTES for at in _CALL_WITH_BASE_IN_RBP.finditer(self._code)}
        bits = sum(1 << block for block in blocks).to_bytes(_BLOCKS // 8, "little")
        offsets = self.protected_return - self.start, self.vm_state, self.trace_base, self.traces
        return pack("=Q5I", self.start, self.end - self.start, *offsets) + bits

    def pushed_registers(self) -> dict[int, int]:
        """How many are on the stack at each instruction that builds or removes a C frame.

        The unwind table describes only the whole frame.
        """
        counts: dict[int, int] = {}
        for found in _PROLOGUE.finditer(self._code):
            counts |= {self.start + found.start(count + 1): count for count in range(5)}
        for found in _EPILOGUE.finditer(self._code):
            counts |= {self.start + found.start(5 - count): count for count in range(5)}
        return counts


def constant_data(elf: Elf) -> bytes:
    section = elf.section(".rodata")
    return elf.read(section.offset, min(section.size, _MAX_CODE_BYTES)) if section else b""


def version_in(data: bytes) -> str:
    found = _VERSION.search(data)
    return found[1].decode() if found else "2"


def _find_in_code(elf: Elf, pattern: re.Pattern[bytes]) -> int:
    """The first match's link address, or 0. The program around LuaJIT may be large."""
    for segment in elf.code_segments():
        for at in range(0, min(segment.size, _MAX_CODE_BYTES), _PIECE_BYTES):
            size = min(_PIECE_BYTES + 64, segment.size - at)
            if found := pattern.search(elf.read(segment.offset + at, size)):
                return segment.address + at + found.start()
    return 0


def _search(pattern: re.Pattern[bytes], code: bytes) -> re.Match[bytes]:
    found = pattern.search(code)
    if found is None:
        raise UnsupportedBuildError("the layout of its LuaJIT is not known")
    return found


def _offset(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
