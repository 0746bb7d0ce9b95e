"""Reads pprof's format from any producer."""

from typing import Any

from google.protobuf.message import DecodeError

from ebpfprof.profile.malformed import CUT_OR_FOREIGN, MalformedError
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
from ebpfprof.profile.schema import ProfileMessage


def decode(message: bytes) -> Profile:
    """Of an unpacked message, whose size the caller has bounded."""
    if not message:
        raise MalformedError("is empty")
    try:
        return _Decoder(ProfileMessage.FromString(message)).profile()
    except (DecodeError, UnicodeDecodeError):
        raise MalformedError(CUT_OR_FOREIGN) from None
    except KeyError:
        raise MalformedError("refers to entries that it lacks") from None


class _Decoder:
    """All its tables are dictionaries: ids may be sparse, and an index may be negative."""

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
        return Profile(
            sample_types=types,
            default_type=names.index(default) if default and default in names else len(names) - 1,
            period_type=self._value_type(message.period_type),
            period=message.period,
            time_ns=message.time_nanos,
            duration_ns=message.duration_nanos,
            mappings=list(self._mappings.values()),
            samples=self._samples(len(types)),
        )

    def _samples(self, width: int) -> list[Sample]:
        location = {entry.id: self._location(entry) for entry in self._message.location}.__getitem__
        samples = []
        for entry in self._message.sample:
            # A slice is made in one go, which is twice as fast as iterating.
            values = tuple(entry.value[:])
            if len(values) != width:
                raise MalformedError("has a sample whose values do not fit its types")
            labels = self._labels(entry.label) if entry.label else ()
            samples.append(Sample(list(map(location, entry.location_id[:])), values, labels))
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
        mapping = self._mappings.get(entry.mapping_id)
        lines = [Line(self._functions[line.function_id], line.line) for line in entry.line]
        outer = lines.pop() if lines else Line(_unnamed(mapping, entry.address), 0)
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


def _unnamed(mapping: Mapping | None, address: int) -> Function:
    if mapping is None or not mapping.path:
        return Function(f"{address:#x}", "")
    offset = address - mapping.start + mapping.file_offset
    return Function(f"{mapping.path.rpartition('/')[2]}+{offset:#x}", "")
