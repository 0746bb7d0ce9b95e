"""Function names for kernel addresses, from the text of /proc/kallsyms."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

_TEXT_TYPES = (b"t", b"T", b"w", b"W")
_END_MARKERS = (b"_etext", b"_einittext")
_PADDING_PREFIX = b"__pfx_"


def name_addresses(
    blocks: Iterable[list[bytes]], addresses: list[int]
) -> tuple[dict[int, str], int]:
    """The names of the addresses that have one, and where the kernel's text starts (or 0).

    Lines begin with hexadecimal of a fixed width, so they sort and compare as they are,
    and only the few that name an address are ever parsed.
    """
    wanted = sorted(set(addresses))
    keys: list[bytes] = []
    text_start = 0
    nearest = [b""] * len(wanted)
    for lines in blocks:
        lines.sort()
        if not text_start:
            text_start = sum([int(s.split()[0], 16) for s in lines if s.endswith(b" _stext\n")])
        if not keys:
            width = lines[0].index(b" ")
            keys = [b"%0*x!" % (width, address) for address in wanted]  # sorts after its own line
        last = min(bisect_left(keys, lines[-1]), len(keys) - 1)
        for index in range(bisect_left(keys, lines[0]), last + 1):
            nearest[index] = max(nearest[index], lines[bisect_right(lines, keys[index]) - 1])

    names: dict[int, str] = {}
    line = b""
    for address, candidate in zip(wanted, nearest, strict=True):
        line = max(line, candidate)
        if line:
            start, kind, name = line.split()[:3]
            # Without CAP_SYSLOG every address reads as zero.
            if int(start, 16) and kind in _TEXT_TYPES and name not in _END_MARKERS:
                # One less than a first instruction that an interrupt stopped is in the padding.
                names[address] = name.removeprefix(_PADDING_PREFIX).decode(errors="replace")
    return names, text_start
