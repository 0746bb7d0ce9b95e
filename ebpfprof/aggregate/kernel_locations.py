"""Turns kernel addresses into a profile's named locations and mappings."""

from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.profile.model import KERNEL_PATH, Function, Location, Mapping, pack
from ebpfprof.symbols import kernel

UNNAMED_KERNEL = Function("[kernel]", "")

_ADDRESS_MASK = (1 << 64) - 1


class KernelSource(NamedTuple):
    lines_for: Callable[[list[int]], list[bytes]]  # of /proc/kallsyms: those that name addresses
    build_id: Callable[[], str]


class KernelLocations:
    """They are added to `numbered`, and stacks are packed with their places there."""

    def __init__(self, stacks: set[bytes], source: KernelSource, numbered: list[Location]) -> None:
        self.mappings: list[Mapping] = []
        self.by_stack: dict[bytes, bytes] = dict.fromkeys(stacks, b"")
        instructions = {stack: kernel.instructions(stack) for stack in stacks}
        addresses = list({address for stack in instructions.values() for address in stack})
        if not addresses:
            return
        lines = source.lines_for(addresses)
        names, text_start = kernel.name_addresses(lines, addresses), kernel.text_start(lines)
        start = min(text_start, *addresses) if text_start else min(addresses)
        mapping = Mapping(
            KERNEL_PATH, start, min(max(addresses) + 1, _ADDRESS_MASK), 0, source.build_id()
        )
        self.mappings.append(mapping)
        modules = kernel.modules(lines)
        functions = {a: Function(name, name, modules.get(name, "")) for a, name in names.items()}
        numbers = {address: number for number, address in enumerate(addresses, len(numbered))}
        numbered += [Location(functions.get(a, UNNAMED_KERNEL), mapping, a) for a in addresses]
        for stack, its_addresses in instructions.items():
            self.by_stack[stack] = pack([numbers[address] for address in its_addresses])
