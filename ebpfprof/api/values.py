"""What the API returns. They are no tuples, so that fields can be added."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ebpfprof.profile.model import Line


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    """A function that was running. Text that is not known is empty, and a number 0."""

    function: str
    file: str
    """The source file."""
    line: int
    binary: str
    """The program or library."""
    address: int
    """Within the instruction, as the binary is linked: what addr2line takes."""
    is_inlined: bool
    """If so, into the next frame."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stack:
    """A stack of a profile, and what it weighs."""

    frames: tuple[Frame, ...]
    """Innermost first."""
    weight: int
    labels: Mapping[str, str | int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Hotspot:
    """What a function weighs, by itself and with all that it calls."""

    function: str
    self_weight: int
    total_weight: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Backtrace:
    """What `Unwinder.unwind` has found."""

    frames: tuple[Frame, ...]
    """Innermost first."""
    ending: str
    """`complete`, or the name of the reason why the walk got no further."""
    explanation: str
    """That reason in words; empty for a complete one."""

    @property
    def is_complete(self) -> bool:
        return self.ending == "complete"


def frames_of(lines: Iterable[Line], binary: str, address: int) -> tuple[Frame, ...]:
    """Takes all those of one address, innermost first."""
    lines = list(lines)
    return tuple(
        Frame(
            function=line.function.name,
            file=line.function.file,
            line=line.number,
            binary=binary,
            address=address,
            is_inlined=depth < len(lines),
        )
        for depth, line in enumerate(lines, 1)
    )
