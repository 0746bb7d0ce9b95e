"""Function names for kernel addresses, from the text of /proc/kallsyms."""

# Compiled with mypyc.

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from struct import unpack
from typing import NamedTuple

TEXT_TYPES = (b"t", b"T", b"w", b"W")
OF_BPF = b"\t[bpf]"

_TEXT_START = b" _stext\n"
_END_MARKERS = (b"_etext", b"_einittext")
_PADDING_PREFIX = b"__pfx_"


def instructions(kernel_stack: bytes) -> list[int]:
    """An address in each frame's instruction: the PC, then each return address minus 1."""
    addresses = unpack(f"<{len(kernel_stack) // 8}Q", kernel_stack)
    return [*addresses[:1], *(address - 1 for address in addresses[1:] if address)]


def lines_for(blocks: Iterable[list[bytes]], addresses: list[int]) -> list[bytes]:
    """The sorted lines of kallsyms that are needed to name these addresses.

    Lines begin with fixed-width hexadecimal, so they sort and compare without parsing.
    """
    wanted = sorted(set(addresses))
    keys: list[bytes] = []
    start: list[bytes] = []
    nearest = [b""] * len(wanted)
    for lines in blocks:
        lines.sort()
        start = start or [line for line in lines if line.endswith(_TEXT_START)]
        width = lines[0].index(b" ")
        if not wanted:
            continue
        keys = keys or [b"%0*x!" % (width, address) for address in wanted]  # sorts after its line
        last = min(bisect_left(keys, lines[-1]), len(keys) - 1)
        for index in range(bisect_left(keys, lines[0]), last + 1):
            nearest[index] = max(nearest[index], lines[bisect_right(lines, keys[index]) - 1])
    return sorted({*start, *nearest} - {b""})


class KernelSymbol(NamedTuple):
    start: int
    name: str
    module: str  # "[ext4]" or "[bpf]"; empty in the kernel's own image


def symbols_of(lines: list[bytes], addresses: list[int]) -> dict[int, KernelSymbol]:
    """Omits the addresses that have no name."""
    rows = [line.split() for line in lines]
    starts = [int(row[0], 16) for row in rows]
    symbols = [_symbol(start, row) for start, row in zip(starts, rows, strict=True)]
    found: dict[int, KernelSymbol] = {}
    for address in addresses:
        index = bisect_right(starts, address) - 1
        if index >= 0 and (symbol := symbols[index]) is not None:
            found[address] = symbol
    return found


def is_of_bpf(line: bytes) -> bool:
    return OF_BPF in line


def _symbol(start: int, row: list[bytes]) -> KernelSymbol | None:
    # Without CAP_SYSLOG every address reads as zero.
    if not start or row[1] not in TEXT_TYPES or row[2] in _END_MARKERS:
        return None
    # If an interrupt stopped a function's first instruction, the byte before is in its padding.
    name = row[2].removeprefix(_PADDING_PREFIX).decode(errors="backslashreplace")
    return KernelSymbol(
        start, name, row[3].decode(errors="backslashreplace") if len(row) > 3 else ""
    )


def text_start(lines: list[bytes]) -> int:
    """The address of _stext, or 0 if the lines lack it."""
    return next((int(line.split()[0], 16) for line in lines if line.endswith(_TEXT_START)), 0)
