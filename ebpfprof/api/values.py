"""The values that the API takes and returns. Results are not tuples, so fields can be added."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ebpfprof.profile.model import Line


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    """One frame of a stack. An unknown field is an empty string or 0."""

    function: str
    file: str
    """The source file."""
    line: int
    binary: str
    """The program or library."""
    address: int
    """A link-time address within the instruction, as addr2line takes it."""
    is_inlined: bool
    """Whether the function was inlined into the next frame."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stack:
    """A stack of a profile, with its weight."""

    frames: tuple[Frame, ...]
    """Innermost first."""
    weight: int
    labels: Mapping[str, str | int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Hotspot:
    """A function's weight, by itself and with its callees."""

    function: str
    self_weight: int
    total_weight: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Backtrace:
    """The result of `Unwinder.unwind`."""

    frames: tuple[Frame, ...]
    """Innermost first."""
    ending: str
    """`complete`, or the name of the reason why unwinding stopped."""
    explanation: str
    """That reason as a sentence; empty for a complete stack."""

    @property
    def is_complete(self) -> bool:
        return self.ending == "complete"


def frames_of(lines: Iterable[Line], binary: str, address: int) -> tuple[Frame, ...]:
    """`lines` are those of one address, innermost first."""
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


def paths_of(given: Sequence[str | os.PathLike[str]] | os.PathLike[str]) -> list[str]:
    """Also accepts a single path, since type checkers accept a str as a sequence of str."""
    return [
        os.fspath(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
