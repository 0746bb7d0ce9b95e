"""Names and lines. A Method points to its body (ConstMethod), and that to its class's pool."""

# Compiled with mypyc.

import re
from typing import Final

from ebpfprof.native import BytesWriter, i64, read_i32_le, write_i32_le
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.generated_names import stable_class_name
from ebpfprof.runtimes.hotspot.layout import Layout
from ebpfprof.runtimes.hotspot.memory import (
    FORGOTTEN_AFTER_NS,
    Evidence,
    Learned,
    Memory,
    Watch,
    unsigned,
)
from ebpfprof.unwind.sites import Site

NO_INDEX: Final = -1  # stands for a method as a whole

_HAS_LINES: Final = 1
_USUAL_BODY_BYTES: Final = 384
_MAX_BODY_BYTES: Final = 1 << 18
_USUAL_SYMBOL_BYTES: Final = 128
_MAX_NAME_BYTES: Final = 2048


class Class(Learned):
    def __init__(self, evidence: Evidence, name: str, file: str) -> None:
        super().__init__(evidence)
        self.name = name
        self.file = file


class Method(Learned):
    def __init__(
        self, evidence: Evidence, holder: Class, name: str, descriptor: str, lines: bytes
    ) -> None:
        super().__init__(evidence)
        qualified = f"{holder.name}.{name}"
        symbol = qualified + parameter_list(stable_class_name(descriptor))  # tells overloads apart
        self.function = Function(qualified, symbol, holder.file, _lowest_line(lines))
        self.holder = holder
        self.code_start = self.code_end = 0  # of its bytecodes
        self.site: Site | None = None  # for NO_INDEX
        self.sites: dict[int, Site] = {}  # of its interpreted frames, by bytecode index
        self._lines = lines

    def line_at(self, index: int) -> Line:
        """As the VM has it: the first line that starts there, or else the last before."""
        best, number = -1, self.function.start_line
        for at in range(0, len(self._lines), 8):
            start, line = int(read_i32_le(self._lines, at)), int(read_i32_le(self._lines, at + 4))
            if start == index:
                return Line(self.function, line)
            if best <= start < index:
                best, number = start, line
        return Line(self.function, number)


