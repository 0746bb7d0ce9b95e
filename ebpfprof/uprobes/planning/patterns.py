"""Matching function names: `[LIBRARY:]GLOB` patterns, compilers' clones, and argument types."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase, translate
from heapq import nlargest
from os.path import basename, realpath
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch
from ebpfprof.symbolize.demangle import may_demangle
from ebpfprof.uprobes.specs import FetchArg, argument

# Words that a demangled name can contain although its symbol does not.
_DEMANGLER_WORDS = """
    std allocator basic_string basic_istream basic_ostream basic_iostream char_traits string
    istream ostream iostream operator new delete co_await anonymous namespace lambda unnamed abi
    non virtual covariant return thunk transaction clone thread local initialization wrapper
    routine function for block invocation void bool signed unsigned char short int long float
    double wchar_t nullptr_t decltype auto __int __float _Float decimal half complex imaginary
    vector const volatile restrict true false ull noexcept throw sizeof alignof typeid typename
    template requires static_cast dynamic_cast const_cast reinterpret_cast literal this closure
    shim vtable dyn mut str usize isize unsafe extern
""".replace("\n", " ")
# A word and its adjacent wildcards, which let it be part of a longer word.
_WORD = re.compile(r"(?:(?<=([*?]))|)([A-Za-z_]{3,})(?=([*?])|)")
_CHARACTER_CLASS = re.compile(r"\[.*\]")
_LENGTH_PENALTY = 0.03  # per character, since a long name contains many pairs by chance

_CHANGED = "constprop|isra|part|clone|specialized|argprom|argelim"
_RENAMED = "lto_priv|llvm|__uniq"
_CLONE = re.compile(
    rf"(.+?)(?:\.(?:{_CHANGED}|{_RENAMED})\.\d+|\.argprom|\.argelim|\.specialized)+"
)
_CHANGE = re.compile(rf"\.({_CHANGED})\b")

# Any other lone colon is part of a name: `f[abi:cxx11]`, or Go's `type:.eq.T` and `go:buildid`.
_LIBRARY = re.compile(r"(?!type:\.)((?:[^:\[<(]|\[[^:\]]*\])*):(?!:)(.*)", re.DOTALL)
_VERSION = re.compile(r"(-\d[\d.]*)?\.so(\.\w+)*$|(?<=\d)(\.\d+)+$")
# As in `parse(int) const`, `work (a.c)` or `run(int) (b.cc:12)`.
_QUALIFIER = re.compile(
    r"(?<=[^ .(]) ?\((?!anonymous namespace\)|\*\w)(?=.*\)( const| volatile| ?&&?)*$)"
)

VALUE_TYPES = ("int", "uint", "long", "ulong", "hex", "str", "_")
MAX_ARGUMENTS = 6

_SYNONYMS = {"ptr": "hex", "string": "str"}
_MAX_GO_REGISTERS = 7  # what a spec has room for, besides its other values


class NamePart(NamedTuple):
    """Text that the function's name, or the name of an enclosing scope, must contain."""

    text: str
    is_prefix: bool
    is_suffix: bool


class Globs:
    def __init__(self, globs: Sequence[str]) -> None:
        self._literals = frozenset(globs)
        self._pattern = re.compile("|".join(map(_expression, globs)) or "(?!)")
        self.required_words = [_required_word(glob) for glob in globs]
        self.name_parts = [NamePart(*_name_part(glob)) for glob in globs]
        self._any_required_word = re.compile("|".join(self.required_words))

    def match(self, name: str) -> bool:
        return name in self._literals or self._pattern.match(name) is not None

    def may_match_demangled(self, symbol: str) -> bool:
        """A quick test that avoids demangling most symbols of a large program."""
        return may_demangle(symbol) and self._any_required_word.search(symbol) is not None


def _expression(glob: str) -> str:
    """Go's `(*T)` and C++'s `[]` and `[abi:tag]` are literal, even next to a wildcard."""
    literal = re.sub(r"\[(?=\]|abi:|\.\.\.\])|(?<=\.\()\*(?=\w)", r"[\g<0>]", glob)
    return translate(literal)


def _required_word(glob: str) -> str:
    """A word that the symbol of every match contains. It may be empty."""
    words = [
        word
        for left, word, right in _WORD.findall(_CHARACTER_CLASS.sub("?", glob))
        if f"{'' if left else ' '}{word}{'' if right else ' '}" not in _DEMANGLER_WORDS
    ]
    return max(words, key=len, default="")


def _name_part(glob: str) -> tuple[str, bool, bool]:
    """Part of an identifier in every match's source name, and whether it is a prefix and a suffix.

    Template arguments and operators are skipped, since their spelling varies.
    """
    plain = re.split(r"[<\[({']|\boperator\b", glob)[0]
    words = [
        (match[0], glob[: match.start()][-1:] not in ("*", "?"), glob[match.end() :][:1] in "<:.")
        for match in re.finditer(r"\w+", plain)
    ]
    return max(reversed(words), key=lambda word: len(word[0]), default=("", False, False))


