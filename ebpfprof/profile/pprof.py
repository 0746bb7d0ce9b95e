"""Writes pprof's format: one gzipped protobuf message."""

# Compiled with mypyc.

from collections.abc import Iterator
from typing import Final

from ebpfprof.int_map import with_room
from ebpfprof.native import fast_zlib, i32, i64, read_i32_le, vec
from ebpfprof.profile.model import (
    NUMBER_BYTES,
    Function,
    Labels,
    Location,
    Mapping,
    Profile,
    Sample,
    ValueType,
)
from ebpfprof.profile.stack_tree import EMPTY, StackTree
from ebpfprof.profile.wire import Message, of_numbers
from ebpfprof.text import valid_text

_GZIP_FRAMING: Final = 31
_FASTEST: Final = 1
_ENTRIES_PER_PIECE: Final = 2000
_SHIFT_STEP: Final = 1 << 36

# As in profile.proto. The smaller messages are written in the order of their fields.
_SAMPLE_TYPE: Final = 1
_SAMPLE: Final = 2
_MAPPING: Final = 3
_LOCATION: Final = 4
_FUNCTION: Final = 5
_STRING: Final = 6
_TIME: Final = 9
_DURATION: Final = 10
_PERIOD_TYPE: Final = 11
_PERIOD: Final = 12
_COMMENT: Final = 13
_DEFAULT_SAMPLE_TYPE: Final = 14
_LABEL_OF_SAMPLE: Final = 3
_LINE_OF_LOCATION: Final = 4


def encode(profile: Profile) -> Iterator[bytes]:
    compressor = fast_zlib.compressobj(_FASTEST, wbits=_GZIP_FRAMING)
    for piece in _Encoder(profile).pieces():
        yield compressor.compress(piece)
    yield compressor.flush()


class _EncodedStack:
    """The location ids of a stack in a tree. Its nodes are kept by depth, from the root."""

    def __init__(self) -> None:
        self.tree: StackTree | None = None
        self.depth: i64 = 0
        self.nodes = vec[i64]()
        self._sizes = vec[i64]()  # of the ids of each frame and its callers
        self._ids = b""
        self._new = vec[i64]()  # pairs of a node and the position of its id, leaf first
        self._new_count: i64 = 0

    def add_new(self, node: i64, position: i64) -> None:
        at = 2 * self._new_count
        if at == len(self._new):
            self._new = with_room(self._new, at + 2)
        self._new[at], self._new[at + 1] = node, position
        self._new_count += 1

    def replace_inner(self, tree: StackTree, kept: i64, new_ids: bytes) -> bytes:
        """Puts the new frames inside the `kept` outer ones. Returns the ids of all."""
        kept_bytes = self._sizes[kept - 1] if kept else i64(0)
        self._ids = new_ids + self._ids[len(self._ids) - kept_bytes :]
        self.tree, self.depth, self._new_count = tree, kept + self._new_count, 0
        if self.depth > len(self.nodes):
            self.nodes = with_room(self.nodes, self.depth)
            self._sizes = with_room(self._sizes, self.depth)
        for depth in range(kept, self.depth):
            at = 2 * (self.depth - 1 - depth)
            self.nodes[depth] = self._new[at]
            self._sizes[depth] = len(self._ids) - self._new[at + 1]
        return self._ids


