"""A profile as plain data. Stacks share their locations, which compare by identity."""

from typing import NamedTuple

from mypy_extensions import mypyc_attr

Labels = tuple[tuple[str, str | int], ...]

# The paths of mappings that stand for no file, by which any reader can tell kinds of frames.
KERNEL_PATH = "[kernel.kallsyms]_stext"
MANAGED_PATHS = ("[python]", "[java]", "[dotnet]", "[node]", "[jit]")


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
    system_name: str  # as in the symbol table; empty where we made the name up
    file: str = ""  # that its lines are in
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
        self.function = function  # the one that has the frame
        self.mapping = mapping
        self.address = address
        self.line = line
        self.inlined = inlined  # innermost first

    def innermost(self) -> Function:
        return self.inlined[0].function if self.inlined else self.function


@mypyc_attr(acyclic=True)
class Sample:
    def __init__(self, stack: list[Location], values: tuple[int, ...], labels: Labels) -> None:
        self.stack = stack  # leaf first
        self.values = values  # one for each sample type
        self.labels = labels
        self.taken = 1  # how many captured stacks it stands for


class Profile(NamedTuple):
    sample_types: tuple[ValueType, ...]
    default_type: int  # an index into the above
    period_type: ValueType
    period: int
    time_ns: int
    duration_ns: int
    mappings: list[Mapping]  # the main program's first
    samples: list[Sample]
