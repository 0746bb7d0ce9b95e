"""Demangles C++, Rust, D and OCaml symbols to names without parameters, return types or hashes."""

# Compiled with mypyc.

import re
import time
from collections.abc import Iterable
from contextlib import closing

_MAX_SYMBOL_LENGTH = 4096
_SYMBOLS_PER_CLOCK_READ = 64

_GCC_SPELLINGS = {
    "long long unsigned int": "unsigned long long",
    "long unsigned int": "unsigned long",
    "short unsigned int": "unsigned short",
    "long int": "long",
    "short int": "short",
}
_GCC_SPELLING = rf"\b(?:{'|'.join(_GCC_SPELLINGS)})\b|(?<=>) (?=>)"


def demangle(symbol: str) -> str:
    return demangle_all([symbol])[symbol]


def demangle_all(symbols: Iterable[str]) -> dict[str, str]:
    """Once a limit on time or total length is reached, the longest symbols stay mangled."""
    names = {symbol: symbol for symbol in symbols}
    names.update(demangled_only(names))
    return names


def demangled_only(symbols: Iterable[str]) -> dict[str, str]:
    """Omits the symbols that are not mangled, and those that a limit has left mangled."""
    return _decoded(symbols, wants_parameters=False)


def parameters_of(symbols: Iterable[str]) -> dict[str, str]:
    """The parameter lists of C++ functions, such as `(int) const`."""
    return _decoded([each for each in symbols if each.startswith("_Z")], wants_parameters=True)


def _decoded(symbols: Iterable[str], wants_parameters: bool) -> dict[str, str]:
    names: dict[str, str] = {}
    mangled = sorted([symbol for symbol in symbols if may_demangle(symbol)])
    mangled.sort(key=len)
    if not mangled:
        return names
    from ebpfprof.symbolize import manglings  # noqa: PLC0415 - C programs do not need it

    bytes_left, deadline = manglings.MAX_TOTAL_LENGTH, time.process_time() + manglings.MAX_SECONDS
    with closing(manglings.demangled(mangled, wants_parameters)) as pairs:
        for symbol, name in pairs:
            bytes_left -= len(name)
            is_late = len(names) % _SYMBOLS_PER_CLOCK_READ == 0 and time.process_time() > deadline
            if bytes_left < 0 or is_late:
                break
            names[symbol] = name
    return names


def spell_as_demangled(name: str) -> str:
    """Rewrites GCC's spelling of template arguments in DWARF to the demangler's."""
    if "<" not in name:
        return name
    return re.sub(_GCC_SPELLING, lambda match: _GCC_SPELLINGS.get(match[0], ""), name)


def may_demangle(symbol: str) -> bool:
    if symbol.startswith("caml"):  # the functions of its runtime start with "caml_"
        is_mangled = symbol[4:5].isupper()
    elif symbol.startswith("_D"):
        is_mangled = symbol[2:3].isdigit() or symbol == "_Dmain"
    else:
        is_mangled = symbol.startswith(("_Z", "_R"))
    return is_mangled and len(symbol) <= _MAX_SYMBOL_LENGTH
