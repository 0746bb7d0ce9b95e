"""Turns kernel addresses into a profile's named locations and mappings.

None has its true address, which would undo KASLR. The kernel's image starts at a fixed
address. Modules and BPF programs lie at random distances from it, so their functions are
placed by their names. Code without a name is numbered.
"""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final
from zlib import crc32

from ebpfprof.pipeline.packed_counts import PackedCounts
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


class KernelSource:
    """`lines_for` gives the lines of /proc/kallsyms that name addresses."""

    def __init__(
        self, lines_for: Callable[[list[int]], list[bytes]], build_id: Callable[[], str]
    ) -> None:
        self.build_id = build_id
        self._lines_for = lines_for
        self._lines: list[bytes] | None = None
        self._numbers: dict[int, int] = {}  # the same in each window
        self._count = 0

    def look_up_now(self, packed_counts: PackedCounts) -> None:
        """Ahead of slow work, during which other code could be loaded at these addresses."""
        self._lines = self.lines_for(_addresses_in(_instructions_in(packed_counts)))

    def lines_for(self, addresses: list[int]) -> list[bytes]:
        lines, self._lines = self._lines, None
        return self._lines_for(addresses) if lines is None and addresses else lines or []

    def number_of(self, address: int) -> int:
        if address not in self._numbers:
            if len(self._numbers) == _MAX_NUMBERS:
                self._numbers.clear()
            self._numbers[address] = self._count
            self._count += 1
        return self._numbers[address]


class KernelLocations:
    """They are added to `numbered`, and stacks are packed with their places there."""

    def __init__(
        self, packed_counts: PackedCounts, source: KernelSource, numbered: list[Location]
    ) -> None:
        instructions = _instructions_in(packed_counts)
        self.mappings: list[Mapping] = []
        self.by_stack: dict[bytes, bytes] = dict.fromkeys(instructions, b"")
        addresses = _addresses_in(instructions)
        if not addresses:
            return
        lines = source.lines_for(addresses)
        symbols, text_start = kernel.symbols_of(lines, addresses), kernel.text_start(lines)
        # pprof finds _stext by its offset in the page, which is not random.
        mapping = Mapping(
            KERNEL_PATH, _IMAGE_BASE + text_start % _PAGE_BYTES, _END, 0, source.build_id()
        )
        self.mappings.append(mapping)
        numbers = {address: number for number, address in enumerate(addresses, len(numbered))}
        slots: dict[int, KernelSymbol] = {}
        for address in addresses:
            symbol = symbols.get(address)
            if symbol is None:
                function, shown = UNNAMED_KERNEL, _UNNAMED_BASE + source.number_of(address)
            else:
                function = Function(symbol.name, symbol.name, symbol.module)
                if not symbol.module and 0 < text_start <= address:
                    shown = mapping.start + address - text_start
                else:
                    shown = _place_by_name(symbol, slots) + address - symbol.start
            numbered.append(Location(function, mapping, shown if shown < _END else _END - 1))
        for stack, its_addresses in instructions.items():
            self.by_stack[stack] = pack([numbers[address] for address in its_addresses])


def _instructions_in(packed_counts: PackedCounts) -> dict[bytes, list[int]]:
    stacks = dict.fromkeys(key[0] for key in packed_counts.stacks if not isinstance(key, bytes))
    return {stack: kernel.instructions(stack) for stack in stacks}


def _addresses_in(instructions: dict[bytes, list[int]]) -> list[int]:
    """As they were met, since even their order tells of the layout."""
    return list(dict.fromkeys(address for stack in instructions.values() for address in stack))


def _place_by_name(symbol: KernelSymbol, slots: dict[int, KernelSymbol]) -> int:
    slot = crc32(f"{symbol.module}{symbol.name}".encode())
    while slots.setdefault(slot, symbol) != symbol:  # two functions may share a name
        slot += 1
    return _LOADED_BASE + slot * _FUNCTION_BYTES