def most_alike(glob: str, symbols: list[str], count: int) -> list[str]:
    """The symbols that share the most letter pairs with the glob. This works on mangled names."""
    words = re.findall(r"\w+", glob.lower())
    pairs = {word[at : at + 2] for word in words for at in range(len(word) - 1)}

    def similarity(symbol: str) -> float:
        return sum(map(symbol.lower().__contains__, pairs)) - len(symbol) * _LENGTH_PENALTY

    return nlargest(count, symbols, key=similarity)


def uncloned_name(name: str) -> str:
    match = _CLONE.fullmatch(name) if "." in name else None
    return match[1] if match else name


def clone_changes(name: str) -> set[str]:
    """The transformations of a clone that may have changed its arguments, such as `isra`."""
    return set(_CHANGE.findall(name[len(uncloned_name(name)) :]))


class FunctionPattern(NamedTuple):
    text: str
    library: str  # empty for any file
    glob: str

    def stems(self) -> list[str]:
        """The possible plain names, if the glob ends in a qualifier such as `(int)`."""
        return [self.glob[: match.start()] for match in _QUALIFIER.finditer(self.glob)]

    def admits(self, path: str) -> bool:
        """`c`, `libc`, `libc.so` and `libc.so.6` all admit libc.so.6, and none admits libcrypto."""
        if not self.library:
            return True
        path = path.removesuffix(" (deleted)")
        if "/" in self.library:
            # Mappings have the file's real path, and /lib is often a link.
            return path in (self.library, realpath(self.library)) or fnmatchcase(path, self.library)
        return any(
            name == self.library or fnmatchcase(name, self.library)
            for name in _short_names(basename(path))
        )


def _short_names(name: str) -> set[str]:
    stem = _VERSION.sub("", name)
    names = {name, stem, name.partition(".")[0]}
    if ".so" in name:
        names |= {f"{stem}.so", *(each.removeprefix("lib") for each in names)}
        names |= {name[: dot.start()] for dot in re.finditer(r"\.", name)}
    if name.startswith("ld-musl-"):  # musl's loader is its C library too
        names |= {"c", "libc"}
    return names


def parse_pattern(text: str) -> FunctionPattern:
    match = _LIBRARY.fullmatch(text)
    library, glob = match.groups() if match else ("", text)
    if match and not library:
        raise ValueError(f"{text!r} has no library before its colon: name one, or drop the colon")
    if not glob:
        raise ValueError(f"{text!r} names no function: give a name or a glob, as in '{text}*'")
    return FunctionPattern(text, library, glob)


class Signature(NamedTuple):
    """The types of a function's arguments or result, as given by the user."""

    glob: str
    types: tuple[str, ...]


class Argument(NamedTuple):
    """With neither a value nor a constant, it is unknown."""

    value: FetchArg | None = None
    constant: int | None = None
    size: int = 0  # as declared, if less than a word
    is_signed: bool = False
    length: FetchArg | None = None  # of a Go string


def parse_signature(text: str, most: int) -> Signature:
    """`[GLOB=]TYPE,...`"""
    glob, _, listed = text.rpartition("=")
    types = tuple(_SYNONYMS.get(word, word) for word in listed.lower().replace(",", " ").split())
    if not types or not set(types) <= set(VALUE_TYPES):
        raise ValueError(
            f"{text!r} names no types: write [FUNCTION=]TYPE with {', '.join(VALUE_TYPES)}"
        )
    if len(types) > most:
        raise ValueError(f"{text!r} has too many types: give at most {most}")
    return Signature(glob.strip() or "*", types)


def types_of(names: Sequence[str], signatures: Sequence[Signature]) -> tuple[str, ...]:
    """The types of the last signature that matches."""
    for glob, types in reversed(signatures):
        if any(map(Globs([glob]).match, names)):
            return types
    return ()


def by_abi(arch: Arch, types: tuple[str, ...], is_go: bool) -> list[Argument]:
    if not is_go:
        return [Argument(argument(arch, position)) for position in range(len(types))]
    found, registers = [], [*map(FetchArg, arch.calling.go_arguments[:_MAX_GO_REGISTERS])]
    for name in types:
        if len(registers) < 1 + (name == "str"):
            break
        value = registers.pop(0)
        found.append(Argument(value, length=registers.pop(0) if name == "str" else None))
    return found


def result_values(arch: Arch, is_string: bool, is_go: bool) -> list[FetchArg]:
    """A Go string takes two values: its pointer and its length."""
    registers = arch.calling.go_arguments[: 1 + is_string] if is_go else (arch.calling.result,)
    return [FetchArg(r, is_string=is_string and n == 0) for n, r in enumerate(registers)]
