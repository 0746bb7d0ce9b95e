"""Self and total weights of functions and lines, and the weights of calls between functions."""

# Compiled with mypyc.

from collections import Counter
from collections.abc import Callable
from typing import Final, Generic, NamedTuple

from mypy_extensions import mypyc_attr

from ebpfprof.native import i64, read_i32_le
from ebpfprof.profile.model import KERNEL_PATH, NUMBER_BYTES, Location, Mapping, Profile, Sample
from ebpfprof.profile.stacks import (
    Key,
    Numbering,
    StackEncoder,
    functions_of,
    locations_of,
    names_of,
)

# The binaries that have a function of that name. The sets are shared, so never change one.
FilesByFunction = dict[str, set[str]]

_NO_FRAME: Final = -1


def total_weight(profile: Profile) -> int:
    column = profile.default_type
    return sum(sample.values[column] for sample in profile.samples)


def _weighty(profile: Profile) -> list[Sample]:
    column = profile.default_type
    return [sample for sample in profile.samples if sample.values[column]]


def _number_at(stack: bytes, index: i64) -> i64:
    is_inside = 0 <= index * NUMBER_BYTES < i64(len(stack))
    return i64(read_i32_le(stack, index * NUMBER_BYTES)) if is_inside else i64(_NO_FRAME)


@mypyc_attr(acyclic=True)
class _Total:
    def __init__(self) -> None:
        self.weight = 0
        self._last_stack: i64 = -1

    def add_once(self, stack: i64, weight: int) -> None:
        if stack != self._last_stack:
            self._last_stack = stack
            self.weight += weight


class Weights(Generic[Key]):
    """Sums by any key of a frame. `keys_of` returns a location's keys, innermost first."""

    def __init__(self, profile: Profile, keys_of: Callable[[Location], list[Key]]) -> None:
        self._keys_of = keys_of
        self._column = profile.default_type
        self._samples = _weighty(profile)
        self.locations = locations_of(profile._replace(samples=self._samples))
        by_leaf: dict[Location, int] = {}
        for sample in self._samples:
            if leaf := sample.leaf():
                by_leaf[leaf] = by_leaf.get(leaf, 0) + sample.values[self._column]
        own: dict[Key, int] = {}
        for leaf, weight in by_leaf.items():
            key = keys_of(leaf)[0]
            own[key] = own.get(key, 0) + weight
        self.own: Counter[Key] = Counter(own)

    def totals(self, is_wanted: Callable[[Key], bool] | None = None) -> Counter[Key]:
        """Includes callees, and counts recursion once. It is faster if few keys are wanted."""
        keys: Numbering[Key] = Numbering()
        encoder = StackEncoder(
            lambda at: keys.packed(
                [key for key in self._keys_of(at) if is_wanted is None or is_wanted(key)]
            )
        )
        totals: list[_Total] = []
        for index, sample in enumerate(self._samples):
            stack, weight = encoder.encoded(sample), sample.values[self._column]
            while len(totals) < len(keys.keys):
                totals.append(_Total())
            for offset in range(0, i64(len(stack)), NUMBER_BYTES):
                totals[i64(read_i32_le(stack, offset))].add_once(index, weight)
        return Counter({key: totals[number].weight for number, key in enumerate(keys.keys)})


class FunctionWeights(Weights[str]):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile, names_of)
        self.files: FilesByFunction = {}
        for mapping, functions in functions_of(self.locations).items():
            files = _files_of(mapping)
            for function in functions:
                known = self.files.get(function.name)
                self.files[function.name] = files if known is None else known | files


def _files_of(mapping: Mapping | None) -> set[str]:
    if mapping is None:
        return set()
    return {"[kernel]" if mapping.path == KERNEL_PATH else mapping.path.rpartition("/")[2]}


class CallersAndCallees(NamedTuple):
    own: int
    total: int
    callers: Counter[str]
    callees: Counter[str]


def callers_and_callees(profile: Profile, function: str) -> CallersAndCallees:
    """Weighs each call by the stacks that contain it.

    As in pprof, a call counts once in each stack, and direct recursion is left out.
    """
    names: Numbering[str] = Numbering()
    wanted: i64 = names.number(function)
    encoder = StackEncoder(lambda at: names.packed(names_of(at)))
    own, total = 0, _Total()
    callers: dict[int, _Total] = {}
    callees: dict[int, _Total] = {}
    for index, sample in enumerate(_weighty(profile)):
        stack, weight = encoder.encoded(sample), sample.values[profile.default_type]
        if _number_at(stack, 0) == wanted:
            own += weight
        for depth in range(i64(len(stack)) // NUMBER_BYTES):
            if _number_at(stack, depth) == wanted:
                total.add_once(index, weight)
                for calls, step in ((callers, 1), (callees, -1)):
                    if (other := _number_at(stack, depth + step)) not in (wanted, _NO_FRAME):
                        calls.setdefault(other, _Total()).add_once(index, weight)
    return CallersAndCallees(own, total.weight, _by_name(callers, names), _by_name(callees, names))


def _by_name(calls: dict[int, _Total], names: Numbering[str]) -> Counter[str]:
    return Counter({names.keys[number]: total.weight for number, total in calls.items()})


@mypyc_attr(acyclic=True)
class _NamedStack:
    def __init__(self, numbers: bytes) -> None:
        self.numbers = numbers  # of the names, starting at the tree's root
        self.weight = 0


class CallNode:
    """A node of the call tree. Its children are found only on demand."""

    def __init__(self, name: str, depth: i64, names: list[str]) -> None:
        self.name = name
        self.depth = depth  # the index of its children's names in the stacks
        self.own = 0
        self.total = 0
        self.magnitude = 0  # in a difference, gains and losses may cancel out in the total
        self._names = names
        self._stacks: list[_NamedStack] = []

    @staticmethod
    def root_of(profile: Profile, is_inverted: bool) -> "CallNode":
        names: Numbering[str] = Numbering()
        step = 1 if is_inverted else -1
        encoder = StackEncoder(lambda at: names.packed(names_of(at)[::step]), not is_inverted)
        stacks: dict[bytes, _NamedStack] = {}
        for sample in _weighty(profile):
            new = _NamedStack(encoder.encoded(sample))
            stacks.setdefault(new.numbers, new).weight += sample.values[profile.default_type]
        root = CallNode("", 0, names.keys)
        for stack in stacks.values():
            if stack.weight:
                root._add(stack)
        return root

    def children(self) -> list["CallNode"]:
        children: dict[int, CallNode] = {}
        for stack in self._stacks:
            number: int = _number_at(stack.numbers, self.depth)
            if number != _NO_FRAME:
                child = children.get(number)
                if child is None:
                    name = self._names[number]
                    child = children[number] = CallNode(name, self.depth + 1, self._names)
                child._add(stack)
        return list(children.values())

    def _add(self, stack: _NamedStack) -> None:
        self._stacks.append(stack)
        self.total += stack.weight
        self.magnitude += abs(stack.weight)
        if len(stack.numbers) == self.depth * NUMBER_BYTES:
            self.own += stack.weight
