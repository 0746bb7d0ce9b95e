"""The tables that all profiles of an OTLP request point into. Entry 0 of each means "none"."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from ebpfprof.profile.model import Function, Labels, Location, Mapping
from ebpfprof.text import valid_text

_BUILD_ID = "process.executable.build_id.gnu"

_Key = TypeVar("_Key", bound=Hashable)


class _Table(dict[_Key, int], Generic[_Key]):
    """Gives an item's index, and has `add` append its entry on first sight."""

    def __init__(self, entries: Any, add: Callable[[_Key], object]) -> None:
        self._entries = entries
        self._add = add

    def __missing__(self, key: _Key) -> int:
        index = self[key] = len(self._entries)
        self._add(key)
        return index


class Dictionary:
    def __init__(self, message: Any) -> None:
        self._message = message
        for name in ("mappings", "locations", "functions", "attributes", "stacks"):
            getattr(message, name).add()
        message.links.add(trace_id=bytes(16), span_id=bytes(8))
        message.strings.append("")
        self._strings = _Table(message.strings, self._add_string)
        self._attributes = _Table(message.attributes, self._add_attribute)
        self._mappings = _Table(message.mappings, self._add_mapping)
        self._functions = _Table(message.functions, self._add_function)
        self._locations = _Table(message.locations, self._add_location)
        self._stacks = _Table(message.stacks, self._add_stack)
        self._strings[""] = self._stacks[()] = 0

    def set_type(self, value_type: Any, name: str, unit: str) -> None:
        value_type.type, value_type.unit = self._strings[name], self._strings[unit]

    def stack(self, stack: list[Location]) -> int:
        return self._stacks[tuple(map(self._locations.__getitem__, stack))]

    def attributes(self, labels: Labels) -> tuple[int, ...]:
        """All but the service, which is on the resource."""
        return tuple(self._attributes[label] for label in labels if label[0] != "service")

    def close(self) -> None:
        """The tables point back at us, which would keep the window until the collector runs."""
        vars(self).clear()

    def _add_string(self, text: str) -> None:
        self._message.strings.append(valid_text(text))

    def _add_attribute(self, label: tuple[str, str | int]) -> None:
        attribute = self._message.attributes.add(key=self._strings[label[0]])
        attribute.value.text = valid_text(str(label[1]))

    def _add_mapping(self, mapping: Mapping) -> None:
        self._message.mappings.add(
            memory_start=mapping.start,
            memory_limit=mapping.end,
            file_offset=mapping.file_offset,
            filename=self._strings[mapping.path],
            attributes=[self._attributes[_BUILD_ID, mapping.build_id]] if mapping.build_id else [],
        )

    def _add_function(self, function: Function) -> None:
        self._message.functions.add(
            name=self._strings[function.name],
            system_name=self._strings[function.system_name],
            filename=self._strings[function.file],
            start_line=function.start_line,
        )

    def _add_location(self, location: Location) -> None:
        mapping = self._mappings[location.mapping] if location.mapping else 0
        add_line = self._message.locations.add(mapping=mapping, address=location.address).lines.add
        for line in location.inlined:
            add_line(function=self._functions[line.function], line=line.number)
        add_line(function=self._functions[location.function], line=location.line)

    def _add_stack(self, locations: tuple[int, ...]) -> None:
        self._message.stacks.add(locations=locations)
