"""Reads atoms from the VM's table, and spells functions as Erlang and Elixir do."""

import re
from collections.abc import Callable
from struct import Struct

ReadAll = Callable[[list[tuple[int, int]]], list[bytes]]  # by address and size; b"" if it fails

_TAG, _TAG_BITS = 0x0B, 6
_SEGMENT_ATOMS = 1024
_ATOM = Struct("<16xi4xH6xQ")  # its index, and the size and address of its name
_MAX_NAME_BYTES = 1024
_MAX_CACHED = 1 << 16


def is_atom(term: int) -> bool:
    return term % (1 << _TAG_BITS) == _TAG and term >> _TAG_BITS < 1 << 31


def function_name(module: str, function: str, arity: int) -> str:
    if module.startswith("Elixir."):
        return f"{module.removeprefix('Elixir.')}.{function}/{arity}"
    return f"{_quoted(module)}:{_quoted(function)}/{arity}"


def _quoted(atom: str) -> str:
    return atom if re.fullmatch(r"[a-z][\w@]*", atom) else f"'{atom}'"


class Atoms:
    """`segments` is the table's array of arrays. Atoms are never freed."""

    def __init__(self, read_all: ReadAll, segments: int, has_binaries: bool) -> None:
        self._read_all = read_all
        self._segments = segments
        self._has_binaries = has_binaries  # from OTP 28, a name is a binary and not a C string
        self._names: dict[int, str] = {}

    def is_valid(self) -> bool:
        return self.names([_TAG, 1 << _TAG_BITS | _TAG]) == ["false", "true"]

    def names(self, terms: list[int]) -> list[str | None]:
        if len(self._names) > _MAX_CACHED:
            self._names = {}
        new = sorted({term for term in terms if term not in self._names and is_atom(term)})
        indexes = [term >> _TAG_BITS for term in new]
        numbers = sorted({index // _SEGMENT_ATOMS for index in indexes})
        starts = self._words([self._segments + 8 * number for number in numbers])
        segments = dict(zip(numbers, starts, strict=True))
        slots = [segments[n // _SEGMENT_ATOMS] + 8 * (n % _SEGMENT_ATOMS) for n in indexes]
        atoms = self._read_all([(address, _ATOM.size) for address in self._words(slots)])
        spans: dict[int, tuple[int, int]] = {}
        for term, atom in zip(new, atoms, strict=True):
            index, size, text = _ATOM.unpack(atom) if atom else (-1, 0, 0)
            if index == term >> _TAG_BITS and 0 < size <= _MAX_NAME_BYTES:
                spans[term] = text, size
        texts = self._bytes_of(list(spans.values())) if self._has_binaries else list(spans.values())
        for term, name in zip(spans, self._read_all(texts), strict=True):
            if name:
                self._names[term] = name.decode(errors="backslashreplace")
        return [self._names.get(term) for term in terms]

    def _bytes_of(self, binaries: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """After its header, a short one has its size in bits and its bytes. Others point."""
        seconds = self._words([(term & ~7) + 8 for term, _ in binaries])
        return [
            ((term & ~7) + 16 if second == 8 * size else second & ~3, size)
            for (term, size), second in zip(binaries, seconds, strict=True)
        ]

    def _words(self, addresses: list[int]) -> list[int]:
        words = self._read_all([(address, 8) for address in addresses])
        return [int.from_bytes(word, "little") for word in words]
