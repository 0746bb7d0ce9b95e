"""Demangles the D language's symbols to qualified names, with template arguments."""

import re
from collections.abc import Callable

_MAX_DEPTH = 128
_MAX_STEPS = 20_000  # a back reference can double the work

_BASIC_TYPES = dict(
    zip(
        [*"vghstiklmfdeopjqrcbauwn", "zi", "zk", "Nn"],
        """void byte ubyte short ushort int uint long ulong float double real ifloat idouble ireal
        cfloat cdouble creal bool char wchar dchar typeof(null) cent ucent noreturn""".split(),  # noqa: SIM905
        strict=True,
    )
)
_WRAPPED_TYPES = {
    "x": "const({})",
    "y": "immutable({})",
    "O": "shared({})",
    "Ng": "inout({})",
    "Nh": "__vector({})",
    "A": "{}[]",
}
_SPECIAL_NAMES = {"__ctor": "this", "__dtor": "~this", "__postblit": "this(this)"}

_NUMBER = re.compile(r"[0-9]{1,20}")
_BACK_REFERENCE = re.compile(r"Q([A-Z]{0,3}[a-z])")
_TEMPLATE = re.compile(r"([0-9]*)__[TU](?=[0-9Q])")
_TYPE_CODE = re.compile(r"[zN]?.")
_MODIFIERS = r"(?:[xyO]|Ng)*"
_FUNCTION = re.compile(rf"(?:M?{_MODIFIERS})[FUWRY](?:N[a-fijlm])*")
_STORAGE = re.compile(r"(?:[MIJKL]|Nk)*")
_FLOAT = re.compile(r"NAN|N?INF|N?[0-9A-F]+PN?[0-9]+")


class _MalformedError(Exception):
    pass


def demangle_d(symbol: str) -> str:
    """Returns the symbol itself if it is malformed."""
    if symbol == "_Dmain":
        return "D main"
    mangled, dot, variant = symbol.partition(".")
    parser = _Parser(mangled)
    try:
        name = parser.symbol()
    except _MalformedError:
        return symbol
    return name + dot + variant if name and parser.at == len(mangled) else symbol


