"""Reads pprof's format from any producer."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import BytesWriter, i32, i64, write_i32_le
from ebpfprof.profile.losses import split_comments
from ebpfprof.profile.model import (
    NUMBER_BYTES,
    Function,
    Labels,
    Line,
    Location,
    Mapping,
    PackedStack,
    Profile,
    Sample,
    ValueType,
)
from ebpfprof.profile.readers.common import (
    CUT_OR_FOREIGN,
    IsDropped,
    MalformedError,
    drop_rule,
    nameless,
)
from ebpfprof.profile.readers.fields import LENGTH, VARINT, Fields, signed
from ebpfprof.profile.stacks import StackEncoder

MAX_INLINED: Final = 1024  # in one location
MAX_FRAMES: Final = 200_000_000  # including inlined frames, which take almost no room in a file

# The keys of fields, as in pprof's profile.proto.
_SAMPLE_TYPE: Final = 1 << 3 | LENGTH
SAMPLE: Final = 2 << 3 | LENGTH
_MAPPING: Final = 3 << 3 | LENGTH
_LOCATION: Final = 4 << 3 | LENGTH
_FUNCTION: Final = 5 << 3 | LENGTH
_STRING: Final = 6 << 3 | LENGTH
_DROP_FRAMES: Final = 7 << 3 | VARINT
_KEEP_FRAMES: Final = 8 << 3 | VARINT
_TIME: Final = 9 << 3 | VARINT
_DURATION: Final = 10 << 3 | VARINT
_PERIOD_TYPE: Final = 11 << 3 | LENGTH
_PERIOD: Final = 12 << 3 | VARINT
_COMMENT: Final = 13 << 3 | VARINT
_COMMENTS: Final = 13 << 3 | LENGTH
_DEFAULT_SAMPLE_TYPE: Final = 14 << 3 | VARINT
# Of a sample. A repeated number comes in one packed field, or in a field for each value.
LOCATION_IDS: Final = 1 << 3 | LENGTH
_LOCATION_ID: Final = 1 << 3 | VARINT
VALUES: Final = 2 << 3 | LENGTH
_VALUE: Final = 2 << 3 | VARINT
_LABEL: Final = 3 << 3 | LENGTH
# Of a location.
_ID: Final = 1 << 3 | VARINT
_MAPPING_ID: Final = 2 << 3 | VARINT
_ADDRESS: Final = 3 << 3 | VARINT
_LINE: Final = 4 << 3 | LENGTH

_LACKS_ENTRIES: Final = "refers to entries that it lacks"


def decode(message: bytes) -> Profile:
    """Decodes an uncompressed message, whose size the caller has limited."""
    return decode_with_rule(message)[0]


def decode_with_rule(message: bytes) -> tuple[Profile, IsDropped | None]:
    if not message:
        raise MalformedError("is empty")
    tables = Tables()
    tables.add(message)
    return tables.profile(message), tables.rule()


class Tables:
    """All of a profile but its samples. Entries are kept encoded, since any may come first."""

    def __init__(self) -> None:
        self._strings: list[str] = []
        self._numbers: dict[int, int] = {}  # by key
        self._comments: list[int] = []
        self._entries: dict[int, list[bytes]] = {
            key: [] for key in (_SAMPLE_TYPE, _PERIOD_TYPE, _MAPPING, _FUNCTION, _LOCATION)
        }

    def add(self, message: bytes) -> None:
        fields, comments = Fields(message), Fields(message)
        while key := fields.next_key():
            if key == _STRING:
                self._strings.append(_text(fields.content()))
            elif key in (_COMMENT, _COMMENTS):
                comments.enter(fields)
                while comments.at < comments.end:
                    self._comments.append(comments.varint())
            elif key & 7 == VARINT and key <= _DEFAULT_SAMPLE_TYPE:
                self._numbers[key] = signed(fields.value)
            elif key != SAMPLE and key in self._entries:
                self._entries[key].append(fields.content())

    def profile(self, message: bytes, has_stacks: bool = True) -> Profile:
        """Takes the samples from `message`. Without stacks, no location needs to be decoded."""
        if not self._entries[_SAMPLE_TYPE] or self._strings[:1] != [""]:
            raise MalformedError(CUT_OR_FOREIGN)
        types = tuple([self._value_type(entry) for entry in self._entries[_SAMPLE_TYPE]])
        names = [value_type.name for value_type in types]
        default = self._string(self._numbers.get(_DEFAULT_SAMPLE_TYPE, 0))
        losses, comments = split_comments([self._string(index) for index in self._comments])
        mappings = self._mappings()
        locations = self._locations(mappings) if has_stacks else {}
        return Profile(
            sample_types=types,
            default_type=names.index(default) if default and default in names else len(names) - 1,
            period_type=self._value_type(b"".join(self._entries[_PERIOD_TYPE])),
            period=self._numbers.get(_PERIOD, 0),
            time_ns=self._numbers.get(_TIME, 0),
            duration_ns=self._numbers.get(_DURATION, 0),
            mappings=list(mappings.values()),
            samples=_SampleDecoder(self, locations, message).samples(len(types)),
            comments=comments,
            losses=losses,
        )

    def rule(self) -> IsDropped | None:
        drop, keep = self._numbers.get(_DROP_FRAMES, 0), self._numbers.get(_KEEP_FRAMES, 0)
        return drop_rule(self._string(drop), self._string(keep))

    def labels(self, sample: bytes) -> Labels:
        """Decodes the labels among a sample's fields."""
        fields, label = Fields(sample), Fields(sample)
        labels: list[tuple[str, str | int]] = []
        while key := fields.next_key():
            if key == _LABEL:
                label.enter(fields)
                _, name, text, number, unit = label.numbers(4)
                if text or number or unit:
                    value = self._string(text) if text else signed(number)
                    labels.append((self._string(name), value))
        return tuple(labels)

    def _string(self, index: int) -> str:
        if not 0 <= index < len(self._strings):
            raise MalformedError(_LACKS_ENTRIES)
        return self._strings[index]

    def _value_type(self, entry: bytes) -> ValueType:
        _, name, unit = Fields(entry).numbers(2)
        return ValueType(self._string(name), self._string(unit))

    def _mappings(self) -> dict[int, Mapping]:
        """By id, since ids may be sparse."""
        mappings = {}
        for entry in self._entries[_MAPPING]:
            _, number, start, end, offset, path, build_id = Fields(entry).numbers(6)
            texts = self._string(path), self._string(build_id)
            mappings[number] = Mapping(texts[0], start, end, offset, texts[1])
        return mappings

    def _functions(self) -> dict[int, Function]:
        functions = {}
        for entry in self._entries[_FUNCTION]:
            _, number, name, symbol, file, line = Fields(entry).numbers(5)
            system_name = self._string(symbol)
            functions[number] = Function(
                self._string(name) or system_name, system_name, self._string(file), signed(line)
            )
        return functions

    def _locations(self, mappings: dict[int, Mapping]) -> dict[int, Location]:
        functions = self._functions()
        locations = {}
        for entry in self._entries[_LOCATION]:
            fields, line = Fields(entry), Fields(entry)
            number = mapping_id = address = 0
            lines = []
            while key := fields.next_key():
                if key == _ID:
                    number = fields.value
                elif key == _MAPPING_ID:
                    mapping_id = fields.value
                elif key == _ADDRESS:
                    address = fields.value
                elif key == _LINE:
                    line.enter(fields)
                    _, function_id, line_number = line.numbers(2)
                    if (function := functions.get(function_id)) is None:
                        raise MalformedError(_LACKS_ENTRIES)
                    lines.append(Line(function, signed(line_number)))
            locations[number] = _location(mappings.get(mapping_id), address, lines)
        return locations


