"""What Go's table says of one function, read when an address in it is first asked about."""

# Compiled with mypyc.

import re
from bisect import bisect_right
from typing import Final

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.native import i64, read_i32_le
from ebpfprof.runtimes.go.pclntab import GoTable, go_table

OLDEST: Final = 18
NEWEST: Final = 26

_BUILD_INFO: Final = re.compile(
    rb"\xff Go buildinf:.[\2\3].{17}(?:devel )?go1\.(\d{1,3})", re.DOTALL
)
_IS_TOP_FRAME: Final = 1
_WRITES_SP: Final = 2
_INLINING_INDEX: Final = 2  # among a function's series
_INLINING_TREE: Final = 3  # among its data
_RECORD_BYTES: Final = 128  # as much as we need of one
_MAX_SERIES_BYTES: Final = 4 << 20
# A series that was forgotten is decoded anew, and few are long.
LONG_SERIES_BYTES = 32 << 10
MAX_LONG_SERIES_WORK = 256 << 20
_MAX_STRING_BYTES: Final = 1 << 16
_MAX_INLINING_DEPTH: Final = 256
_MAX_REMEMBERED_VALUES: Final = 1 << 17  # of about 50 bytes each
_VALUES_PER_FUNCTION: Final = 20  # what it takes by itself, in those


class Series:
    """A number that changes with the PC."""

    def __init__(self) -> None:
        self.ends: list[int] = []  # of the run of code that has each value
        self.values: list[int] = []

    def covers(self, address: int) -> bool:
        return bool(self.ends) and address < self.ends[-1]

    def at(self, address: int) -> int:
        return self.values[bisect_right(self.ends, address)] if self.covers(address) else -1


class GoSymbol:
    """A function as the source has it."""

    def __init__(self, name_offset: int, start_line: int, is_wrapper: bool) -> None:
        self.name_offset = name_offset
        self.start_line = start_line  # 0 before Go 1.20
        self.is_wrapper = is_wrapper  # which the compiler has made up
        self.name = ""  # read once it is wanted


class GoFunction:
    def __init__(self, code: "GoCode", start: int, end: int, record: bytes) -> None:
        has_start_line = code.table.has_start_lines
        tail = 40 if has_start_line else 36
        self.start = start
        self.end = end
        self.symbol = GoSymbol(
            read_i32_le(record, 4),
            read_i32_le(record, 36) if has_start_line else 0,
            record[tail] == code.wrapper_id,
        )
        self.is_top_frame = record[tail + 1] & _IS_TOP_FRAME != 0
        self.writes_sp = record[tail + 1] & _WRITES_SP != 0
        self._code = code
        self._record = record
        self._series: dict[int, Series] = {}  # by the place of their offsets in the record
        series_count, data_count = int(read_i32_le(record, 28)), record[tail + 3]
        self._inlining = tail + 4 + 4 * _INLINING_INDEX
        tree = tail + 4 + 4 * (series_count + _INLINING_TREE)
        has_tree = series_count > _INLINING_INDEX and data_count > _INLINING_TREE
        self._tree: int = read_i32_le(record, tree) if has_tree and tree + 4 <= len(record) else -1

    def frame_sizes(self) -> Series:
        """How far SP is below its value at the entry. It leaves out the padding, and C code."""
        return self._series_at(16)

    def line_at(self, address: int) -> int:
        return max(self._series_at(24).at(address), 0)

    def file_at(self, address: int) -> int:
        """For `GoCode.file_name`."""
        number = self._series_at(20).at(address)
        return int(read_i32_le(self._record, 32)) + number if number >= 0 else -1

    def calls_at(self, address: int) -> list[tuple[GoSymbol, int]]:
        """Innermost first, each with an address that has its line. Wrappers are among them."""
        calls: list[tuple[GoSymbol, int]] = []
        while self._tree >= 0 and (index := self._series_at(self._inlining).at(address)) >= 0:
            if len(calls) == _MAX_INLINING_DEPTH:
                raise BadFileError("Go's inlined calls go in a circle")
            symbol, call_offset = self._code.inlined_call(self._tree, index)
            calls.append((symbol, address))
            address = self.start + call_offset
        calls.append((self.symbol, address))
        return calls

    def _series_at(self, field: int) -> Series:
        series = self._series.get(field)
        if series is None:
            offset = read_i32_le(self._record, field)
            series = self._series[field] = self._code.series(offset, self.start, self.end)
        return series


