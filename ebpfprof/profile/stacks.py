"""Passes over every frame of a profile. They leave packed stacks packed.

Each does its work once for a location, and finds the result by the location's number after that.
"""

# Compiled with mypyc.

from collections.abc import Callable, Hashable, Iterable
from typing import Final, Generic, TypeVar

from ebpfprof.native import BytesWriter, i32, i64, read_i32_le, vec, write_i32_le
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
    label_runs,
)

Key = TypeVar("Key", bound=Hashable)

_EMPTY_PART: Final = 1


def lines_of(location: Location) -> tuple[Line, ...]:
    """Innermost first."""
    return (*location.inlined, Line(location.function, location.line))


def with_new_lines(location: Location, lines: list[Line]) -> Location:
    outer, inlined = lines[-1], tuple(lines[:-1])
    return Location(outer.function, location.mapping, location.address, outer.number, inlined)


def names_of(location: Location) -> list[str]:
    """Innermost first."""
    names = [line.function.name for line in location.inlined]
    names.append(location.function.name)
    return names


def depth_of(sample: Sample) -> int:
    packed = sample.packed
    return len(packed.numbers) // NUMBER_BYTES if packed else len(sample.stack)


def root_of(sample: Sample) -> Location | None:
    if not (packed := sample.packed):
        return sample.stack[-1] if sample.stack else None
    numbers = packed.numbers
    return packed.locations[read_i32_le(numbers, len(numbers) - NUMBER_BYTES)] if numbers else None


def with_values(sample: Sample, values: tuple[int, ...], labels: Labels) -> Sample:
    """Returns another sample of the same stack."""
    return Sample(sample.packed or sample.stack, values, labels)


def weights_by_labels(profile: Profile, is_absolute: bool = False) -> dict[Labels, int]:
    weights: dict[Labels, int] = {}
    column = profile.default_type
    for run in label_runs(profile.samples):
        total = sum(
            abs(each.values[column]) if is_absolute else each.values[column] for each in run
        )
        weights[run[0].labels] = weights.get(run[0].labels, 0) + total
    return weights


class _Slots:
    """Has an integer, at first 0, for each location that a packed stack can refer to."""

    def __init__(self) -> None:
        self._by_list: dict[int, vec[i32]] = {}
        self._lists: list[list[Location]] = []  # kept, so that their ids stay unique
        self._last_list: list[Location] | None = None
        self._last = vec[i32]()

    def of(self, locations: list[Location]) -> vec[i32]:
        if locations is not self._last_list:
            if id(locations) not in self._by_list:
                self._by_list[id(locations)] = vec[i32]([0] * len(locations))
                self._lists.append(locations)
            self._last_list, self._last = locations, self._by_list[id(locations)]
        return self._last


def locations_of(profile: Profile) -> set[Location]:
    found: set[Location] = set()
    slots = _Slots()
    for sample in profile.samples:
        if packed := sample.packed:
            numbers, is_found = packed.numbers, slots.of(packed.locations)
            for offset in range(0, i64(len(numbers)), NUMBER_BYTES):
                number = i64(read_i32_le(numbers, offset))
                if not is_found[number]:
                    is_found[number] = 1
                    found.add(packed.locations[number])
        else:
            found.update(sample.stack)
    return found


def functions_of(locations: Iterable[Location]) -> dict[Mapping | None, set[Function]]:
    """Includes inlined functions."""
    found: dict[Mapping | None, set[Function]] = {}
    for location in locations:
        functions = found.get(location.mapping)
        if functions is None:
            functions = found[location.mapping] = set()
        functions.add(location.function)
        for line in location.inlined:
            functions.add(line.function)
    return found


def locations_in(locations: Iterable[Location], functions: set[Function]) -> set[Location]:
    """Returns those that have a line in one of the functions."""
    return {
        at
        for at in locations
        if at.function in functions or any(line.function in functions for line in at.inlined)
    }


class StackEncoder:
    """Joins the bytes that `encode` gives for each location. Bytes hash and sort fast."""

    def __init__(self, encode: Callable[[Location], bytes], is_root_first: bool = False) -> None:
        self._encode = encode
        self._is_root_first = is_root_first
        self._by_location: dict[Location, bytes] = {}  # for stacks that are not packed
        self._parts = [b"", b""]  # slot 0 means "not yet encoded"
        self._slots = _Slots()
        self._joined = BytesWriter()

    def encoded(self, sample: Sample) -> bytes:
        joined = self._joined
        joined.truncate(0)
        if packed := sample.packed:
            self._join_packed(packed)
        else:
            for location in sample.stack[::-1] if self._is_root_first else sample.stack:
                part = self._by_location.get(location)
                if part is None:
                    part = self._by_location[location] = self._encode(location)
                joined.write(part)
        return joined.getvalue()

    def _join_packed(self, packed: PackedStack) -> None:
        numbers, parts, joined = packed.numbers, self._parts, self._joined
        slots = self._slots.of(packed.locations)
        last = i64(len(numbers)) - NUMBER_BYTES
        for offset in range(0, last + 1, NUMBER_BYTES):
            number = i64(read_i32_le(numbers, last - offset if self._is_root_first else offset))
            if not (slot := i64(slots[number])):
                slot = self._slot_for(self._encode(packed.locations[number]))
                slots[number] = i32(slot)
            if slot < 0:
                write_i32_le(joined, i32(~slot))
            elif slot != _EMPTY_PART:
                joined.write(parts[slot])

    def _slot_for(self, part: bytes) -> i64:
        """An index into the parts. Most parts are one number, and the slot is its complement."""
        if len(part) == NUMBER_BYTES and read_i32_le(part, 0) >= 0:
            return ~i64(read_i32_le(part, 0))
        if not part:
            return _EMPTY_PART
        self._parts.append(part)
        return len(self._parts) - 1


class Numbering(Generic[Key]):
    """Gives each new key the next number."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self._numbers: dict[Key, int] = {}
        self._packed = BytesWriter()

    def number(self, key: Key) -> int:
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self.keys)
            self.keys.append(key)
        return number

    def packed(self, keys: list[Key]) -> bytes:
        self._packed.truncate(0)
        for key in keys:
            write_i32_le(self._packed, self.number(key))
        return self._packed.getvalue()


def samples_through(profile: Profile, locations: set[Location], is_wanted: bool) -> list[Sample]:
    """Returns the samples whose stacks have one of the locations, or else the other samples."""
    marks = StackEncoder(lambda location: b"*" if location in locations else b"")
    return [each for each in profile.samples if bool(marks.encoded(each)) == is_wanted]


def with_locations(profile: Profile, replacements: dict[Location, Location]) -> Profile:
    if not replacements:
        return profile
    lists: dict[int, list[Location]] = {}
    samples = []
    for old in profile.samples:
        stack: list[Location] | PackedStack
        if packed := old.packed:
            locations = lists.get(id(packed.locations))
            if locations is None:
                locations = lists[id(packed.locations)] = _replaced(packed.locations, replacements)
            stack = PackedStack(packed.numbers, locations)
        else:
            stack = _replaced(old.stack, replacements)
        new = Sample(stack, old.values, old.labels)
        new.taken = old.taken
        samples.append(new)
    return profile._replace(samples=samples)


def _replaced(locations: list[Location], replacements: dict[Location, Location]) -> list[Location]:
    return [replacements.get(location, location) for location in locations]


def without_inlined(profile: Profile) -> Profile:
    """Gives the weight of inlined calls to the function that owns the frame."""
    outer = {
        at: Location(at.function, at.mapping, at.address, at.line)
        for at in locations_of(profile)
        if at.inlined
    }
    return with_locations(profile, outer)
