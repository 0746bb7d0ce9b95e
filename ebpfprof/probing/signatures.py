"""The types of a traced function's arguments or result, as the user gives them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof.arch.descriptor import Arch
from ebpfprof.probing.globs import Globs
from ebpfprof.probing.recipes import Value, argument

if TYPE_CHECKING:  # --help has no time for it
    from ebpfprof.probing.functions import Function

TYPES = ("int", "uint", "long", "ulong", "hex", "str", "_")
MAX_ARGUMENTS = 6

_SYNONYMS = {"ptr": "hex", "string": "str"}
_MAX_GO_REGISTERS = 7  # what a recipe has room for, beside all else


class Signature(NamedTuple):
    glob: str
    types: tuple[str, ...]


def parse(text: str, most: int) -> Signature:
    """`[GLOB=]TYPE,...`"""
    glob, _, listed = text.rpartition("=")
    types = tuple(_SYNONYMS.get(word, word) for word in listed.lower().replace(",", " ").split())
    if not types or not set(types) <= set(TYPES):
        raise ValueError(f"{text!r} names no types: write [FUNCTION=]TYPE with {', '.join(TYPES)}")
    if len(types) > most:
        raise ValueError(f"{text!r} has too many types: give at most {most}")
    return Signature(glob.strip() or "*", types)


def types_of(function: "Function", signatures: Sequence[Signature]) -> tuple[str, ...]:
    """The last that fits holds."""
    for glob, types in reversed(signatures):
        if any(map(Globs([glob]).match, (function.name, *function.aliases))):
            return types
    return ()


def argument_values(arch: Arch, types: tuple[str, ...], is_go: bool) -> list[Value]:
    """A string of Go's takes two, the second for its length."""
    if not is_go:
        return [argument(arch, n)._replace(is_string=t == "str") for n, t in enumerate(types)]
    are_strings = [flag for t in types for flag in ((True, False) if t == "str" else (False,))]
    registers = arch.calling.go_arguments[:_MAX_GO_REGISTERS]
    return [Value(r, is_string=flag) for r, flag in zip(registers, are_strings, strict=False)]


def result_values(arch: Arch, is_string: bool, is_go: bool) -> list[Value]:
    if is_go:
        return argument_values(arch, ("str" if is_string else "long",), is_go)
    return [Value(arch.calling.result, is_string=is_string)]
