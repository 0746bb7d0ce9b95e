"""Tables of machine integers, for the hot modules."""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final, Generic, TypeVar

from ebpfprof.native import append, i64, vec

Value = TypeVar("Value")

_FREE: Final = -1
_FIRST_BITS: Final = 3
_GOLDEN_RATIO: Final = 0x9E3779B1


def bisect_left_i64(ordered: vec[i64], value: i64) -> i64:
    """Like bisect.bisect_left, without boxing each item."""
    low: i64 = 0
    high: i64 = len(ordered)
    while low < high:
        middle = (low + high) >> 1
        if ordered[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


def with_room(items: vec[i64], length: i64) -> vec[i64]:
    """Pads with zeros to at least that length, and to a multiple of 16."""
    while len(items) < length or len(items) & 15:
        items = append(items, 0)
    return items


class PairNumbers:
    """Numbers pairs from 0, in the order of first use. A pair is of 31 and of 32 unsigned bits."""

    def __init__(self) -> None:
        self.count: i64 = 0
        self._pairs = vec[i64]()
        self._bits: i64 = _FIRST_BITS
        # With linear probing. Each has a hash above a number, so a probe seldom reads a pair.
        self._slots = vec[i64]([_FREE] * (1 << _FIRST_BITS))

    def number(self, first: i64, second: i64) -> i64:
        pair, slots = first << 32 | second, self._slots
        hashed = (first * _GOLDEN_RATIO + second & 0x7FFFFFFF) * _GOLDEN_RATIO & 0x7FFFFFFF
        slot = hashed >> 31 - self._bits
        while (entry := slots[slot]) != _FREE:
            if entry >> 32 == hashed and self._pairs[entry & 0xFFFFFFFF] == pair:
                return entry & 0xFFFFFFFF
            slot = slot + 1 & len(slots) - 1
        slots[slot] = hashed << 32 | self.count
        self._pairs = append(self._pairs, pair)
        self.count += 1
        if 4 * self.count > 3 << self._bits:
            self._grow()
        return self.count - 1

    def first(self, number: i64) -> i64:
        return self._pairs[number] >> 32

    def second(self, number: i64) -> i64:
        return self._pairs[number] & 0xFFFFFFFF

    def _grow(self) -> None:
        self._bits += 1
        old, slots = self._slots, vec[i64]([_FREE] * (1 << self._bits))
        for entry in old:
            if entry != _FREE:
                slot = entry >> 63 - self._bits
                while slots[slot] != _FREE:
                    slot = slot + 1 & len(slots) - 1
                slots[slot] = entry
        self._slots = slots


class IntMap(Generic[Value]):
    """A hash table with linear probing, at most two thirds full. Keys are not negative.

    The CPU's caches are cold at the start of each batch of samples. A dict then takes three misses
    in a row: in its index, its entry and the boxed key. Here the key alone determines the slot.
    """

    def __init__(self, capacity: i64 = 0) -> None:
        self.count: i64 = 0
        self._bits: i64 = _FIRST_BITS
        while 3 * capacity > 2 << self._bits:
            self._bits += 1
        self._keys = vec[i64]([_FREE] * (1 << self._bits))
        self._values: list[Value | None] = [None] * (1 << self._bits)

    def get(self, key: i64) -> Value | None:
        return self._values[self._slot_of(key)]

    def put(self, key: i64, value: Value) -> None:
        slot = self._slot_of(key)
        self.count += i64(self._keys[slot] == _FREE)
        self._keys[slot], self._values[slot] = key, value
        if 3 * self.count > 2 << self._bits:
            self._grow()

    def only(self, is_kept: Callable[[Value], bool]) -> "IntMap[Value]":
        items = [(n, v) for n, v in enumerate(self._values) if v is not None and is_kept(v)]
        # Sized in advance: inserting in slot order into a growing table would form long clusters.
        kept: IntMap[Value] = IntMap(len(items))
        for slot, value in items:
            kept.put(self._keys[slot], value)
        return kept

    def values(self) -> list[Value]:
        return [value for value in self._values if value is not None]

    def _slot_of(self, key: i64) -> i64:
        keys, last = self._keys, (1 << self._bits) - 1
        # Folded first, so that the product fits a machine word.
        slot = ((key ^ key >> 31) & 0x7FFFFFFF) * _GOLDEN_RATIO >> 32 - self._bits & last
        while keys[slot] != key and keys[slot] != _FREE:
            slot = slot + 1 & last
        return slot

    def _grow(self) -> None:
        keys, values = self._keys, self._values
        self._bits += 1
        self._keys = vec[i64]([_FREE] * (2 * len(values)))
        self._values = [None] * (2 * len(values))
        for old in range(i64(len(keys))):
            if keys[old] != _FREE:
                new = self._slot_of(keys[old])
                self._keys[new], self._values[new] = keys[old], values[old]
