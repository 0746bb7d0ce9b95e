"""The types of a traced function's arguments or result, as the user gives them."""

from collections.abc import Sequence
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch
from ebpfprof.uprobes.planning.globs import Globs
from ebpfprof.uprobes.planning.recipes import Value, argument

TYPES = ("int", "uint", "long", "ulong", "hex", "str", "_")
MAX_ARGUMENTS = 6

_SYNONYMS = {"ptr": "hex", "string": "str"}
_MAX_GO_REGISTERS = 7  # what a recipe has room for, beside all else


class Signature(NamedTuple):
    glob: str
    types: tuple[str, ...]


class Argument(NamedTuple):
    """With neither a value nor a constant, it is unknown."""

    value: Value | None = None
    constant: int | None = None
    size: int = 0  # as declared, if less than a word
    is_signed: bool = False
    length: Value | None = None  # of a Go string


def parse(text: str, most: int) -> Signature:
    """`[GLOB=]TYPE,...`"""
    glob, _, listed = text.rpartition("=")
    types = tuple(_SYNONYMS.get(word, word) for word in listed.lower().replace(",", " ").split())
    if not types or not set(types) <= set(TYPES):
        raise ValueError(f"{text!r} names no types: write [FUNCTION=]TYPE with {', '.join(TYPES)}")
    if len(types) > most:
        raise ValueError(f"{text!r} has too many types: give at most {most}")
    return Signature(glob.strip() or "*", types)


def types_of(names: Sequence[str], signatures: Sequence[Signature]) -> tuple[str, ...]:
    """The last that fits holds."""
    for glob, types in reversed(signatures):
        if any(map(Globs([glob]).match, names)):
            return types
    return ()


def by_abi(arch: Arch, types: tuple[str, ...], is_go: bool) -> list[Argument]:
    if not is_go:
        return [Argument(argument(arch, position)) for position in range(len(types))]
    found, registers = [], [*map(Value, arch.calling.go_arguments[:_MAX_GO_REGISTERS])]
    for name in types:
        if len(registers) < 1 + (name == "str"):
            break
        value = registers.pop(0)
        found.append(Argument(value, length=registers.pop(0) if name == "str" else None))
    return found


def result_values(arch: Arch, is_string: bool, is_go: bool) -> list[Value]:
    """A string of Go's takes two, the second for its length."""
    registers = arch.calling.go_arguments[: 1 + is_string] if is_go else (arch.calling.result,)
    return [Value(r, is_string=is_string and n == 0) for n, r in enumerate(registers)]
