"""Reads the names and lines of Java methods.

A Method points to its body (ConstMethod), and that to its class's constant pool.
"""

# Compiled with mypyc.

import re
from array import array
from typing import Final

from ebpfprof.native import BytesWriter, read_i32_le, write_i32_le
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.generated_names import stable_class_name
from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.memory import (
    CachedObject,
    CacheValidator,
    Fingerprint,
    JvmMemory,
    unsigned,
)
from ebpfprof.unwind.sites import Site

NO_INDEX: Final = -1  # a bytecode index that means the method as a whole

_HAS_LINES: Final = 1
_USUAL_BODY_BYTES: Final = 384
_MAX_BODY_BYTES: Final = 1 << 18
_USUAL_SYMBOL_BYTES: Final = 128
_MAX_NAME_BYTES: Final = 2048

_MAX_NUMBER_BYTES: Final = 5
_FIRST_HIGH_BYTE: Final = 192  # from here on, another byte follows
_ESCAPE: Final = 0xFF
_MAX_INLINING: Final = 256

_PARAMETER: Final = re.compile(r"(\[{0,255})(?:([BCDFIJSZ])|L([^;]+);)")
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


class CompressedStream:
    """Reads the JVM's compressed numbers. Raises IndexError past the end."""

    def __init__(self, data: bytes, position: int, lowest_byte: int) -> None:
        self.position = position
        self._data = data
        self._lowest_byte = lowest_byte

    def byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def number(self) -> int:
        number = 0
        for index in range(_MAX_NUMBER_BYTES):
            byte = self.byte()
            number += (byte - self._lowest_byte) << 6 * index
            if byte < _FIRST_HIGH_BYTE:
                break
        return number & 0xFFFFFFFF

    def signed_number(self) -> int:
        number = self.number()
        return number >> 1 ^ -(number & 1)


def line_table(stream: CompressedStream) -> bytes:
    """Pairs of i32: a bytecode index and the line that starts there, in the class file's order."""
    pairs = BytesWriter()
    index = line = 0
    try:
        while byte := stream.byte():
            if byte == _ESCAPE:
                index += stream.signed_number()
                line += stream.signed_number()
            else:
                index += byte >> 3
                line += byte & 7
            write_i32_le(pairs, index & 0xFFFF)
            write_i32_le(pairs, line & 0xFFFF)
    except IndexError:
        return b""
    return pairs.getvalue()


def scope_chain(stream: CompressedStream) -> list[tuple[int, int]]:
    """Innermost first: each method's number in the blob's metadata, and its bytecode index."""
    chain: list[tuple[int, int]] = []
    try:
        for _ in range(_MAX_INLINING):
            caller = stream.number()
            chain.append((stream.number() - 1, stream.number() - 1))
            if not caller:
                return chain
            stream.position = caller
    except IndexError:
        pass
    return []


def calling_methods(stream: CompressedStream, scopes: list[int]) -> set[int]:
    """The numbers of the methods that these scopes are inlined into, however deeply."""
    numbers: set[int] = set()
    seen: set[int] = set()
    try:
        for scope in scopes:
            stream.position = scope
            caller = stream.number()
            while caller and caller not in seen:
                seen.add(caller)
                stream.position = caller
                caller = stream.number()
                numbers.add(stream.number() - 1)
    except IndexError:
        pass
    return numbers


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
        first_line = min(array("i", lines)[1::2], default=0)
        self.function = Function(qualified, symbol, holder.file, first_line)
        self.holder = holder
        self.code_start = self.code_end = 0  # of its bytecodes
        self.site: Site | None = None  # for NO_INDEX
        self.sites: dict[int, Site] = {}  # of its interpreted frames, by bytecode index
        self._lines = lines

    def line_at(self, index: int) -> Line:
        """As in the JVM: the first line that starts at the index, or else the last before it."""
        best, number = -1, self.function.start_line
        for at in range(0, len(self._lines), 8):
            start, line = int(read_i32_le(self._lines, at)), int(read_i32_le(self._lines, at + 4))
            if start == index:
                return Line(self.function, line)
            if best <= start < index:
                best, number = start, line
        return Line(self.function, number)