class GoCode:
    """The Go code of one file. Anything here may raise BadFileError."""

    def __init__(self, elf: Elf, table: GoTable, version: int) -> None:
        self.table = table
        self.version = version  # the 26 of 1.26
        self.wrapper_id = 21 + (version >= 22) + (version >= 25)  # it comes after all the others
        self._elf = elf
        self._function_data = table.module.function_data
        self._last: GoFunction | None = None
        self._parse_budget = MAX_LONG_SERIES_WORK
        self._functions: dict[int, GoFunction] = {}  # by their starts
        self._values = 0  # in their series
        if table.module.code_end != table.end:
            raise BadFileError("the linker has moved Go's code apart")

    def function_at(self, address: int) -> GoFunction | None:
        function = self._last
        if function is None or not function.start <= address < function.end:
            found = self.table.find(address)
            if found is None:
                return None
            function = self._last = self._functions.get(found[0]) or self._read_function(*found)
        return function if function.frame_sizes().covers(address) else None

    def name_of(self, symbol: GoSymbol) -> str:
        if not symbol.name:
            symbol.name = self._string(self.table.names + symbol.name_offset)
        return symbol.name

    def file_name(self, number: int) -> str:
        offset = read_i32_le(self._read(self.table.units + 4 * number, 4), 0) if number >= 0 else -1
        return self._string(self.table.files + offset) if offset >= 0 else ""

    def inlined_call(self, tree: int, index: int) -> tuple[GoSymbol, int]:
        """The callee, and an offset in the function at which its caller is the innermost."""
        if self.table.has_start_lines:
            row = self._read(self._function_data + tree + 16 * index, 16)
            symbol = GoSymbol(read_i32_le(row, 4), read_i32_le(row, 12), row[0] == self.wrapper_id)
            return symbol, read_i32_le(row, 8)
        row = self._read(self._function_data + tree + 20 * index, 20)
        return GoSymbol(read_i32_le(row, 12), 0, row[2] == self.wrapper_id), read_i32_le(row, 16)

    def series(self, offset: int, start: int, end: int) -> Series:
        """Nothing says how long one is, but it is seldom longer than its function."""
        size = min(end - start + 16, 4096)
        while offset > 0:
            if size > LONG_SERIES_BYTES:
                self._parse_budget -= size
                if self._parse_budget < 0:
                    raise BadFileError("the long entries of Go's function table take too long")
            data = self._elf.read_at(self.table.values + offset, size)
            if series := _decode(data, start, self.table.quantum):
                self._values += len(series.values)
                return series
            if len(data) < size or size > min(_MAX_SERIES_BYTES, 16 * (end - start)):
                raise BadFileError("Go's function table has an entry without an end")
            size *= 8
        return Series()

    def _read_function(self, start: int, end: int, at: int) -> GoFunction:
        record = self._elf.read_at(at, _RECORD_BYTES).ljust(_RECORD_BYTES, b"\0")
        if self.table.module.text + read_i32_le(record, 0) != start:
            raise BadFileError("Go's function table contradicts itself")
        self._values += _VALUES_PER_FUNCTION
        if self._values > _MAX_REMEMBERED_VALUES:
            self._functions, self._values = {}, 0
        function = self._functions[start] = GoFunction(self, start, end, record)
        return function

    def _read(self, address: int, size: int) -> bytes:
        data = self._elf.read_at(address, size)
        if len(data) < size:
            raise BadFileError("Go's function table points outside the file")
        return data

    def _string(self, address: int) -> str:
        data = self._elf.read_at(address, 160)
        if b"\0" not in data:
            data = self._elf.read_at(address, _MAX_STRING_BYTES)
        return data.partition(b"\0")[0].decode(errors="backslashreplace")


def go_code(elf: Elf) -> GoCode:
    section = elf.section(".go.buildinfo")
    found = _BUILD_INFO.match(elf.read(section.offset, 64)) if section else None
    version = int(found[1]) if found else 0
    if not OLDEST <= version <= NEWEST:
        release = f"Go 1.{version}" if version else "its version of Go"
        raise BadFileError(f"ebpfprof knows Go 1.{OLDEST} to 1.{NEWEST}, and not {release}")
    table = go_table(elf)
    if table is None:
        raise BadFileError("Go's function table is missing")
    return GoCode(elf, table, version)


def _decode(data: bytes, start: int, quantum: i64) -> Series | None:
    """Pairs of varints: the value's change in zigzag form, and the length of code that has it."""
    series = Series()
    value: i64 = -1
    length: i64 = 0
    number: i64 = 0
    shift: i64 = 0
    is_length = False
    for position in range(len(data)):
        byte: i64 = data[position]
        number |= (byte & 0x7F) << shift
        if byte >= 0x80 and shift < 28:
            shift += 7
            continue
        if is_length:
            length += (number & 0xFFFFFFFF) * (quantum & 7)
            series.ends.append(start + int(length))
            series.values.append(value)
        elif number == 0 and position > 0:
            return series
        else:
            value += (number >> 1) ^ -(number & 1)
        is_length, number, shift = not is_length, 0, 0
    return None
