"""Gives kernel addresses their locations in the profile.

No location has its true address, which would undo KASLR. The kernel's image gets a fixed start.
Modules and BPF programs lie at random distances from it, so their functions are placed by a hash
of their names. Code without a name is numbered.
"""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final
from zlib import crc32

from ebpfprof.events import FileSource
from ebpfprof.pipeline.counts import CountTable
from ebpfprof.profile.model import KERNEL_PATH, Function, Location, Mapping, pack
from ebpfprof.symbolize import kernel
from ebpfprof.symbolize.kernel import KernelSymbol

UNNAMED_KERNEL = Function("[kernel]", "")

_IMAGE_BASE: Final = 1 << 63  # pprof takes a mapping from here on for a kernel's
_UNNAMED_BASE: Final = _IMAGE_BASE + (1 << 32)
_LOADED_BASE: Final = _IMAGE_BASE + (1 << 56)
_END: Final = _IMAGE_BASE + (1 << 58)
_FUNCTION_BYTES: Final = 1 << 24
_PAGE_BYTES: Final = 4096
_MAX_NUMBERS: Final = 1 << 16


class KernelLocations:
    def __init__(self, stacks: dict[bytes, list[int]]) -> None:
        self.mappings: list[Mapping] = []
        self.locations: list[Location] = []  # one for each of `addresses`
        # In the order of first use, since even their sorted order would reveal the layout.
        self.addresses = list(dict.fromkeys(each for stack in stacks.values() for each in stack))
        self._stacks = stacks

    def packed_stacks(self, first_number: int) -> dict[bytes, bytes]:
        """For each sampled kernel stack, the numbers of its locations."""
        numbers = {address: n for n, address in enumerate(self.addresses, first_number)}
        return {key: pack([numbers[each] for each in stack]) for key, stack in self._stacks.items()}


class KernelSymbolizer:
    def __init__(
        self, files: FileSource, kallsyms_lines: Callable[[list[int]], list[bytes]] | None
    ) -> None:
        self._files = files
        self._kallsyms_lines = kallsyms_lines
        self._unnamed: dict[int, int] = {}  # an address keeps its number from window to window
        self._next_number = 0

    def symbolize(self, counts: CountTable) -> KernelLocations:
        stacks = dict.fromkeys(stack for stack, _, _ in counts.details if stack)
        result = KernelLocations({stack: kernel.instructions(stack) for stack in stacks})
        addresses = result.addresses
        if not addresses:
            return result
        if self._kallsyms_lines:
            lines = self._kallsyms_lines(addresses)
        else:
            lines = kernel.lines_for(self._files.kernel_symbols(addresses), addresses)
        symbols, text_start = kernel.symbols_of(lines, addresses), kernel.text_start(lines)
        # pprof finds _stext by its offset in the page, which is not random.
        start = _IMAGE_BASE + text_start % _PAGE_BYTES
        mapping = Mapping(KERNEL_PATH, start, _END, 0, self._files.kernel_build_id())
        result.mappings.append(mapping)
        slots: dict[int, KernelSymbol] = {}
        for address in addresses:
            symbol = symbols.get(address)
            if symbol is None:
                function, shown = UNNAMED_KERNEL, _UNNAMED_BASE + self._number_of(address)
            else:
                function = Function(symbol.name, symbol.name, symbol.module)
                if not symbol.module and 0 < text_start <= address:
                    shown = start + address - text_start
                else:
                    shown = _place_by_name(symbol, slots) + address - symbol.start
            result.locations.append(Location(function, mapping, min(shown, _END - 1)))
        return result

    def _number_of(self, address: int) -> int:
        if address not in self._unnamed:
            if len(self._unnamed) == _MAX_NUMBERS:
                self._unnamed.clear()
            self._unnamed[address] = self._next_number
            self._next_number += 1
        return self._unnamed[address]


def _place_by_name(symbol: KernelSymbol, slots: dict[int, KernelSymbol]) -> int:
    slot = crc32(f"{symbol.module}{symbol.name}".encode())
    while slots.setdefault(slot, symbol) != symbol:  # two functions may share a name
        slot += 1
    return _LOADED_BASE + slot * _FUNCTION_BYTES