class MethodCache:
    def __init__(self, memory: JvmMemory, layout: VmLayout, validator: CacheValidator) -> None:
        self._memory = memory
        self._layout = layout
        self._validator = validator
        self._methods: dict[int, JavaMethod] = {}
        self._classes: dict[int, JavaClass] = {}  # by constant pool

    def __len__(self) -> int:
        return len(self._methods)

    def at(self, address: int) -> JavaMethod | None:
        """None if it is unreadable, or may have been loaded after the sample was taken."""
        validator, method = self._validator, self._methods.get(address)
        if method is None or not (validator.is_valid(method.holder) and validator.is_valid(method)):
            method = self._read_method(address) if address % 8 == 0 else None
            if method is None:
                return None
            validator.track(method)
            self._methods[address] = method
        return method if validator.now >= method.valid_since else None

    def expire(self, oldest: int) -> None:
        """Drops what was last used before that time."""
        self._methods = {k: v for k, v in self._methods.items() if v.valid_until >= oldest}
        self._classes = {k: v for k, v in self._classes.items() if v.valid_until >= oldest}

    def _read_method(self, address: int) -> JavaMethod | None:
        layout = self._layout
        fingerprint = Fingerprint()
        start = self._pointer(address + layout.method_body, fingerprint)
        body = self._memory.read_some(start, _USUAL_BODY_BYTES)
        size = unsigned(body, layout.body_words, 4) * 8
        code_end = layout.body_bytes + unsigned(body, layout.body_code_size, 2)
        pool = unsigned(body, layout.body_pool, 8)
        if not code_end <= size or (holder := self._class_of(pool)) is None:
            return None
        name = self._constant(pool, unsigned(body, layout.body_name, 2), fingerprint)
        if not name:
            return None
        fingerprint.add(start + layout.body_pool, body[layout.body_pool : layout.body_name + 2])
        lines = b""
        if unsigned(body, layout.body_flags, 1) & _HAS_LINES:
            table = body[code_end:size]
            if size > len(body):
                table = self._memory.read(start + code_end, min(size - code_end, _MAX_BODY_BYTES))
            lines = line_table(CompressedStream(table, 0, layout.lowest_byte))
        descriptor = self._constant(pool, unsigned(body, layout.body_signature, 2), Fingerprint())
        method = JavaMethod(fingerprint, holder, name, descriptor, lines)
        method.code_start, method.code_end = start + layout.body_bytes, start + code_end
        return method

    def _class_of(self, pool: int) -> JavaClass | None:
        layout, validator, known = self._layout, self._validator, self._classes.get(pool)
        if known is not None and validator.is_valid(known):
            return known
        header = self._memory.read(pool, layout.pool_bytes)
        at, fingerprint = layout.pool_class, Fingerprint()
        fingerprint.add(pool + at, header[at : at + 8])
        symbol = self._pointer(unsigned(header, at, 8) + layout.class_name, fingerprint)
        name = stable_class_name(self._symbol(symbol, fingerprint)).replace("/", ".")
        if not name:
            return None
        file = self._constant(pool, unsigned(header, layout.pool_file, 2), Fingerprint())
        known = self._classes[pool] = JavaClass(fingerprint, name, stable_class_name(file))
        validator.mark_valid(known)
        return known

    def _constant(self, pool: int, index: int, fingerprint: Fingerprint) -> str:
        if not index:
            return ""
        slot = pool + self._layout.pool_bytes + 8 * index
        return self._symbol(self._pointer(slot, fingerprint), fingerprint)

    def _pointer(self, address: int, fingerprint: Fingerprint) -> int:
        data = self._memory.read(address, 8)
        fingerprint.add(address, data)
        return unsigned(data, 0, 8)

    def _symbol(self, address: int, fingerprint: Fingerprint) -> str:
        layout = self._layout
        data = self._memory.read_some(address, _USUAL_SYMBOL_BYTES)
        end = layout.symbol_text + min(unsigned(data, layout.symbol_length, 2), _MAX_NAME_BYTES)
        if data and end > len(data):
            data = self._memory.read(address, end)
        fingerprint.add(address + layout.symbol_length, data[layout.symbol_length : end])
        return _decode_name(data[layout.symbol_text : end])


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
    parameters, is_closed, _ = descriptor.partition(")")
    if not is_closed or not parameters.startswith("("):
        return ""
    types = [
        (_PRIMITIVES.get(primitive) or name.replace("/", ".")) + "[]" * len(dimensions)
        for dimensions, primitive, name in _PARAMETER.findall(parameters)
    ]
    return f"({', '.join(types)})"
