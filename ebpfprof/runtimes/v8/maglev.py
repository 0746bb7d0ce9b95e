"""Source positions for the Maglev code of V8 13, which has no table of them.

Each call and each guard leads to a deoptimization exit, and the relocation records give each
exit's position:

    return address -> safepoint table -> exit <- conditional jump
"""

# Compiled with mypyc.

import re
from itertools import pairwise
from struct import unpack_from
from typing import Final

from ebpfprof.runtimes.v8.positions import PositionTable, inlining_id, make_position

# Records of four kinds: the script offset, the inlining id, the reason and the exit's index.
_EXIT_RECORDS: Final = re.compile(rb"\x47.(....)\x4b\0(....)\x4f\0.\x53\0(....)", re.DOTALL)
_CONDITIONAL_JUMP: Final = re.compile(rb"\x0f[\x80-\x8f](?=(....))", re.DOTALL)  # on x86_64
_X86_EXIT_BYTES: Final = 4
_SAFEPOINTS_HEAD_BYTES: Final = 16
_MAX_INLINING_DEPTH: Final = 64


def maglev_positions(
    instructions: bytes, safepoints: bytes, relocations: bytes, first_exit: int, calls: list[int]
) -> PositionTable:
    """`calls` has the position at which each inlined function is called.

    A return address gets its exact position. Code between two points has that of the second, as
    seen from the innermost function that contains both.
    """
    exits = {
        _signed(match[3]): make_position(_signed(match[1]), _signed(match[2]))
        for match in _EXIT_RECORDS.finditer(relocations[::-1])
    }
    points = _return_addresses(safepoints)
    for match in _CONDITIONAL_JUMP.finditer(instructions, 0, first_exit):
        end = match.end() + 4
        index, rest = divmod(end + _signed(match[1]) - first_exit, _X86_EXIT_BYTES)
        if index in exits and not rest:
            points.append((end, index))
    known = sorted([(pc, exits[index]) for pc, index in points if index in exits])
    table = PositionTable()
    for (start, before), (end, position) in pairwise([(0, 0), *known, (first_exit, 0)]):
        if start < end <= len(instructions):
            outer = {inlining_id(each) for each in _with_callers(before, calls)}
            shared = [each for each in _with_callers(position, calls) if inlining_id(each) in outer]
            table.add(start, shared[0] if shared else 0)
            table.add(end - 1, position)
    return table


def _with_callers(position: int, calls: list[int]) -> list[int]:
    chain = [position]
    while 0 <= (index := inlining_id(chain[-1])) < len(calls) and len(chain) < _MAX_INLINING_DEPTH:
        chain.append(calls[index])
    return chain


def _return_addresses(table: bytes) -> list[tuple[int, int]]:
    """Each with the index of its exit. The head says how wide the fields are."""
    if len(table) < _SAFEPOINTS_HEAD_BYTES:
        return []
    count, widths = unpack_from("<II", table, 4)
    pc_bytes, index_bytes = widths >> 4 & 7, widths >> 7 & 7
    row_bytes = 2 * pc_bytes + index_bytes + 1 + (widths >> 1 & 7)
    end = _SAFEPOINTS_HEAD_BYTES + count * row_bytes
    if not widths & 1 or end > len(table):
        return []
    rows = [
        table[at : at + pc_bytes + index_bytes]
        for at in range(_SAFEPOINTS_HEAD_BYTES, end, row_bytes)
    ]
    return [
        (int.from_bytes(row[:pc_bytes], "little"), int.from_bytes(row[pc_bytes:], "little") - 1)
        for row in rows
    ]


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
