"""A cache in front of capstone. A few thousand encodings make up most of all code."""

# Compiled with mypyc.

from collections.abc import Iterable

from ebpfprof.arch.instructions.libcapstone import Engine

KNOWN_ENCODINGS = 16384

# Every instruction is disassembled at this address, so that its text can be cached.
_ORIGIN = 1 << 30

Text = tuple[int, str, str]
"""An instruction's size, name and operands."""


class Disassembler:
    """Caches the instructions of the given sizes. No encoding is a prefix of another."""

    def __init__(self, arch: int, mode: int, sizes: Iterable[int]) -> None:
        self._engine = Engine(arch, mode)
        self._sizes = tuple(sizes)
        self._known: dict[bytes, Text] = {}

    def first_in(self, code: bytes) -> Text | None:
        for size in self._sizes:
            if text := self._known.get(code[:size]):
                return text
        text = self._engine.first_in(code, _ORIGIN)
        if text and text[0] in self._sizes:
            if len(self._known) == KNOWN_ENCODINGS:
                self._known.clear()
            self._known[code[: text[0]]] = text
        return text


def branch_target(operands: str, address: int) -> int:
    """The target of the branch at `address`, for CPUs where capstone prints an address."""
    return int(operands.rpartition("#")[2], 0) - _ORIGIN + address
