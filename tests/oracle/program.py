"""A linked program, as pyelftools, readelf and capstone see it."""

import re
from bisect import bisect_right
from typing import NamedTuple

import capstone
from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile

from support.tools import run


class Segment(NamedTuple):
    address: int
    size: int
    offset: int
    data: bytes
    is_code: bool


class Function(NamedTuple):
    start: int
    size: int
    name: str


class Program:
    """`objects` contain the program's own code; the rest is libc's."""

    def __init__(self, cpu, path, objects):
        self.cpu = cpu
        self.path = path
        with path.open("rb") as file:
            elf = ELFFile(file)
            self.segments = segments_of(elf)
            self.entry = elf["e_entry"]
            self.headers_address = self.segments[0].address + elf["e_phoff"]
            self.header_count = elf["e_phnum"]
        self._functions = self._functions_in(path)
        self._starts = [function.start for function in self._functions]
        self._own_names = {function.name for function in self._functions_in(*objects)}
        self._decoders = {False: capstone.Cs(*cpu.decoder)}
        self._decoders[True] = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB)

    def function_at(self, address):
        """None in a PLT."""
        start, size, _ = function = self._functions[bisect_right(self._starts, address) - 1]
        return function if start <= address and (not size or address < start + size) else None

    def starts_function(self, address):
        function = self.function_at(address)
        return function is not None and function.start == address

    def name_at(self, address):
        function = self.function_at(address)
        return function and function.name

    def is_own(self, address):
        return self.name_at(address) in self._own_names

    def describe(self, address, is_return_address=False):
        function = self.function_at(address - is_return_address)
        return f"{function.name}+{address - function.start:#x}" if function else f"{address:#x}"

    def instruction_at(self, address, is_thumb):
        segment = next(s for s in self.segments if 0 <= address - s.address < s.size)
        start = address - segment.address
        decoded = self._decoders[is_thumb].disasm_lite(segment.data[start : start + 15], address, 1)
        return next((f"{mnemonic} {operands}" for _, _, mnemonic, operands in decoded), "?")

    def is_call(self, address, is_thumb):
        return re.match(self.cpu.call, self.instruction_at(address, is_thumb)) is not None

    def _functions_in(self, *paths):
        without_thumb_bit = ~1 if self.cpu.name == "arm" else ~0
        symbols = run("readelf", "--syms", "--wide", *paths)
        rows = re.findall(r": (\w+) +(\w+) I?FUNC .* \d+ (\S+)$", symbols, re.MULTILINE)
        return sorted(
            Function(int(value, 16) & without_thumb_bit, int(size, 0), name)
            for value, size, name in rows
        )


def segments_of(elf):
    return [
        Segment(
            segment["p_vaddr"],
            segment["p_memsz"],
            segment["p_offset"],
            segment.data(),
            bool(segment["p_flags"] & P_FLAGS.PF_X),
        )
        for segment in elf.iter_segments("PT_LOAD")
    ]