class Methods:
    def __init__(self, memory: Memory, layout: Layout, watch: Watch) -> None:
        self._memory = memory
        self._layout = layout
        self._watch = watch
        self._methods: dict[int, Method] = {}
        self._classes: dict[int, Class] = {}  # by pool

    def __len__(self) -> int:
        return len(self._methods)

    def at(self, address: int) -> Method | None:
        """None also if it may have come after the sample was taken."""
        watch, method = self._watch, self._methods.get(address)
        if method is None or not (watch.holds(method.holder) and watch.holds(method)):
            method = self._read_method(address) if address % 8 == 0 else None
            if method is None:
                return None
            watch.adopt(method)
            self._methods[address] = method
        return method if watch.now >= method.since else None

    def forget(self, everything: bool) -> None:
        oldest = self._watch.now - FORGOTTEN_AFTER_NS
        self._methods = {k: v for k, v in self._methods.items() if v.until >= oldest}
        self._classes = {k: v for k, v in self._classes.items() if v.until >= oldest}
        if everything:
            self._methods, self._classes = {}, {}

    def _read_method(self, address: int) -> Method | None:
        layout = self._layout
        evidence = Evidence()
        start = self._pointer(address + layout.method_body, evidence)
        body = self._memory.read_some(start, _USUAL_BODY_BYTES)
        size = unsigned(body, layout.body_words, 4) * 8
        code_end = layout.body_bytes + unsigned(body, layout.body_code_size, 2)
        pool = unsigned(body, layout.body_pool, 8)
        if not code_end <= size or (holder := self._class_of(pool)) is None:
            return None
        name = self._constant(pool, unsigned(body, layout.body_name, 2), evidence)
        if not name:
            return None
        evidence.add(start + layout.body_pool, body[layout.body_pool : layout.body_name + 2])
        lines = b""
        if unsigned(body, layout.body_flags, 1) & _HAS_LINES:
            table = body[code_end:size]
            if size > len(body):
                table = self._memory.read(start + code_end, min(size - code_end, _MAX_BODY_BYTES))
            lines = line_table(Stream(table, 0, layout.lowest_byte))
        descriptor = self._constant(pool, unsigned(body, layout.body_signature, 2), Evidence())
        method = Method(evidence, holder, name, descriptor, lines)
        method.code_start, method.code_end = start + layout.body_bytes, start + code_end
        return method

    def _class_of(self, pool: int) -> Class | None:
        layout, watch, known = self._layout, self._watch, self._classes.get(pool)
        if known is not None and watch.holds(known):
            return known
        header = self._memory.read(pool, layout.pool_bytes)
        at, evidence = layout.pool_class, Evidence()
        evidence.add(pool + at, header[at : at + 8])
        symbol = self._pointer(unsigned(header, at, 8) + layout.class_name, evidence)
        name = stable_class_name(self._symbol(symbol, evidence)).replace("/", ".")
        if not name:
            return None
        file = self._constant(pool, unsigned(header, layout.pool_file, 2), Evidence())
        known = self._classes[pool] = Class(evidence, name, stable_class_name(file))
        watch.confirm(known)
        return known

    def _constant(self, pool: int, index: int, evidence: Evidence) -> str:
        if not index:
            return ""
        slot = pool + self._layout.pool_bytes + 8 * index
        return self._symbol(self._pointer(slot, evidence), evidence)

    def _pointer(self, address: int, evidence: Evidence) -> int:
        data = self._memory.read(address, 8)
        evidence.add(address, data)
        return unsigned(data, 0, 8)

    def _symbol(self, address: int, evidence: Evidence) -> str:
        layout = self._layout
        data = self._memory.read_some(address, _USUAL_SYMBOL_BYTES)
        end = layout.symbol_text + min(unsigned(data, layout.symbol_length, 2), _MAX_NAME_BYTES)
        if data and end > len(data):
            data = self._memory.read(address, end)
        evidence.add(address + layout.symbol_length, data[layout.symbol_length : end])
        return _decode(data[layout.symbol_text : end])


def _lowest_line(lines: bytes) -> int:
    lowest = i64(read_i32_le(lines, 4)) if lines else i64(0)
    for at in range(12, len(lines), 8):
        lowest = min(lowest, i64(read_i32_le(lines, at)))
    return lowest


def _decode(text: bytes) -> str:
    """Java's UTF-8 spells the halves of a surrogate pair apart. Empty if it is not a name."""
    try:
        halves = text.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return ""
    if "\0" in halves:
        return ""
    if halves.isascii():
        return halves
    return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


# MERGED: The VM's compressed numbers, and the two kinds of records that are made of them.


_MAX_NUMBER_BYTES: Final = 5
_FIRST_HIGH_BYTE: Final = 192  # from here on, another byte follows
_ESCAPE: Final = 0xFF
_MAX_INLINING: Final = 256


class Stream:
    """Raises IndexError past the end."""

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


def line_table(stream: Stream) -> bytes:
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


def scope_chain(stream: Stream) -> list[tuple[int, int]]:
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


def calling_methods(stream: Stream, scopes: list[int]) -> set[int]:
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


# MERGED: From a method's descriptor, `(I[Ljava/lang/String;)V`, to `(int, java.lang.String[])`.


_PARAMETER = re.compile(r"(\[{0,255})(?:([BCDFIJSZ])|L([^;]+);)")
_PRIMITIVES = {
    "B": "byte",
    "C": "char",
    "D": "double",
    "F": "float",
    "I": "int",
    "J": "long",
    "S": "short",
    "Z": "boolean",
}


def parameter_list(descriptor: str) -> str:
    """Empty if it is no descriptor."""
    parameters, is_closed, _ = descriptor.partition(")")
    if not is_closed or not parameters.startswith("("):
        return ""
    types = [
        (_PRIMITIVES.get(primitive) or name.replace("/", ".")) + "[]" * len(dimensions)
        for dimensions, primitive, name in _PARAMETER.findall(parameters)
    ]
    return f"({', '.join(types)})"
