"""A map for the look-ups that each frame makes.

The caches are cold whenever a batch of samples begins. A dict then misses them three times in a
row, in its index, its entry and the boxed key. Here a key's place follows from the key.
"""

# Compiled with mypyc.

from collections.abc import Callable
from typing import Final, Generic, TypeVar

from ebpfprof.native import i64, vec

Value = TypeVar("Value")

_FREE: Final = -1
_FIRST_BITS: Final = 3
_GOLDEN_RATIO: Final = 0x9E3779B1


class IntMap(Generic[Value]):
    """Keys are not negative. They are probed for in turn, and at most two thirds of places held."""

    def __init__(self, room: i64 = 0) -> None:
        self.count: i64 = 0
        self._bits: i64 = _FIRST_BITS
        while 3 * room > 2 << self._bits:
            self._bits += 1
        self._keys = vec[i64]([_FREE] * (1 << self._bits))
        self._values: list[Value | None] = [None] * (1 << self._bits)

    def get(self, key: i64) -> Value | None:
        return self._values[self._place_of(key)]

    def put(self, key: i64, value: Value) -> None:
        place = self._place_of(key)
        self.count += i64(self._keys[place] == _FREE)
        self._keys[place], self._values[place] = key, value
        if 3 * self.count > 2 << self._bits:
            self._grow()

    def only(self, is_kept: Callable[[Value], bool]) -> "IntMap[Value]":
        held = [(n, v) for n, v in enumerate(self._values) if v is not None and is_kept(v)]
        # In a map that had yet to grow, keys that come in the order of their places would pile up.
        kept: IntMap[Value] = IntMap(len(held))
        for place, value in held:
            kept.put(self._keys[place], value)
        return kept

    def values(self) -> list[Value]:
        return [value for value in self._values if value is not None]

    def _place_of(self, key: i64) -> i64:
        keys, last = self._keys, (1 << self._bits) - 1
        # Folded first, so that the product fits a machine word.
        place = ((key ^ key >> 31) & 0x7FFFFFFF) * _GOLDEN_RATIO >> 32 - self._bits & last
        while keys[place] != key and keys[place] != _FREE:
            place = place + 1 & last
        return place

    def _grow(self) -> None:
        keys, values = self._keys, self._values
        self._bits += 1
        self._keys = vec[i64]([_FREE] * (2 * len(values)))
        self._values = [None] * (2 * len(values))
        for old in range(i64(len(keys))):
            if keys[old] != _FREE:
                new = self._place_of(keys[old])
                self._keys[new], self._values[new] = keys[old], values[old]
