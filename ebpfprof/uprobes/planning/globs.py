"""Globs over function names."""

import re
from collections.abc import Sequence
from fnmatch import translate
from heapq import nlargest

# What a demangled name may hold although its symbol does not spell it out.
_DEMANGLERS_WORDS = """
    std allocator basic_string basic_istream basic_ostream basic_iostream char_traits string
    istream ostream iostream operator new delete co_await anonymous namespace lambda unnamed abi
    non virtual covariant return thunk transaction clone thread local initialization wrapper
    routine function for block invocation void bool signed unsigned char short int long float
    double wchar_t nullptr_t decltype auto __int __float _Float decimal half complex imaginary
    vector const volatile restrict true false ull noexcept throw sizeof alignof typeid typename
    template requires static_cast dynamic_cast const_cast reinterpret_cast literal this closure
    shim vtable dyn mut str usize isize unsafe extern
""".replace("\n", " ")
# With the wildcards next to it, by which it may be part of a longer one.
_WORD = re.compile(r"(?:(?<=([*?]))|)([A-Za-z_]{3,})(?=([*?])|)")
_CHARACTER_CLASS = re.compile(r"\[.*\]")
_COST_OF_A_LETTER = 0.03  # a long name holds many pairs by chance


class Globs:
    def __init__(self, globs: Sequence[str]) -> None:
        self._literals = frozenset(globs)
        self._pattern = re.compile("|".join(map(_expression, globs)) or "(?!)")
        self.clues = [_clue(glob) for glob in globs]
        self.words = [_word(glob) for glob in globs]
        self._any_clue = re.compile("|".join(self.clues))

    def match(self, name: str) -> bool:
        return name in self._literals or self._pattern.match(name) is not None

    def may_match_demangled(self, symbol: str) -> bool:
        """Spares demangling nearly all of a large program."""
        return symbol.startswith(("_Z", "_R")) and self._any_clue.search(symbol) is not None


def _expression(glob: str) -> str:
    """Go's `(*T)` and C++'s `[]` and `[abi:tag]` mean themselves, also next to a wildcard."""
    literal = re.sub(r"\[(?=\]|abi:|\.\.\.\])|(?<=\.\()\*(?=\w)", r"[\g<0>]", glob)
    return translate(literal)


def _clue(glob: str) -> str:
    """A word that the symbol of every match must hold; perhaps the empty one."""
    clues = [
        word
        for left, word, right in _WORD.findall(_CHARACTER_CLASS.sub("?", glob))
        if f"{'' if left else ' '}{word}{'' if right else ' '}" not in _DEMANGLERS_WORDS
    ]
    return max(clues, key=len, default="")


def _word(glob: str) -> tuple[str, bool, bool]:
    """Part of an identifier that every match has in its source, and whether it starts and ends it.

    A template's arguments and an operator may be spelled in other ways.
    """
    plain = re.split(r"[<\[({']|\boperator\b", glob)[0]
    words = [
        (match[0], glob[: match.start()][-1:] not in ("*", "?"), glob[match.end() :][:1] in "<:.")
        for match in re.finditer(r"\w+", plain)
    ]
    return max(reversed(words), key=lambda word: len(word[0]), default=("", False, False))


def most_alike(glob: str, symbols: list[str], count: int) -> list[str]:
    """Those that share the most pairs of letters with it. That works on mangled names too."""
    words = re.findall(r"\w+", glob.lower())
    pairs = {word[at : at + 2] for word in words for at in range(len(word) - 1)}

    def likeness(symbol: str) -> float:
        return sum(map(symbol.lower().__contains__, pairs)) - len(symbol) * _COST_OF_A_LETTER

    return nlargest(count, symbols, key=likeness)
