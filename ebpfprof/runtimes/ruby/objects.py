"""Reads the objects that name a frame. `ruby_copy_code` in bpf/ruby.h copies the same ones."""

# Compiled with mypyc.

import re
from typing import Final

from ebpfprof.binary.elf import Elf
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.listing.lists import ListedFrame
from ebpfprof.runtimes.listing.reader import Code, Memory
from ebpfprof.runtimes.ruby.layout import Layout

# An object's type is in the low 5 bits of its flags. An internal one has a subtype from bit 12 on.
CREF: Final = 0x101A
SVAR: Final = 0x201A
METHOD_ENTRY: Final = 0x601A
ISEQ: Final = 0x701A
BODY_BYTES: Final = 152

_CLASS: Final = 2
_MODULE: Final = 3
_STRING: Final = 5
_ARRAY: Final = 7
_INTERNAL: Final = 0x1A
_MOVED: Final = 0x1E
_EMBED_BIT: Final = 1 << 13  # set in an embedded array, and clear in an embedded string
_OBJECT_BYTES: Final = 40
_LOWEST_ADDRESS: Final = 4096  # nil and false are below it
_LAST_OPERATOR: Final = 1023
_DEFINED_IN_RUBY: Final = 0  # the type of a method's definition

_MAX_CLASS_BYTES: Final = 320
_MAX_VM_BYTES: Final = 1024  # before its shapes
_MAX_STRING_BYTES: Final = 4096
_MAX_VARIABLES: Final = 128  # of a class; BPF copies a few more
_MAX_INSTRUCTION_WORDS: Final = 1 << 20
_LINE_ENTRY_BYTES: Final = 12
_DIRECT_POSITIONS: Final = 54

_LABEL: Final = re.compile(r"((?:(?:block(?: \(\d+ levels\))?|rescue|ensure) in )*)(.*)", re.DOTALL)
_NOT_A_METHOD: Final = re.compile(r"<[a-z]")  # <main>, <class:Name>; but <=> is one


def word_in(data: bytes, offset: int, size: int = 8) -> int:
    return int.from_bytes(data[offset : offset + size], "little")


class RubyObject:
    """The start of an object. Its type is 0 if it cannot be read."""

    def __init__(self, memory: Memory, address: int) -> None:
        head = memory.read(address, _OBJECT_BYTES) if address >= _LOWEST_ADDRESS else b""
        if word_in(head, 0) & 0x1F == _MOVED:
            address = word_in(head, 16)
            head = memory.read(address, _OBJECT_BYTES)
        self.address = address
        self.flags = word_in(head, 0)
        self.type = self.flags & (0xF01F if self.flags & 0x1F == _INTERNAL else 0x1F)
        self._head = head

    def word(self, index: int) -> int:
        return word_in(self._head, 8 * index)


