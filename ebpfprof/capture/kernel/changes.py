"""Kernel code that is loaded or unloaded during a recording: BPF programs and modules.

Kernel frames are named long after they are sampled, when other code may have their addresses.
So once a range is known to have changed, a sample's addresses in it are replaced by aliases:
low addresses, with symbols of their own, that stand for the code that was there at that time.
A true address in such a range is then from before its first change.
"""

from bisect import bisect_left, bisect_right, insort
from struct import pack
from typing import NamedTuple

from ebpfprof.symbolize import kernel

_FIRST_ALIAS = 1 << 16  # stands for all code once there are too many
_ALIAS_LIMIT = 1 << 30  # no kernel has code below
_MAX_ALIASES = 1 << 16
_MAX_EVENTS = 1 << 17
_MAX_PLAIN_STACKS = 1 << 13
_PAGE_BITS = 12


class Symbol(NamedTuple):
    start: int
    end: int
    name: bytes  # with its module, as /proc/kallsyms has it


class CodeChanges:
    def __init__(self) -> None:
        self.has_any = False
        self.has_gap = False  # records of BPF programs are missing
        # For each symbol, by the pages that it is in: times, and whether it was unloaded then.
        self._events: dict[int, dict[Symbol, list[tuple[int, bool]]]] = {}
        self._event_count = 0
        self._bounds: list[int] = []  # of the changed ranges, in order: start, end, start...
        self._plain_stacks: set[bytes] = set()  # known to lie outside them
        self._aliases: list[Symbol] = []  # in order
        self._alias_starts: dict[tuple[bytes, int], int] = {}

    def add(self, symbol: Symbol, time: int, is_unloaded: bool) -> None:
        """In any order of time."""
        self._event_count += 1
        self.has_gap |= self._event_count > _MAX_EVENTS
        if self.has_gap and kernel.is_of_bpf(symbol.name):
            return
        self.has_any = True
        for page in range(symbol.start >> _PAGE_BITS, (symbol.end - 1 >> _PAGE_BITS) + 1):
            insort(self._events.setdefault(page, {}).setdefault(symbol, []), (time, is_unloaded))
        first, last = (
            bisect_left(self._bounds, symbol.start),
            bisect_right(self._bounds, symbol.end),
        )
        bounds = [symbol.start][first % 2 :] + [symbol.end][last % 2 :]
        if self._bounds[first:last] != bounds:
            self._bounds[first:last] = bounds
            self._plain_stacks.clear()

    def is_long(self) -> bool:
        return self._event_count > _MAX_EVENTS // 16

    def start_anew(self) -> None:
        """When no true address waits to be named. Aliases keep their names."""
        self.has_any = self.has_gap = False
        self._events, self._event_count, self._bounds = {}, 0, []

    def with_aliases(self, stack: bytes, time: int) -> bytes:
        if stack in self._plain_stacks:
            return stack
        addresses = kernel.instructions(stack)
        if not any(map(self.has_changed, addresses)):
            if len(self._plain_stacks) == _MAX_PLAIN_STACKS:
                self._plain_stacks.clear()
            self._plain_stacks.add(stack)
            return stack
        leaf, *calls = [self._alias(a, time) if self.has_changed(a) else a for a in addresses]
        return pack(f"<{len(addresses)}Q", leaf, *(call + 1 for call in calls))

    def has_changed(self, address: int) -> bool:
        return bisect_right(self._bounds, address) % 2 == 1

    def is_ours_to_name(self, address: int) -> bool:
        """Whether the kernel's own answer would be wrong."""
        return address < _ALIAS_LIMIT or self.has_changed(address)

    def symbol_of(self, address: int) -> Symbol | None:
        """For an alias, or a true address in a changed range."""
        if address >= _ALIAS_LIMIT:
            return self._symbol_at(address, -1)
        index = bisect_left(self._aliases, (address + 1,)) - 1
        found = self._aliases[index] if index >= 0 else None
        return found if found and found.name and address < found.end else None

    def _symbol_at(self, address: int, time: int) -> Symbol | None:
        found = [
            symbol
            for symbol, events in self._events.get(address >> _PAGE_BITS, {}).items()
            if symbol.start <= address < symbol.end and _is_loaded(events, time)
        ]
        if len(found) != 1 or (self.has_gap and kernel.is_of_bpf(found[0].name)):
            return None
        return found[0]

    def _alias(self, address: int, time: int) -> int:
        symbol = self._symbol_at(address, time) or Symbol(address, address + 1, b"")
        size = symbol.end - symbol.start
        # A program that is loaded again and again, wherever, takes one alias.
        key = (symbol.name, size if symbol.name else address)
        if key not in self._alias_starts:
            start = self._aliases[-1].end if self._aliases else _FIRST_ALIAS + 1
            if len(self._aliases) == _MAX_ALIASES or start + size > _ALIAS_LIMIT:
                return _FIRST_ALIAS
            self._aliases.append(Symbol(start, start + size, symbol.name))
            self._alias_starts[key] = start
        return self._alias_starts[key] + address - symbol.start


def _is_loaded(events: list[tuple[int, bool]], time: int) -> bool:
    """Code whose first event is its unloading was there from the start."""
    count = bisect_right(events, (time, True))
    return not events[count - 1][1] if count else events[0][1]
