"""A profile as plain data. Stacks share their locations, which compare by identity."""

from typing import NamedTuple

Labels = tuple[tuple[str, str | int], ...]


class ValueType(NamedTuple):
    name: str
    unit: str


class Mapping(NamedTuple):
    path: str
    start: int
    end: int
    file_offset: int
    build_id: str


class Function(NamedTuple):
    name: str
    system_name: str  # as in the symbol table; empty where we made the name up


class Location:
    def __init__(self, function: Function, mapping: Mapping | None, address: int) -> None:
        self.function = function
        self.mapping = mapping
        self.address = address


class Sample:
    def __init__(self, stack: list[Location], values: tuple[int, ...], labels: Labels) -> None:
        self.stack = stack  # leaf first
        self.values = values  # one for each sample type
        self.labels = labels


class Profile(NamedTuple):
    sample_types: tuple[ValueType, ...]
    default_type: int  # an index into the above
    period_type: ValueType
    period: int
    time_ns: int
    duration_ns: int
    mappings: list[Mapping]  # the main program's first
    samples: list[Sample]
