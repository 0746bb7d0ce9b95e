"""Reads the names and lines of Java methods.

A Method points to its body (ConstMethod), and that to its class's constant pool.
"""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.int_map import IntMap
from ebpfprof.native import BytesWriter, i64, read_i32_le, read_i64_le, write_i32_le
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.generated_names import stable_class_name
from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.memory import (
    CachedObject,
    CacheValidator,
    Fingerprint,
    JvmMemory,
    Range,
    unsigned,
)
from ebpfprof.unwind.sites import Site

NO_INDEX: Final = -1  # a bytecode index that means the method as a whole

_ADDRESS_LIMIT: Final = 1 << 60
_HAS_LINES: Final = 1
_USUAL_BODY_BYTES: Final = 384
_MAX_BODY_BYTES: Final = 1 << 18
_USUAL_SYMBOL_BYTES: Final = 128
_MAX_NAME_BYTES: Final = 2048

_MAX_NUMBER_BYTES: Final = 5
_FIRST_HIGH_BYTE: Final = 192  # from here on, another byte follows
_ESCAPE: Final = 0xFF
_MAX_INLINING: Final = 256

_PRIMITIVES: Final = {
    "B": "byte",
    "C": "char",
    "D": "double",
    "F": "float",
    "I": "int",
    "J": "long",
    "S": "short",
    "Z": "boolean",
}


@mypyc_attr(acyclic=True)
class CompressedStream:
    """Reads the JVM's compressed numbers. Raises IndexError past the end."""

    def __init__(self, data: bytes, position: i64, lowest_byte: i64) -> None:
        self.position = position
        self._data = data
        self._lowest_byte = lowest_byte

    def byte(self) -> i64:
        self.position += 1
        return self._data[self.position - 1]

    def number(self) -> i64:
        number: i64 = 0
        for index in range(i64(_MAX_NUMBER_BYTES)):
            byte = self.byte()
            number += (byte - self._lowest_byte) << 6 * index
            if byte < _FIRST_HIGH_BYTE:
                break
        return number & 0xFFFFFFFF

    def signed_number(self) -> i64:
        number = self.number()
        return number >> 1 ^ -(number & 1)


@mypyc_attr(acyclic=True)
class ScopeFrame:
    def __init__(self, method: i64, index: i64) -> None:
        self.method = method  # the address of a Method
        self.index = index  # of a bytecode in it


def line_table(stream: CompressedStream) -> bytes:
    """Pairs of i32: a bytecode index and the line that starts there, in the class file's order."""
    pairs = BytesWriter()
    index: i64 = 0
    line: i64 = 0
    try:
        while byte := stream.byte():
            if byte == _ESCAPE:
                index += stream.signed_number()
                line += stream.signed_number()
            else:
                index += byte >> 3
                line += byte & 7
            write_i32_le(pairs, int(index & 0xFFFF))
            write_i32_le(pairs, int(line & 0xFFFF))
    except IndexError:
        return b""
    return pairs.getvalue()


def scope_chain(stream: CompressedStream, metadata: bytes) -> list[ScopeFrame]:
    """Innermost first. A scope refers to its method by a position in the blob's `metadata`."""
    chain: list[ScopeFrame] = []
    try:
        for _ in range(_MAX_INLINING):
            caller = stream.number()
            chain.append(ScopeFrame(_method_in(metadata, stream.number()), stream.number() - 1))
            if not caller:
                return chain
            stream.position = caller
    except IndexError:
        pass
    return []


def calling_methods(stream: CompressedStream, scopes: list[int], metadata: bytes) -> set[int]:
    """The methods that these scopes are inlined into, however deeply."""
    methods: set[int] = set()
    seen: set[int] = set()
    try:
        for scope in scopes:
            stream.position = scope
            caller = stream.number()
            while caller and caller not in seen:
                seen.add(caller)
                stream.position = caller
                caller = stream.number()
                methods.add(_method_in(metadata, stream.number()))
    except IndexError:
        pass
    return methods


def _method_in(metadata: bytes, number: i64) -> i64:
    """Numbers start at 1."""
    return read_i64_le(metadata, 8 * number - 8) if 0 < 8 * number <= len(metadata) else i64(0)


