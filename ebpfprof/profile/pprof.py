"""Writes pprof's format: one gzipped protobuf message."""

import zlib
from collections.abc import Iterator
from typing import Any, Final

from ebpfprof.profile.model import Function, Labels, Location, Mapping, Profile, Sample, ValueType
from ebpfprof.profile.schema import ProfileMessage, SampleMessage

_GZIP_FRAMING: Final = 31
_FASTEST: Final = 1
_ENTRIES_PER_PIECE: Final = 2000
_SHIFT_STEP: Final = 1 << 36


def encode(profile: Profile) -> Iterator[bytes]:
    compressor = zlib.compressobj(_FASTEST, wbits=_GZIP_FRAMING)
    for piece in _Encoder(profile).pieces():
        yield compressor.compress(piece.SerializeToString())
    yield compressor.flush()


class _Encoder:
    """Messages that follow each other read as one, so no piece needs to be large."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._strings = {"": 0}
        mappings = list(dict.fromkeys(profile.mappings))
        self._mapping_ids = {mapping: n for n, mapping in enumerate(mappings, 1)}
        self._shifts = [0, *_shifts(mappings)]  # by mapping id
        self._with_source: set[int] = set()
        self._location_ids: dict[Location, object] = {}  # boxed once, handed to protobuf often
        self._function_ids: dict[Function, int] = {}
        self._encoded_labels: dict[Labels, bytes] = {}

    def pieces(self) -> Iterator[Any]:
        samples = self._profile.samples
        for start in range(0, len(samples), _ENTRIES_PER_PIECE):
            yield self._samples(samples[start : start + _ENTRIES_PER_PIECE])
        locations = list(self._location_ids)
        for start in range(0, len(locations), _ENTRIES_PER_PIECE):
            yield self._locations(locations[start : start + _ENTRIES_PER_PIECE])
        yield self._functions()
        yield self._header()
        yield ProfileMessage(string_table=[valid_utf8(text) for text in self._strings])

    def _samples(self, samples: list[Sample]) -> Any:
        piece = ProfileMessage()
        add_sample = piece.sample.add
        for sample in samples:
            ids = [self._location_id(location) for location in sample.stack]
            message = add_sample(location_id=ids, value=sample.values)
            message.MergeFromString(self._labels(sample.labels))
        return piece

    def _location_id(self, location: Location) -> object:
        number = self._location_ids.get(location)
        if number is None:
            number = self._location_ids[location] = len(self._location_ids) + 1
        return number

    def _labels(self, labels: Labels) -> bytes:
        encoded = self._encoded_labels.get(labels)
        if encoded is None:
            message = SampleMessage()
            for key, value in labels:
                label = message.label.add(key=self._string(key))
                if isinstance(value, str):
                    label.str = self._string(value)
                elif value:
                    label.num = value
                else:  # a zero vanishes unless it has a unit, and pprof's default one is the key
                    label.num_unit = label.key
            encoded = self._encoded_labels[labels] = message.SerializeToString()
        return encoded

    def _locations(self, locations: list[Location]) -> Any:
        piece = ProfileMessage()
        add_location = piece.location.add
        for location in locations:
            mapping_id = self._mapping_ids[location.mapping] if location.mapping else 0
            message = add_location(
                id=self._location_ids[location],
                mapping_id=mapping_id,
                address=location.address + self._shifts[mapping_id],
            )
            add_line = message.line.add
            for line in location.inlined:
                add_line(function_id=self._function_id(line.function), line=line.number)
            add_line(function_id=self._function_id(location.function), line=location.line)
            if location.function.file:
                self._with_source.add(mapping_id)
        return piece

    def _function_id(self, function: Function) -> int:
        return self._function_ids.setdefault(function, len(self._function_ids) + 1)

    def _functions(self) -> Any:
        piece = ProfileMessage()
        for function, number in self._function_ids.items():
            piece.function.add(
                id=number,
                name=self._string(function.name),
                system_name=self._string(function.system_name),
                filename=self._string(function.file),
                start_line=function.start_line,
            )
        return piece

    def _header(self) -> Any:
        profile = self._profile
        piece = ProfileMessage(
            sample_type=[self._value_type(value_type) for value_type in profile.sample_types],
            default_sample_type=self._string(profile.sample_types[profile.default_type].name),
            period_type=self._value_type(profile.period_type),
            period=profile.period,
            time_nanos=profile.time_ns,
            duration_nanos=profile.duration_ns,
        )
        for mapping, number in self._mapping_ids.items():
            piece.mapping.add(
                id=number,
                memory_start=mapping.start + self._shifts[number],
                memory_limit=mapping.end + self._shifts[number],
                file_offset=mapping.file_offset,
                filename=self._string(mapping.path),
                build_id=self._string(mapping.build_id),
                has_functions=True,
                has_filenames=number in self._with_source,
                has_line_numbers=number in self._with_source,
                has_inline_frames=number in self._with_source,
            )
        return piece

    def _value_type(self, value_type: ValueType) -> dict[str, int]:
        return {"type": self._string(value_type.name), "unit": self._string(value_type.unit)}

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))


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


def valid_utf8(text: str) -> bytes:
    """Paths hold their stray bytes as surrogates; protobuf takes none."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace").encode()
