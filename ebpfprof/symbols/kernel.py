"""Function names for kernel addresses, from the text of /proc/kallsyms."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from struct import unpack

_TEXT_TYPES = (b"t", b"T", b"w", b"W")
_TEXT_START = b" _stext\n"
_END_MARKERS = (b"_etext", b"_einittext")
_PADDING_PREFIX = b"__pfx_"


def instructions(kernel_stack: bytes) -> list[int]:
    """An address inside each frame's instruction: the PC, and then the byte before each return."""
    addresses = unpack(f"<{len(kernel_stack) // 8}Q", kernel_stack)
    return [*addresses[:1], *(address - 1 for address in addresses[1:] if address)]


def lines_for(blocks: Iterable[list[bytes]], addresses: list[int]) -> list[bytes]:
    """The few lines, in order, that say all there is to say of these addresses.

    Lines begin with hexadecimal of a fixed width, so they sort and compare unparsed.
    """
    wanted = sorted(set(addresses))
    keys: list[bytes] = []
    start: list[bytes] = []
    nearest = [b""] * len(wanted)
    for lines in blocks:
        lines.sort()
        start = start or [line for line in lines if line.endswith(_TEXT_START)]
        width = lines[0].index(b" ")
        keys = keys or [b"%0*x!" % (width, address) for address in wanted]  # sorts after its line
        last = min(bisect_left(keys, lines[-1]), len(keys) - 1)
        for index in range(bisect_left(keys, lines[0]), last + 1):
            nearest[index] = max(nearest[index], lines[bisect_right(lines, keys[index]) - 1])
    return sorted({*start, *nearest} - {b""})


def name_addresses(lines: list[bytes], addresses: list[int]) -> dict[int, str]:
    """Leaves out the addresses that have no name."""
    symbols = [line.split()[:3] for line in lines]
    starts = [int(start, 16) for start, _, _ in symbols]
    names: dict[int, str] = {}
    for address in addresses:
        index = bisect_right(starts, address) - 1
        # Without CAP_SYSLOG every address reads as zero.
        if index >= 0 and starts[index]:
            _, kind, name = symbols[index]
            if kind in _TEXT_TYPES and name not in _END_MARKERS:
                # One less than a first instruction that an interrupt stopped is in the padding.
                names[address] = name.removeprefix(_PADDING_PREFIX).decode(errors="replace")
    return names


def modules(lines: list[bytes]) -> dict[str, str]:
    """By a function's name, what it was loaded with: "[ext4]", or "[bpf]"."""
    rows = [line.decode(errors="replace").split() for line in lines]
    return {row[2]: row[3] for row in rows if len(row) > 3}


def text_start(lines: list[bytes]) -> int:
    """0 if they do not tell."""
    return next((int(line.split()[0], 16) for line in lines if line.endswith(_TEXT_START)), 0)