class JavaClass(CachedObject):
    def __init__(self, fingerprint: Fingerprint, name: str, file: str) -> None:
        super().__init__(fingerprint)
        self.name = name
        self.file = file


class JavaMethod(CachedObject):
    def __init__(
        self, fingerprint: Fingerprint, holder: JavaClass, name: str, descriptor: str, lines: bytes
    ) -> None:
        super().__init__(fingerprint)
        qualified = f"{holder.name}.{name}"
        symbol = qualified + parameter_list(stable_class_name(descriptor))  # unique per overload
        self.function = Function(qualified, symbol, holder.file, _lowest_line(lines))
        self.holder = holder
        self.code_start = self.code_end = 0  # of its bytecodes
        self.site: Site | None = None  # for NO_INDEX
        self.sites: dict[int, Site] = {}  # of its interpreted frames, by bytecode index
        self._lines = lines

    def first_index_with_line(self) -> int:
        return int(read_i32_le(self._lines, 0)) if self._lines else NO_INDEX

    def line_at(self, index: i64) -> Line:
        """As in the JVM: the first line that starts at the index, or else the last before it."""
        best: i64 = -1
        number = self.function.start_line
        for at in range(0, i64(len(self._lines)), 8):
            start, line = i64(read_i32_le(self._lines, at)), int(read_i32_le(self._lines, at + 4))
            if start == index:
                return Line(self.function, line)
            if best <= start < index:
                best, number = start, line
        return Line(self.function, number)


def _lowest_line(lines: bytes) -> int:
    lowest = read_i32_le(lines, 4) if lines else 0
    for at in range(4, len(lines), 8):
        lowest = min(lowest, read_i32_le(lines, at))
    return int(lowest)