def _text(encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        raise MalformedError(CUT_OR_FOREIGN) from None


def _location(mapping: Mapping | None, address: int, lines: list[Line]) -> Location:
    if len(lines) > MAX_INLINED:
        raise MalformedError(f"inlines over {MAX_INLINED:,} calls, which is past the limit")
    outer = lines.pop() if lines else Line(nameless(mapping), 0)
    return Location(outer.function, mapping, address, outer.number, tuple(lines))


class _SampleDecoder:
    def __init__(self, tables: Tables, locations: dict[int, Location], message: bytes) -> None:
        self._tables = tables
        self._message = message
        self._locations = list(locations.values())
        # Most producers number their locations from 1, and those ids need no lookup.
        self._last_dense_id = 0
        self._sparse_numbers: dict[int, int] = {}
        for number, location_id in enumerate(locations):
            if location_id == number + 1 == self._last_dense_id + 1:
                self._last_dense_id = location_id
            else:
                self._sparse_numbers[location_id] = number
        self._label_sets: dict[bytes, Labels] = {}
        self._fields, self._numbers = Fields(message), Fields(message)
        self._stack = BytesWriter()
        self._frames = 0  # without inlined ones

    def samples(self, width: int) -> list[Sample]:
        fields = Fields(self._message)
        samples = []
        while key := fields.next_key():
            if key == SAMPLE:
                self._fields.enter(fields)
                samples.append(self._sample(width))
        self._check_frames(samples)
        return samples

    def _sample(self, width: int) -> Sample:
        fields, numbers = self._fields, self._numbers
        values: list[int] = []
        labels_start = fields.end
        self._stack.truncate(0)
        while fields.at < fields.end:
            field_start = fields.at
            key = fields.next_key()
            numbers.enter(fields)
            if key in (LOCATION_IDS, _LOCATION_ID):
                self._add_frames(numbers)
            elif key in (VALUES, _VALUE):
                while numbers.at < numbers.end:
                    values.append(signed(numbers.varint()))
            elif key == _LABEL:
                labels_start = min(labels_start, field_start)
        if len(values) != width:
            raise MalformedError("has a sample whose values do not fit its types")
        self._frames += len(self._stack) // NUMBER_BYTES
        stack = PackedStack(self._stack.getvalue(), self._locations)
        return Sample(stack, tuple(values), self._labels(labels_start, fields.end))

    def _add_frames(self, ids: Fields) -> None:
        stack = self._stack
        while ids.at < ids.end:
            location_id = ids.varint()
            if 0 < location_id <= self._last_dense_id:
                write_i32_le(stack, i32(location_id - 1))
            elif location_id in self._sparse_numbers:
                write_i32_le(stack, self._sparse_numbers[location_id])
            else:
                raise MalformedError(_LACKS_ENTRIES)

    def _labels(self, start: i64, end: i64) -> Labels:
        encoded = self._message[start:end]
        labels = self._label_sets.get(encoded)
        if labels is None:
            labels = self._label_sets[encoded] = self._tables.labels(encoded)
        return labels

    def _check_frames(self, samples: list[Sample]) -> None:
        most_inlined = max([len(at.inlined) for at in self._locations], default=0)
        # This bound spares most files a pass over every frame.
        if self._frames * (1 + most_inlined) <= MAX_FRAMES:
            return
        frames = StackEncoder(lambda at: bytes(1 + len(at.inlined)))
        if sum(len(frames.encoded(sample)) for sample in samples) > MAX_FRAMES:
            problem = f"has over {MAX_FRAMES:,} frames, which is past the limit"
            raise MalformedError(problem, "split it")
