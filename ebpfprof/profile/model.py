"""A profile as plain data. Stacks share their locations, which compare by identity."""

# Compiled with mypyc.

from collections.abc import Iterator
from typing import Final, NamedTuple

from mypy_extensions import mypyc_attr

from ebpfprof.native import BytesWriter, i64, read_i32_le, write_i32_le
from ebpfprof.profile.losses import Losses
from ebpfprof.profile.stack_tree import EMPTY, StackTree

Labels = tuple[tuple[str, str | int], ...]

# The paths of mappings without a file. Readers of a profile use them to classify frames.
KERNEL_PATH = "[kernel.kallsyms]_stext"
MANAGED_PATHS = (
    *("[python]", "[java]", "[dotnet]", "[node]", "[ruby]"),
    *("[php]", "[perl]", "[lua]", "[erlang]", "[jit]"),
)

NUMBER_BYTES: Final = 4


class ValueType(NamedTuple):
    name: str
    unit: str


class Mapping(NamedTuple):
    path: str
    start: int
    end: int
    file_offset: int
    build_id: str
    is_linked: bool = False  # its addresses are link addresses, so others may overlap it


class Function(NamedTuple):
    name: str
    system_name: str  # as in the symbol table; empty for a generated name
    file: str = ""  # the source file
    start_line: int = 0


@mypyc_attr(acyclic=True)
class Line:
    def __init__(self, function: Function, number: int) -> None:
        self.function = function
        self.number = number  # 0 if unknown


@mypyc_attr(acyclic=True)
class Location:
    def __init__(
        self,
        function: Function,
        mapping: Mapping | None,
        address: int,
        line: int = 0,
        inlined: tuple[Line, ...] = (),
    ) -> None:
        self.function = function  # the function that owns the frame
        self.mapping = mapping
        self.address = address
        self.line = line
        self.inlined = inlined  # innermost first

    def innermost(self) -> Function:
        return self.inlined[0].function if self.inlined else self.function


@mypyc_attr(acyclic=True)
class PackedStack:
    """A stack as indexes into `locations`: `inner`, packed leaf first, then a node of a tree.

    The pprof writer never unpacks it, since that would touch every frame's location.
    """

    def __init__(
        self,
        inner: bytes,
        locations: list[Location],
        tree: StackTree | None = None,
        node: i64 = EMPTY,
    ) -> None:
        self.inner = inner
        self.locations = locations
        self.tree = tree
        self.node = node
        self._unpacked: list[Location] | None = None

    @property
    def numbers(self) -> bytes:
        """Those of all frames. They are not kept, since the tree is much smaller."""
        return self.inner + self.tree.packed(self.node) if self.tree else self.inner

    def leaf(self) -> Location | None:
        if self.inner:
            return self.locations[read_i32_le(self.inner, 0)]
        return self.locations[self.tree.leaf(self.node)] if self.tree and self.node else None

    def unpacked(self) -> list[Location]:
        if self._unpacked is None:
            numbers, locations = self.numbers, self.locations
            positions = range(0, i64(len(numbers)), NUMBER_BYTES)
            self._unpacked = [locations[read_i32_le(numbers, at)] for at in positions]
        return self._unpacked


_NO_FRAMES: Final[list[Location]] = []


def pack(numbers: list[int]) -> bytes:
    packed = BytesWriter()
    for number in numbers:
        write_i32_le(packed, number)
    return packed.getvalue()


@mypyc_attr(acyclic=True)
class Sample:
    def __init__(
        self, stack: list[Location] | PackedStack, values: tuple[int, ...], labels: Labels
    ) -> None:
        self.packed = stack if isinstance(stack, PackedStack) else None
        self._stack = _NO_FRAMES if isinstance(stack, PackedStack) else stack
        self.values = values  # one for each sample type
        self.labels = labels
        self.taken = 1  # how many captured stacks were summed into it

    @property
    def stack(self) -> list[Location]:
        """Leaf first."""
        return self.packed.unpacked() if self.packed else self._stack

    @stack.setter
    def stack(self, stack: list[Location]) -> None:
        self.packed, self._stack = None, stack

    def leaf(self) -> Location | None:
        if self.packed:
            return self.packed.leaf()
        return self._stack[0] if self._stack else None


def label_runs(samples: list[Sample]) -> Iterator[list[Sample]]:
    """Groups adjacent samples with the same labels object, since labels are slow to hash."""
    start = 0
    for end in range(1, len(samples) + 1):
        if end == len(samples) or samples[end].labels is not samples[start].labels:
            yield samples[start:end]
            start = end


class Profile(NamedTuple):
    sample_types: tuple[ValueType, ...]
    default_type: int  # an index into the above
    period_type: ValueType
    period: int
    time_ns: int
    duration_ns: int
    mappings: list[Mapping]  # the main program's first
    samples: list[Sample]
    comments: tuple[str, ...] = ()  # see conventions.py
    losses: Losses = Losses()