class MethodCache:
    def __init__(self, memory: JvmMemory, layout: VmLayout, validator: CacheValidator) -> None:
        self._memory = memory
        self._layout = layout
        self._validator = validator
        self._methods: IntMap[JavaMethod] = IntMap()
        self._classes: dict[int, JavaClass] = {}  # by constant pool

    def __len__(self) -> int:
        return int(self._methods.count)

    def at(self, address: int, in_use_since: int = 0) -> JavaMethod | None:
        """None if it is unreadable, or may have been loaded after the sample was taken.

        Give `in_use_since` if compiled code has referred to the method from that time on.
        """
        if address % 8 or not 0 < address < _ADDRESS_LIMIT:
            return None
        validator, method = self._validator, self._methods.get(address)
        if method is None or not self._is_valid(method, 0 < in_use_since <= method.checked_at):
            method = self.read(address)
            if method is None:
                return None
            validator.track(method)
            self._methods.put(address, method)
        return method if validator.now >= method.valid_since else None

    def expire(self, oldest: int) -> None:
        """Drops what was last used before that time."""
        self._methods = self._methods.only(lambda method: method.valid_until >= oldest)
        self._classes = {k: v for k, v in self._classes.items() if v.valid_until >= oldest}

    def _is_valid(self, method: JavaMethod, is_confirmed: bool) -> bool:
        validator = self._validator
        return validator.is_valid(method.holder, is_confirmed) and validator.is_valid(
            method, is_confirmed
        )

    def read(self, address: int) -> JavaMethod | None:
        """The method that is there now."""
        layout, memory, fingerprint = self._layout, self._memory, Fingerprint()
        at = address + layout.method_body
        start = _pointer(at, memory.read(at, 8), fingerprint)
        body = memory.read_some(start, _USUAL_BODY_BYTES)
        size = unsigned(body, layout.body_words, 4) * 8
        code_end = layout.body_bytes + unsigned(body, layout.body_code_size, 2)
        pool = unsigned(body, layout.body_pool, 8)
        if not code_end <= size or (holder := self._class_of(pool)) is None:
            return None
        fingerprint.add(start + layout.body_pool, body[layout.body_pool : layout.body_name + 2])
        has_lines = unsigned(body, layout.body_flags, 1) & _HAS_LINES
        table_bytes = min(size - code_end, _MAX_BODY_BYTES) if has_lines and size > len(body) else 0
        name_at = self._slot(pool, unsigned(body, layout.body_name, 2))
        descriptor_at = self._slot(pool, unsigned(body, layout.body_signature, 2))
        read = memory.read_each([(name_at, 8), (descriptor_at, 8), (start + code_end, table_bytes)])
        symbols = _pointer(name_at, read[0], fingerprint), unsigned(read[1], 0, 8)
        texts = self._validator.read_last(_symbol_ranges(symbols))
        name = self._symbol(symbols[0], texts[0], fingerprint)
        if not name:
            return None
        descriptor = self._symbol(symbols[1], texts[1], None)
        table = body[code_end:size] if has_lines and not table_bytes else read[2]
        lines = line_table(CompressedStream(table, 0, layout.lowest_byte)) if table else b""
        method = JavaMethod(fingerprint, holder, name, descriptor, lines)
        method.code_start, method.code_end = start + layout.body_bytes, start + code_end
        return method

    def _class_of(self, pool: int) -> JavaClass | None:
        layout, validator, known = self._layout, self._validator, self._classes.get(pool)
        if known is not None and validator.is_valid(known):
            return known
        header, fingerprint = self._memory.read(pool, layout.pool_bytes), Fingerprint()
        at = layout.pool_class
        holder = _pointer(pool + at, header[at : at + 8], fingerprint)
        if layout.is_file_in_pool:
            file_index = unsigned(header, layout.file_index, 2)
        else:
            file_index = unsigned(self._memory.read(holder + layout.file_index, 2), 0, 2)
        name_at, file_at = holder + layout.class_name, self._slot(pool, file_index)
        read = self._memory.read_each([(name_at, 8), (file_at, 8)])
        symbols = _pointer(name_at, read[0], fingerprint), unsigned(read[1], 0, 8)
        texts = self._memory.read_each(_symbol_ranges(symbols))
        name = stable_class_name(self._symbol(symbols[0], texts[0], fingerprint)).replace("/", ".")
        if not name:
            return None
        file = self._symbol(symbols[1], texts[1], None)
        known = self._classes[pool] = JavaClass(fingerprint, name, stable_class_name(file))
        validator.mark_valid(known)
        return known

    def _slot(self, pool: int, index: int) -> int:
        return pool + self._layout.pool_bytes + 8 * index if index else 0

    def _symbol(self, address: int, data: bytes, fingerprint: Fingerprint | None) -> str:
        """`data` is what was read there, if anything."""
        layout = self._layout
        data = data or self._memory.read_some(address, _USUAL_SYMBOL_BYTES)
        end = layout.symbol_text + min(unsigned(data, layout.symbol_length, 2), _MAX_NAME_BYTES)
        if data and end > len(data):
            data = self._memory.read(address, end)
        if fingerprint is not None:
            fingerprint.add(address + layout.symbol_length, data[layout.symbol_length : end])
        return _decode_name(data[layout.symbol_text : end])


def _symbol_ranges(symbols: tuple[int, int]) -> list[Range]:
    return [(symbols[0], _USUAL_SYMBOL_BYTES), (symbols[1], _USUAL_SYMBOL_BYTES)]


def _pointer(address: int, data: bytes, fingerprint: Fingerprint) -> int:
    fingerprint.add(address, data)
    return unsigned(data, 0, 8)


def _decode_name(text: bytes) -> str:
    """Java's UTF-8 encodes each half of a surrogate pair. Empty if the text is not a name."""
    try:
        halves = text.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return ""
    if "\0" in halves:
        return ""
    if halves.isascii():
        return halves
    return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def parameter_list(descriptor: str) -> str:
    """Turns `(I[Ljava/lang/String;)V` into `(int, java.lang.String[])`. Empty if invalid."""
    end = descriptor.find(")")
    if end < 0 or not descriptor.startswith("("):
        return ""
    types, brackets, at = [], "", 1
    while at < end:
        letter = descriptor[at]
        if letter == "[":
            brackets += "[]"
        else:
            name = _PRIMITIVES.get(letter, "")
            if letter == "L" and at < (semicolon := descriptor.find(";", at)) < end:
                name, at = descriptor[at + 1 : semicolon].replace("/", "."), semicolon
            if not name:
                return ""
            types.append(name + brackets)
            brackets = ""
        at += 1
    return f"({', '.join(types)})"
