"""Recognizes the root frame of a Python greenlet.

A greenlet starts on the stack of the code that first switches to it. The frames above its root
belong to other greenlets, and change while it is suspended.
"""

import re

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.plt import plt_section_at, plt_target
from ebpfprof.binary.tables import ElfTables
from ebpfprof.unwind.code import CodeMethod

_MAX_FUNCTION_BYTES = 16 << 10


def is_module(path: str) -> bool:
    return re.search(r"/_?greenlet\.([-\w]+\.)?so$", path) is not None


class GreenletRoots:
    """The module calls PyObject_Call only to run a greenlet. So this needs no symbol table."""

    def __init__(self, arch: Arch, tables: ElfTables, code: CodeMethod) -> None:
        self._arch = arch
        self._tables = tables
        self._code = code
        self._by_function: dict[int, range] = {}

    def covers(self, address: int) -> bool:
        """The address lies inside an instruction."""
        fde = self._tables.fde_if_valid(address)
        if fde is None or fde.end - fde.start > _MAX_FUNCTION_BYTES:
            return False
        if fde.start not in self._by_function:
            self._by_function[fde.start] = self._root_in(fde.start, fde.end)
        return address in self._by_function[fde.start]

    def _root_in(self, start: int, end: int) -> range:
        """If the function can return, its caller's greenlet runs it too, except for that call."""
        analyzer, address, call, returns = self._code.analyzer, start, range(0), False
        while analyzer and address < end and (instruction := analyzer.code.at(address)):
            returns |= instruction.flow is Flow.RETURN
            if instruction.flow is Flow.CALL and any(map(self._runs_greenlet, instruction.targets)):
                call = range(address + 1, instruction.end)
            address = instruction.end
        return range(start, end) if call and address >= end and not returns else call

    def _runs_greenlet(self, callee: int) -> bool:
        elf = self._tables.elf
        try:
            plt = plt_section_at(elf, callee)
            stub = self._arch.plt_stub(elf.read_at, plt.address, callee) if plt else None
            target = plt_target(elf, stub) if stub else None
        except BadFileError:
            return False
        return target is not None and target.name == "PyObject_Call"
