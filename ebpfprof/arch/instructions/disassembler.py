"""capstone, asked once for each encoding: a few thousand of them make up most of all code."""

# Compiled with mypyc.

from collections.abc import Iterable

from ebpfprof.arch.instructions.libcapstone import Engine

KNOWN_ENCODINGS = 16384

# Every instruction is read as if it lay here, so that its text holds wherever it does lie.
_ORIGIN = 1 << 30

Text = tuple[int, str, str]
"""An instruction's size, name and operands."""


class Disassembler:
    """`sizes` are those worth remembering. No encoding is the beginning of another."""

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
    """Of the instruction at `address`, where capstone gives the target as an address."""
    return int(operands.rpartition("#")[2], 0) - _ORIGIN + address
