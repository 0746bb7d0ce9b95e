"""Reads pprof's format from any producer."""

from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ebpfprof.profile.losses import split_comments
from ebpfprof.profile.model import (
    Function,
    Labels,
    Line,
    Location,
    Mapping,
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
from ebpfprof.profile.schema import ProfileMessage

MAX_INLINED = 1024  # in one location
MAX_FRAMES = 200_000_000  # including inlined frames, which take almost no room in a file

_DROP_FRAMES, _KEEP_FRAMES = 7, 8  # fields that we never write, so that our schema lacks them


def decode(message: bytes) -> Profile:
    """Decodes an uncompressed message, whose size the caller has limited."""
    return decode_with_rule(message)[0]


def decode_with_rule(message: bytes) -> tuple[Profile, IsDropped | None]:
    if not message:
        raise MalformedError("is empty")
    try:
        decoder = _Decoder(ProfileMessage.FromString(message))
        return decoder.profile(), decoder.rule()
    except (DecodeError, UnicodeDecodeError):
        raise MalformedError(CUT_OR_FOREIGN) from None
    except KeyError:
        raise MalformedError("refers to entries that it lacks") from None


class _Decoder:
    """Its tables are dictionaries, since ids may be sparse and an index may be negative."""

    def __init__(self, message: Any) -> None:
        if not message.sample_type or message.string_table[:1] != [""]:
            raise MalformedError(CUT_OR_FOREIGN)
        self._message = message
        self._strings: dict[int, str] = dict(enumerate(message.string_table))
        self._mappings = {entry.id: self._mapping(entry) for entry in message.mapping}
        self._functions = {entry.id: self._function(entry) for entry in message.function}
        self._label_sets: dict[Labels, Labels] = {}

    def profile(self) -> Profile:
        message = self._message
        types = tuple(self._value_type(entry) for entry in message.sample_type)
        names = [value_type.name for value_type in types]
        default = self._strings[message.default_sample_type]
        losses, comments = split_comments(self._strings[index] for index in message.comment)
        return Profile(
            sample_types=types,
            default_type=names.index(default) if default and default in names else len(names) - 1,
            period_type=self._value_type(message.period_type),
            period=message.period,
            time_ns=message.time_nanos,
            duration_ns=message.duration_nanos,
            mappings=list(self._mappings.values()),
            samples=self._samples(len(types)),
            comments=comments,
            losses=losses,
        )

    def rule(self) -> IsDropped | None:
        unknown: Any = UnknownFieldSet(self._message)
        numbers = {each.field_number: each.data for each in unknown if isinstance(each.data, int)}
        return drop_rule(*[self._strings[numbers.get(n, 0)] for n in (_DROP_FRAMES, _KEEP_FRAMES)])

    def _samples(self, width: int) -> list[Sample]:
        locations = {entry.id: self._location(entry) for entry in self._message.location}
        location = locations.__getitem__
        samples = []
        for entry in self._message.sample:
            # A slice is made in one go, which is twice as fast as iterating.
            values = tuple(entry.value[:])
            if len(values) != width:
                raise MalformedError("has a sample whose values do not fit its types")
            labels = self._labels(entry.label) if entry.label else ()
            samples.append(Sample(list(map(location, entry.location_id[:])), values, labels))
        _check_frames(samples, {at: 1 + len(at.inlined) for at in locations.values()})
        return samples

    def _labels(self, entries: Any) -> Labels:
        strings = self._strings
        labels = tuple(
            (strings[entry.key], strings[entry.str] if entry.str else entry.num)
            for entry in entries
            if entry.str or entry.num or entry.num_unit
        )
        return self._label_sets.setdefault(labels, labels)

    def _location(self, entry: Any) -> Location:
        if len(entry.line) > MAX_INLINED:
            raise MalformedError(f"inlines over {MAX_INLINED:,} calls, which is past the limit")
        mapping = self._mappings.get(entry.mapping_id)
        lines = [Line(self._functions[line.function_id], line.line) for line in entry.line]
        outer = lines.pop() if lines else Line(nameless(mapping), 0)
        return Location(outer.function, mapping, entry.address, outer.number, tuple(lines))

    def _function(self, entry: Any) -> Function:
        strings = self._strings
        system_name = strings[entry.system_name]
        name = strings[entry.name] or system_name
        return Function(name, system_name, strings[entry.filename], entry.start_line)

    def _mapping(self, entry: Any) -> Mapping:
        path, build_id = self._strings[entry.filename], self._strings[entry.build_id]
        return Mapping(path, entry.memory_start, entry.memory_limit, entry.file_offset, build_id)

    def _value_type(self, entry: Any) -> ValueType:
        return ValueType(self._strings[entry.type], self._strings[entry.unit])


def _check_frames(samples: list[Sample], frames_at: dict[Location, int]) -> None:
    at_most = sum(len(sample.stack) for sample in samples) * max(frames_at.values(), default=0)
    if at_most <= MAX_FRAMES:  # which spares most files a pass over every frame
        return
    if sum(sum(map(frames_at.__getitem__, sample.stack)) for sample in samples) > MAX_FRAMES:
        raise MalformedError(f"has over {MAX_FRAMES:,} frames, which is past the limit", "split it")
