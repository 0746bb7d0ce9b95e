"""The tables in which libjvm.so describes its own structures, for debuggers."""

from collections.abc import Iterator

from ebpfprof.runtimes.hotspot.memory import PAGE_BYTES, Memory, signed, unsigned

_STRUCTS, _TYPES = "gHotSpotVMStructs", "gHotSpotVMTypes"
_STRUCT, _TYPE = "gHotSpotVMStructEntry", "gHotSpotVMTypeEntry"
_STRUCT_COLUMNS = ("TypeName", "FieldName", "IsStatic", "Offset", "Address")
_TYPE_COLUMNS = ("TypeName", "Size")
SYMBOLS = (
    _STRUCTS,
    _TYPES,
    f"{_STRUCT}ArrayStride",
    f"{_TYPE}ArrayStride",
    *(f"{_STRUCT}{column}Offset" for column in _STRUCT_COLUMNS),
    *(f"{_TYPE}{column}Offset" for column in _TYPE_COLUMNS),
)

_MAX_ROWS = 8192
_MAX_ROW_BYTES = 256
_ROWS_PER_READ = 64
_MAX_OFFSET = 1 << 16


class Tables:
    """Names read `Type::field`. A lookup raises KeyError for what the VM does not have."""

    def __init__(self, memory: Memory, symbols: dict[str, int], load_bias: int) -> None:
        self.offsets: dict[str, int] = {}
        self.statics: dict[str, int] = {}  # link addresses, so that other processes can use them
        self.sizes: dict[str, int] = {}
        self._memory = memory
        self._values = {name: memory.word(address + load_bias) for name, address in symbols.items()}
        self._pages: dict[int, bytes] = {}
        self.is_whole = True

        kind, field, is_static, offset, address = self._columns(_STRUCT, _STRUCT_COLUMNS)
        for row in self._rows(_STRUCTS, _STRUCT, kind):
            name = f"{self._text(unsigned(row, kind, 8))}::{self._text(unsigned(row, field, 8))}"
            if signed(row, is_static, 4):
                self.statics[name] = unsigned(row, address, 8) - load_bias
            elif unsigned(row, offset, 8) < _MAX_OFFSET:
                self.offsets[name] = unsigned(row, offset, 8)
        kind, size = self._columns(_TYPE, _TYPE_COLUMNS)
        for row in self._rows(_TYPES, _TYPE, kind):
            if unsigned(row, size, 8) < _MAX_OFFSET:
                self.sizes[self._text(unsigned(row, kind, 8))] = unsigned(row, size, 8)

    def _columns(self, entry: str, names: tuple[str, ...]) -> list[int]:
        return [self._values[f"{entry}{name}Offset"] for name in names]

    def _rows(self, table: str, entry: str, name_column: int) -> Iterator[bytes]:
        """Up to the one that has no name."""
        start, stride = self._values[table], self._values[f"{entry}ArrayStride"]
        rows = b""
        for index in range(_MAX_ROWS if 0 < stride <= _MAX_ROW_BYTES else 0):
            if len(rows) < stride:
                rows = self._memory.read_some(start + index * stride, _ROWS_PER_READ * stride)
            row, rows = rows[:stride], rows[stride:]
            if len(row) < stride:
                break
            if not unsigned(row, name_column, 8):
                self.is_whole &= index > 0
                return
            yield row
        self.is_whole = False

    def _text(self, address: int) -> str:
        """They lie close together, so a page holds many."""
        number, start = divmod(address, PAGE_BYTES)
        if number not in self._pages:
            self._pages[number] = self._memory.read(number * PAGE_BYTES, PAGE_BYTES)
        page = self._pages[number]
        end = page.find(0, start)
        text = page[start:end].decode("latin-1") if end >= 0 else self._memory.text(address)
        self.is_whole &= bool(text)
        return text