class _Parser:
    def __init__(self, text: str) -> None:
        self.at = 0
        self._text = text
        self._depth = 0
        self._steps = 0

    def symbol(self) -> str:
        self._expect(self._take("_D"))
        name = self._qualified_name(may_end_in_function=True)
        if not self._take("Z"):
            self._take("M")
            self._type()
        return name

    def _qualified_name(self, may_end_in_function: bool = False) -> str:
        parts = []
        while self._is_at_name():
            if not self._take("0"):  # an anonymous scope
                parts.append(self._nested(self._name))
            # In a list of types, what looks like a function's parameters may be the next type.
            start = self.at
            try:
                if self._match(_FUNCTION):
                    self._parameters()
                    self._expect(may_end_in_function or self._is_at_name())
            except _MalformedError:
                self.at = start
        self._expect(bool(parts))
        return ".".join([part for part in parts if not re.fullmatch(r"__S\d+", part)])

    def _is_at_name(self) -> bool:
        at = self.at
        if reference := _BACK_REFERENCE.match(self._text, at):
            at -= _distance(reference[1])
        return at >= 0 and bool(_NUMBER.match(self._text, at) or _TEMPLATE.match(self._text, at))

    def _name(self) -> str:
        if self._text.startswith("Q", self.at):
            return self._referenced(self._name)
        if self._match(_TEMPLATE):
            name, arguments = self._nested(self._name), []
            while not self._take("Z"):
                arguments.append(self._nested(self._template_argument))
            return f"{name}!({', '.join(arguments)})"
        name = self._characters(self._number())
        return _SPECIAL_NAMES.get(name, name)

    def _template_argument(self) -> str:
        self._take("H")
        if self._take("T"):
            return self._type()
        if self._take("V"):
            return self._value(self._type())
        if self._take("X"):
            return self._characters(self._number())
        self._expect(self._take("S"))
        return self.symbol() if self._text.startswith("_D", self.at) else self._qualified_name()

    def _type(self) -> str:
        return self._nested(self._any_type)

    def _any_type(self) -> str:
        if self._text.startswith("Q", self.at):
            return self._referenced(self._type)
        if self._text[self.at : self.at + 1] in "FUWRY" and self._match(_FUNCTION):
            parameters = self._parameters()
            return f"{self._type()} function({parameters})"
        code = self._required(_TYPE_CODE)
        if code in _BASIC_TYPES:
            return _BASIC_TYPES[code]
        if code in _WRAPPED_TYPES:
            return _WRAPPED_TYPES[code].format(self._type())
        if code in "CSETI":
            return self._qualified_name()
        if code in "GH":
            index = self._number() if code == "G" else self._type()
            return f"{self._type()}[{index}]"
        if code == "B":
            return f"Tuple!({', '.join([self._type() for _ in range(self._number())])})"
        self._expect(code in "PD")
        if code == "D":
            self._match(re.compile(_MODIFIERS))
            return " delegate(".join(self._type().rsplit(" function(", 1))
        is_function = self._text[self.at : self.at + 1] in "FUWRY"
        return self._type() + ("" if is_function else "*")

    def _parameters(self) -> str:
        types = []
        while not (self._take("Z") or self._take("X") or self._take("Y")):
            self._match(_STORAGE)
            types.append(self._type())
        return ", ".join(types)

    def _value(self, of_type: str = "") -> str:
        code = self._characters(1)
        if code == "n":
            return "null"
        if code in "iN":
            number = self._number()
            sign = "-" if code == "N" else ""
            return str(bool(number)).lower() if of_type == "bool" else f"{sign}{number}"
        if code in "ec":
            real = self._required(_FLOAT)
            return f"{real}+{self._required(_FLOAT)}i" if code == "c" and self._take("c") else real
        if code in "awd":
            size = self._number()
            self._expect(self._take("_"))
            digits = self._characters(2 * size)
            self._expect(re.fullmatch(r"[0-9a-fA-F]*", digits) is not None)
            return f'"{repr(bytes.fromhex(digits))[2:-1]}"'
        if code == "f":
            return self.symbol()
        self._expect(code in "AS")
        is_map = code == "A" and re.search(r"\[[^][]*[^]0-9[]\]$", of_type) is not None
        count = self._number() * (2 if is_map else 1)
        items = ", ".join([self._nested(self._value) for _ in range(count)])
        return f"[{items}]" if code == "A" else f"{of_type}({items})"

    def _referenced(self, parse: Callable[[], str]) -> str:
        start = self.at
        target = start - _distance(self._required(_BACK_REFERENCE)[1:])
        self._expect(0 <= target < start)
        end, self.at = self.at, target
        text = self._nested(parse)
        self.at = end
        return text

    def _nested(self, parse: Callable[[], str]) -> str:
        self._steps += 1
        self._expect(self._depth < _MAX_DEPTH and self._steps < _MAX_STEPS)
        self._depth += 1
        try:
            return parse()
        finally:
            self._depth -= 1

    def _number(self) -> int:
        return int(self._required(_NUMBER))

    def _characters(self, count: int) -> str:
        self._expect(self.at + count <= len(self._text))
        self._steps += count // 8
        self.at += count
        return self._text[self.at - count : self.at]

    def _take(self, prefix: str) -> bool:
        is_there = self._text.startswith(prefix, self.at)
        self.at += len(prefix) if is_there else 0
        return is_there

    def _match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self.at)
        self.at = match.end() if match else self.at
        return match[0] if match else ""

    def _required(self, pattern: re.Pattern[str]) -> str:
        text = self._match(pattern)
        self._expect(bool(text))
        return text

    def _expect(self, condition: bool) -> None:
        if not condition:
            raise _MalformedError


def _distance(letters: str) -> int:
    """In base 26. Only the last digit is in lower case."""
    distance = 0
    for letter in letters.lower():
        distance = 26 * distance + ord(letter) - ord("a")
    return distance
