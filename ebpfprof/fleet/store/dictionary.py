"""Numbers a window's frames and labels, and remembers them for the windows that follow."""

from collections.abc import Callable, Sized

from ebpfprof.fleet.store import rows
from ebpfprof.fleet.window import Window
from ebpfprof.profile.model import Function, Labels, Location, Mapping, Profile, ValueType
from ebpfprof.profile.pprof import valid_utf8
from ebpfprof.profile.schema import ProfileMessage, SampleMessage

_ENTRY_BYTES = 150  # what Python spends on a key and its number


class Dictionary:
    """A location stands for a source line, or a function without lines, and not for an address:
    there are several times fewer of those, and a host soon stops showing new ones.
    """

    def __init__(self, profile: Profile) -> None:
        self.definitions = bytearray()  # as pprof's messages; it only grows
        self._types = _types_of(profile)
        self._strings: dict[str, int] = {}
        self._functions: dict[Function, int] = {}
        self._mappings: dict[Mapping, int] = {}
        self._locations: dict[tuple[object, ...], bytes] = {}
        self._new = ProfileMessage()
        self._string("")
        for value_type in profile.sample_types:
            self._new.sample_type.add(**self._value_type(value_type))
        self._new.MergeFrom(ProfileMessage(period_type=self._value_type(profile.period_type)))
        self._new.default_sample_type = self._string(
            profile.sample_types[profile.default_type].name
        )

    def suits(self, profile: Profile) -> bool:
        return self._types == _types_of(profile)

    def memory_bytes(self) -> int:
        """An estimate. The text is held twice."""
        tables: tuple[Sized, ...] = (
            self._strings,
            self._functions,
            self._mappings,
            self._locations,
        )
        return 2 * len(self.definitions) + _ENTRY_BYTES * sum(len(table) for table in tables)

    def rows_of(self, window: Window) -> bytes:
        """Adds what they need to the definitions."""
        location_id = _Memo(self._location).__getitem__
        common = self._labels(tuple(window.labels.items()))
        labels = _Memo(lambda own: common + self._labels(own))
        joined = rows.join(
            rows.row_of(each.values, b"".join(map(location_id, each.stack)), labels[each.labels])
            for each in window.profile.samples
        )
        self.definitions += self._new.SerializeToString()
        self._new = ProfileMessage()
        return joined

    def _location(self, location: Location) -> bytes:
        # The bounds are left out, because the kernel's differ from window to window.
        mapping = location.mapping
        file = mapping and self._string(mapping.build_id or mapping.path)
        key: tuple[object, ...] = (file, self._function(location.function), location.line)
        for line in location.inlined:
            key += (self._function(line.function), line.number)
        encoded_id = self._locations.get(key)
        if encoded_id is None:
            encoded_id = self._locations[key] = rows.varint(self._define_location(location))
        return encoded_id

    def _define_location(self, location: Location) -> int:
        number = len(self._locations) + 1
        message = self._new.location.add(
            id=number, mapping_id=self._mapping_of(location), address=location.address
        )
        for line in location.inlined:
            message.line.add(function_id=self._function(line.function), line=line.number)
        message.line.add(function_id=self._function(location.function), line=location.line)
        return number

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
            has_source = bool(location.function.file)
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
            self._new.string_table.append(valid_utf8(text))
            number = self._strings[text] = len(self._strings)
        return number


class _Memo(dict[object, bytes]):
    """Unlike with functools.cache, a hit costs no more than a look-up."""

    def __init__(self, compute: Callable[..., bytes]) -> None:
        self._compute = compute

    def __missing__(self, key: object) -> bytes:
        value = self[key] = self._compute(key)
        return value


def _types_of(profile: Profile) -> object:
    return profile.sample_types, profile.default_type, profile.period_type