class InstructionSequence(Code):
    """`entries` has the line of each instruction that has one. `index` maps positions to them."""

    def __init__(self, function: Function, entries: bytes, index: bytes) -> None:
        super().__init__(function, len(entries) + len(index))
        self._entries = entries
        self._index = index

    def lines_at(self, position: int) -> list[Line]:
        line = self.function.start_line
        if position:  # it is that of the next instruction
            count = 1 if len(self._entries) == _LINE_ENTRY_BYTES else self._rank(position - 1)
            line = word_in(self._entries, _LINE_ENTRY_BYTES * (count - 1), 4) if count else 0
        return [Line(self.function, line if line < 1 << 31 else 0)]

    def _rank(self, position: int) -> int:
        """The number of entries up to this position. The index has a bit for each position."""
        if position < _DIRECT_POSITIONS:  # these have their counts instead, nine to a word
            return word_in(self._index, position // 9 * 8) >> position % 9 * 7 & 0x7F
        block, bit = divmod(position - _DIRECT_POSITIONS, 512)
        start = 48 + 80 * block
        bits = word_in(self._index, start + 16, 64) & (2 << bit) - 1
        return word_in(self._index, start, 4) + bits.bit_count()


class Objects:
    def __init__(self, memory: Memory, layout: Layout, file: Elf | None = None) -> None:
        self._memory = memory
        self._file = file
        self._layout = layout

    def code(self, frame: ListedFrame) -> Code | None:
        """bpf/ruby.h says what the frame's fields are."""
        memory, method, is_named = self._memory, frame.address & ~1, frame.address & 1 == 1
        prefix: str | None = ""
        name: str | None = None
        if method:
            entry = RubyObject(memory, method)
            definition = memory.read(entry.word(2), _OBJECT_BYTES)
            if entry.type != METHOD_ENTRY or not definition:
                return None
            if is_named or definition[0] & 0xF == _DEFINED_IN_RUBY:
                prefix = self._prefix(entry.word(4))
            name = self._name_of_id(word_in(definition, 32)) if is_named else None
        if prefix is None or (is_named and name is None):
            return None
        if frame.code == method:
            return Code(_function(f"{prefix}{name}", "", 0))
        return self._instruction_sequence(frame.code, prefix, name)

    def class_path(self, address: int) -> str | None:
        """Empty for an anonymous class. None if it cannot be read."""
        path = self._class_field(RubyObject(self._memory, address), False)
        return None if path is None else self._string(path) if path >= _LOWEST_ADDRESS else ""

    def _instruction_sequence(self, address: int, prefix: str, name: str | None) -> Code | None:
        body = self._memory.read(address, BODY_BYTES)
        label, path = self._string(word_in(body, 80)), self._path(word_in(body, 64))
        parts = _LABEL.match(label or "")
        if label is None or path is None or parts is None:
            return None
        if name is not None:
            label = prefix + name
        elif not _NOT_A_METHOD.match(parts[2]):
            label = parts[1] + prefix + parts[2]
        first_line = word_in(body, 88, 4) >> (1 if self._layout.embedded_text == 16 else 0)
        function = _function(label, path, first_line if first_line < 1 << 30 else 0)
        entries, index = self._line_tables(self._memory, body)
        if not entries and not self._memory.is_live():  # BPF copies no large table
            live = self._memory.live()
            entries, index = self._line_tables(live, body)
            if not _is_same_body(live.read(address, BODY_BYTES), body):
                entries = index = b""
        return InstructionSequence(function, entries, index)

    def _line_tables(self, memory: Memory, body: bytes) -> tuple[bytes, bytes]:
        at, words = self._layout.line_table, word_in(body, 4, 4)
        count = word_in(body, at + 16, 4)
        if not count <= words <= _MAX_INSTRUCTION_WORDS:
            return b"", b""
        entries = memory.read(word_in(body, at), _LINE_ENTRY_BYTES * count)
        size = 48 + 80 * ((words + 511 - _DIRECT_POSITIONS) // 512)
        return entries, memory.read(word_in(body, at + 24), size) if count > 1 else b""

    def _path(self, address: int) -> str | None:
        """It may be a pair: the path as it was given, and the real one or nil."""
        pair = RubyObject(self._memory, address)
        if pair.type == _ARRAY:
            real = self._element(pair, 1)
            address = real if real >= _LOWEST_ADDRESS else self._element(pair, 0)
        return self._string(address)

    def _prefix(self, owner: int) -> str | None:
        """As in Ruby's backtraces: `Name#` or `Name.`, or nothing if the owner has no name."""
        named, separator = RubyObject(self._memory, owner), "#"
        if self._is_singleton(named):
            attached = self._class_field(named, True)
            if attached is None:
                return None
            named, separator = RubyObject(self._memory, attached), "."
            if named.type and (named.type not in (_CLASS, _MODULE) or self._is_singleton(named)):
                return ""
        path = self.class_path(named.address)
        # A class within an anonymous one has a path with an address.
        return None if path is None else path + separator if path[:1] not in ("", "#") else ""

    def _is_singleton(self, owner: RubyObject) -> bool:
        return owner.type == _CLASS and owner.flags & self._layout.singleton_flag != 0

    def _class_field(self, owner: RubyObject, is_attached: bool) -> int | None:
        """The object of a singleton class, or the path of another class."""
        memory, layout = self._memory, self._layout
        if owner.type not in (_CLASS, _MODULE):
            return None
        if layout.class_path:
            offset = layout.attached if is_attached else layout.class_path
            field = memory.read(owner.address + offset, 8)
            return word_in(field, 0) if field else None
        key = layout.attached_id if is_attached else memory.word(memory.bias + layout.class_path_id)
        return self._from_shapes(owner, key) if layout.shapes else self._from_table(owner, key)

    def _from_table(self, owner: RubyObject, key: int) -> int:
        memory = self._memory
        table = memory.read(memory.word(owner.word(3) + 8), 56)
        for number in range(min(word_in(table, 40), _MAX_VARIABLES)):
            entry = memory.read(word_in(table, 48) + 24 * number, 24)
            if word_in(entry, 8) == key:
                return word_in(entry, 16)
        return 0

    def _from_shapes(self, owner: RubyObject, key: int) -> int:
        memory, layout, number = self._memory, self._layout, owner.flags >> 32
        shapes = memory.word(memory.word(memory.bias + layout.vm) + layout.shapes)
        for _ in range(_MAX_VARIABLES):
            shape = memory.read(shapes + 32 * number, 32)
            if not word_in(shape, 8):  # the root
                break
            if word_in(shape, 8) == key:
                return memory.word(owner.word(4) + 8 * (word_in(shape, 16, 4) - 1))
            number = word_in(shape, 28, 4)
        return 0

    def _name_of_id(self, key: int) -> str | None:
        memory, serial = self._memory, key >> 4 if key > _LAST_OPERATOR else key
        arrays = RubyObject(memory, memory.word(memory.bias + self._layout.symbols))
        array = RubyObject(memory, self._element(arrays, serial // 512))
        return self._string(self._element(array, serial % 512 * 2))

    def _element(self, array: RubyObject, index: int) -> int:
        is_embedded = array.flags & _EMBED_BIT != 0
        length = array.flags >> 15 & 0x7F if is_embedded else array.word(2)
        if array.type != _ARRAY or index >= length:
            return 0
        return self._memory.word((array.address + 16 if is_embedded else array.word(4)) + 8 * index)

    def _string(self, address: int) -> str | None:
        string, embedded = RubyObject(self._memory, address), self._layout.embedded_text
        text, length = string.address + embedded, string.word(2)
        if string.flags & _EMBED_BIT:
            text = string.word(3)
        elif embedded == 16:
            length = string.flags >> 14 & 31
        if string.type != _STRING or length > _MAX_STRING_BYTES:
            return None
        data = self._memory.read(text, length) or self._constant(text, length)
        return data.decode(errors="backslashreplace") if len(data) == length else None

    def _constant(self, address: int, size: int) -> bytes:
        """Names such as `<main>` are in Ruby's file, whose pages BPF cannot read after a fork."""
        constants = self._file.section(".rodata") if self._file else None
        if self._file is None or constants is None:
            return b""
        offset = address - self._memory.bias - constants.address
        is_inside = 0 <= offset <= constants.size - size
        return self._file.read(constants.offset + offset, size) if is_inside else b""


def fitted_to_process(memory: Memory, layout: Layout, object_class: int) -> Layout | None:
    """Finds the fields of a class in `Object` and its singleton class, or returns None."""
    named = RubyObject(memory, memory.word(memory.bias + object_class))
    singleton = RubyObject(memory, named.word(1))
    if named.type != _CLASS or singleton.type != _CLASS:
        return None

    def first_with_name(candidates: list[Layout]) -> Layout | None:
        for candidate in candidates:
            if Objects(memory, candidate).class_path(named.address) == "Object":
                return candidate
        return None

    if layout.shapes:
        offsets = [layout.shapes, *range(8, _MAX_VM_BYTES, 8)]
        return first_with_name([layout._replace(shapes=at) for at in offsets])
    if not layout.class_path:
        return first_with_name([layout])
    offsets = list(range(16, _MAX_CLASS_BYTES, 8))
    fitted = first_with_name(
        [layout._replace(class_path=at) for at in [layout.class_path, *offsets]]
    )
    content = [memory.word(singleton.address + at) for at in offsets]
    attached = [at for at, word in zip(offsets, content, strict=True) if word == named.address]
    flags = [1 << bit for bit in range(12, 16) if (singleton.flags & ~named.flags) >> bit & 1]
    if fitted is None or not attached or not flags:
        return None
    return fitted._replace(
        attached=min(attached, key=lambda at: abs(at - layout.attached)),  # others may follow
        singleton_flag=layout.singleton_flag if layout.singleton_flag in flags else flags[0],
    )


def _function(name: str, path: str, first_line: int) -> Function:
    return Function(name, name, path, first_line)


def _is_same_body(now: bytes, copied: bytes) -> bool:
    """Compares the size, the instructions, the names and the first line."""
    return now[:16] == copied[:16] and now[64:96] == copied[64:96]
