"""The index of a table of functions, in the form that .eh_frame_hdr and Go's pclntab share."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64, read_i32_le

ROW_BYTES: Final = 8


class FunctionIndex:
    """Sorted pairs of 32-bit offsets: of a function from one base, and its entry from another."""

    def __init__(self, rows: bytes, function_base: int, entry_base: int) -> None:
        self.rows = rows[: len(rows) - len(rows) % ROW_BYTES]
        self.function_base = function_base
        self.entry_base = entry_base

    def __len__(self) -> int:
        return len(self.rows) // ROW_BYTES

    def start(self, row: int) -> int:
        return self.function_base + int(read_i32_le(self.rows, row * ROW_BYTES))

    def entry(self, row: int) -> int:
        return self.entry_base + int(read_i32_le(self.rows, row * ROW_BYTES + 4))

    def last_row_up_to(self, address: int) -> int:
        rows = self.rows
        wanted: i64 = max(-(1 << 32), min(address - self.function_base, 1 << 32))
        low: i64 = 0
        high: i64 = len(rows) // ROW_BYTES
        while low < high:
            middle = (low + high) >> 1
            if i64(read_i32_le(rows, middle * ROW_BYTES)) <= wanted:
                low = middle + 1
            else:
                high = middle
        return low - 1