class _Encoder:
    """Concatenated protobuf messages parse as one, so the profile is encoded in small pieces."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._strings = {"": 0}
        mappings = list(dict.fromkeys(profile.mappings))
        self._mapping_ids = {mapping: n for n, mapping in enumerate(mappings, 1)}
        self._shifts = [0, *_shifts(mappings)]  # by mapping id
        self._with_source: set[int] = set()
        self._by_id: list[Location] = []  # from id 1
        self._location_ids: dict[Location, int] = {}  # only for stacks that are not packed
        self._numbered: list[Location] | None = None  # the list that packed stacks index
        self._ids_by_number = vec[i32]()
        self._last_stack = _EncodedStack()
        self._scratch = Message()
        self._function_ids: dict[Function, int] = {}
        self._encoded_labels: dict[Labels, bytes] = {}

    def pieces(self) -> Iterator[bytes]:
        samples = self._profile.samples
        for start in range(0, len(samples), _ENTRIES_PER_PIECE):
            yield self._samples(samples[start : start + _ENTRIES_PER_PIECE])
        for start in range(0, len(self._by_id), _ENTRIES_PER_PIECE):
            yield self._locations(self._by_id[start : start + _ENTRIES_PER_PIECE], start + 1)
        functions = list(self._function_ids)
        for start in range(0, len(functions), _ENTRIES_PER_PIECE):
            yield self._functions(functions[start : start + _ENTRIES_PER_PIECE], start + 1)
        yield self._header()
        texts = list(self._strings)
        for start in range(0, len(texts), _ENTRIES_PER_PIECE):
            yield _string_table(texts[start : start + _ENTRIES_PER_PIECE])

    def _samples(self, samples: list[Sample]) -> bytes:
        piece, message, packed = Message(), Message(), Message()
        labels: Labels = ()
        encoded_labels = b""
        for sample in samples:
            self._write_stack(sample, packed)
            message.nest(1, packed)
            for value in sample.values:
                packed.varint(value)
            message.nest(2, packed)
            if sample.labels is not labels:  # a thread's samples come together, and share them
                labels, encoded_labels = sample.labels, self._labels(sample.labels)
            message.fields(encoded_labels)
            piece.nest(_SAMPLE, message)
        return piece.take()

    def _write_stack(self, sample: Sample, ids: Message) -> None:
        stack = sample.packed
        if stack and self._has_ids_for(stack.locations):
            for at in range(0, i64(len(stack.inner)), NUMBER_BYTES):
                ids.small(self._id_of(i64(read_i32_le(stack.inner, at)), stack.locations))
            if stack.tree:
                ids.fields(self._ids_in_tree(stack.tree, stack.node, stack.locations))
        else:
            for location in sample.stack:
                ids.small(self._location_id(location))

    def _ids_in_tree(self, tree: StackTree, node: i64, locations: list[Location]) -> bytes:
        """Encodes only the frames that the last stack did not have."""
        last, ids = self._last_stack, self._scratch
        shared = last.depth if tree is last.tree else i64(0)
        while True:
            while shared and last.nodes[shared - 1] > node:
                shared -= 1
            if node == (last.nodes[shared - 1] if shared else i64(EMPTY)):
                break
            last.add_new(node, ids.size())
            ids.small(self._id_of(tree.leaf(node), locations))
            node = tree.parent(node)
        return last.replace_inner(tree, shared, ids.take())

    def _id_of(self, number: i64, locations: list[Location]) -> i64:
        if not self._ids_by_number[number]:
            self._ids_by_number[number] = i32(self._new_id(locations[number]))
        return i64(self._ids_by_number[number])

    def _has_ids_for(self, locations: list[Location]) -> bool:
        """Only a merged profile has a second list."""
        if self._numbered is None:
            self._numbered, self._ids_by_number = locations, vec[i32]([0] * len(locations))
        return locations is self._numbered

    def _location_id(self, location: Location) -> i64:
        number = self._location_ids.get(location)
        if number is None:
            number = self._location_ids[location] = int(self._new_id(location))
        return number

    def _new_id(self, location: Location) -> i64:
        self._by_id.append(location)
        return len(self._by_id)

    def _labels(self, labels: Labels) -> bytes:
        encoded = self._encoded_labels.get(labels)
        if encoded is None:
            message = Message()
            for name, value in labels:
                key = self._string(name)
                if isinstance(value, str):
                    label = of_numbers(key, self._string(value))
                else:  # a zero is dropped unless it has a unit, and pprof's default unit is the key
                    label = of_numbers(key, 0, value, 0 if value else key)
                message.part(_LABEL_OF_SAMPLE, label)
            encoded = self._encoded_labels[labels] = message.take()
        return encoded

    def _locations(self, locations: list[Location], first_id: int) -> bytes:
        piece, message, scratch = Message(), Message(), Message()
        mapping: Mapping | None = None
        mapping_id = 0
        for index, location in enumerate(locations):
            if location.mapping is not mapping:
                mapping = location.mapping
                mapping_id = self._mapping_ids[mapping] if mapping else 0
            message.number(1, first_id + index)
            message.number(2, mapping_id)
            message.number(3, location.address + self._shifts[mapping_id])
            for line in location.inlined:
                message.nest(_LINE_OF_LOCATION, self._line(scratch, line.function, line.number))
            message.nest(_LINE_OF_LOCATION, self._line(scratch, location.function, location.line))
            piece.nest(_LOCATION, message)
            if location.line:
                self._with_source.add(mapping_id)
        return piece.take()

    def _line(self, message: Message, function: Function, number: int) -> Message:
        function_id = self._function_ids.get(function)
        if function_id is None:
            function_id = self._function_ids[function] = len(self._function_ids) + 1
        message.number(1, function_id)
        message.number(2, number)
        return message

    def _functions(self, functions: list[Function], first_id: int) -> bytes:
        piece, string = Message(), self._string
        for number, function in enumerate(functions, first_id):
            texts = string(function.name), string(function.system_name), string(function.file)
            piece.part(_FUNCTION, of_numbers(number, *texts, function.start_line))
        return piece.take()

    def _header(self) -> bytes:
        profile, piece = self._profile, Message()
        for value_type in profile.sample_types:
            piece.part(_SAMPLE_TYPE, self._value_type(value_type))
        default = profile.sample_types[profile.default_type]
        piece.number(_DEFAULT_SAMPLE_TYPE, self._string(default.name))
        piece.part(_PERIOD_TYPE, self._value_type(profile.period_type))
        piece.number(_PERIOD, profile.period)
        piece.number(_TIME, profile.time_ns)
        piece.number(_DURATION, profile.duration_ns)
        for comment in (*profile.comments, *profile.losses.comments()):
            piece.number(_COMMENT, self._string(comment))
        for mapping, number in self._mapping_ids.items():
            piece.part(_MAPPING, self._mapping(mapping, number))
        return piece.take()

    def _mapping(self, mapping: Mapping, number: int) -> bytes:
        shift, has_source = self._shifts[number], int(number in self._with_source)
        place = mapping.start + shift, mapping.end + shift, mapping.file_offset
        texts = self._string(mapping.path), self._string(mapping.build_id)
        # has_functions, then has_filenames, has_line_numbers and has_inline_frames.
        return of_numbers(number, *place, *texts, 1, has_source, has_source, has_source)

    def _value_type(self, value_type: ValueType) -> bytes:
        return of_numbers(self._string(value_type.name), self._string(value_type.unit))

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))


def _string_table(texts: list[str]) -> bytes:
    piece = Message()
    for text in texts:
        piece.part(_STRING, valid_text(text).encode())
    return piece.take()


def _shifts(mappings: list[Mapping]) -> list[int]:
    """How far to move each mapping, so that those at link addresses do not overlap.

    `go tool pprof -disasm` needs link addresses, but credits an instruction with every
    sample at its address, in whichever file. So the first to claim a range keeps it.
    """
    shifts: list[int] = []
    kept: list[Mapping] = []
    for number, mapping in enumerate(mappings, 1):
        may_move = mapping.is_linked and max(mapping.start, mapping.end) < _SHIFT_STEP
        moves = may_move and any(mapping.start < m.end and m.start < mapping.end for m in kept)
        shifts.append(number * _SHIFT_STEP if moves else 0)
        if may_move and not moves:
            kept.append(mapping)
    return shifts
