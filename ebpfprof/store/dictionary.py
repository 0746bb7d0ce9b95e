"""Assigns pprof ids to frames and labels, and keeps them for later windows."""

from collections.abc import Sized
from functools import cache

from ebpfprof.profile.memo import Memo
from ebpfprof.profile.model import Function, Labels, Location, Mapping, Profile, ValueType
from ebpfprof.profile.schema import ProfileMessage, SampleMessage
from ebpfprof.profile.wire import encode_varint
from ebpfprof.store import blocks
from ebpfprof.store.window import ProfileWindow
from ebpfprof.text import valid_text

_ENTRY_BYTES = 150  # what Python spends on a key and its number


class StoreDictionary:
    """A location is a source line, or a function without lines, rather than an address.

    There are several times fewer of those, and new ones soon become rare.
    """

    def __init__(self, profile: Profile) -> None:
        self.definitions = bytearray()  # encoded pprof fields; append-only
        self._types = _types_of(profile)
        self._strings: dict[str, int] = {}
        self._functions: dict[Function, int] = {}
        self._mappings: dict[Mapping, int] = {}
        self._locations: dict[tuple[object, ...], bytes] = {}
        self._key_parts: dict[object, object] = {}
        self._new = ProfileMessage()
        self._string("")
        for value_type in profile.sample_types:
            self._new.sample_type.add(**self._value_type(value_type))
        self._new.MergeFrom(ProfileMessage(period_type=self._value_type(profile.period_type)))
        self._new.default_sample_type = self._string(
            profile.sample_types[profile.default_type].name
        )

    def has_types_of(self, profile: Profile) -> bool:
        return self._types == _types_of(profile)

    def memory_bytes(self) -> int:
        """An estimate. The text is held twice."""
        tables: list[Sized] = [self._strings, self._functions, self._mappings, self._locations]
        return 2 * len(self.definitions) + _ENTRY_BYTES * sum(map(len, tables))

    def rows_of(self, window: ProfileWindow) -> bytes:
        """Encodes the window's samples, and appends any new definitions."""
        location_id = Memo(self._location_id).__getitem__  # a window's stacks share locations
        common = self._labels(tuple(window.labels.items()))
        labels = cache(lambda own: common + self._labels(own))
        encoded = b"".join(
            blocks.row_of(each.values, b"".join(map(location_id, each.stack)), labels(each.labels))
            for each in window.profile.samples
        )
        self.definitions += self._new.SerializeToString()
        self._new = ProfileMessage()
        return encoded

    def _location_id(self, location: Location) -> bytes:
        # The mapping's bounds are left out, because the kernel's differ from window to window.
        file = location.mapping and (location.mapping.build_id or location.mapping.path)
        key: tuple[object, ...] = (file, location.function, location.line)
        for line in location.inlined:
            key += (line.function, line.number)
        if known := self._locations.get(key):
            return known
        number = len(self._locations) + 1
        message = self._new.location.add(
            id=number, mapping_id=self._mapping_of(location), address=location.address
        )
        for line in location.inlined:
            message.line.add(function_id=self._function(line.function), line=line.number)
        message.line.add(function_id=self._function(location.function), line=location.line)
        # Locations may hold equal copies of a name. Keep only one.
        key = tuple(self._key_parts.setdefault(part, part) for part in key)
        encoded_id = self._locations[key] = encode_varint(number)
        return encoded_id

    def _function(self, function: Function) -> int:
        number = self._functions.get(function)
        if number is None:
            number = len(self._functions) + 1
            self._new.function.add(
                id=number,
                name=self._string(function.name),
                system_name=self._string(function.system_name),
                filename=self._string(function.file),
                start_line=function.start_line,
            )
            self._functions[function] = number
        return number

    def _mapping_of(self, location: Location) -> int:
        mapping = location.mapping
        if mapping is None:
            return 0
        if mapping not in self._mappings:
            has_source = bool(location.line)
            self._new.mapping.add(
                id=len(self._mappings) + 1,
                memory_start=mapping.start,
                memory_limit=mapping.end,
                file_offset=mapping.file_offset,
                filename=self._string(mapping.path),
                build_id=self._string(mapping.build_id),
                has_functions=True,
                has_filenames=has_source,
                has_line_numbers=has_source,
                has_inline_frames=has_source,
            )
            self._mappings[mapping] = len(self._mappings) + 1
        return self._mappings[mapping]

    def _labels(self, labels: Labels) -> bytes:
        message = SampleMessage()
        for name, value in labels:
            if value != "":
                message.label.add(key=self._string(name), str=self._string(str(value)))
        encoded: bytes = message.SerializeToString()
        return encoded

    def _value_type(self, value_type: ValueType) -> dict[str, int]:
        return {"type": self._string(value_type.name), "unit": self._string(value_type.unit)}

    def _string(self, text: str) -> int:
        number = self._strings.get(text)
        if number is None:
            self._new.string_table.append(valid_text(text).encode())
            number = self._strings[text] = len(self._strings)
        return number


def _types_of(profile: Profile) -> object:
    return profile.sample_types, profile.default_type, profile.period_type
