"""Makes the C that mypyc writes for one module independent of edits to other modules.

ccache would recompile every module after most edits, for two reasons. mypyc numbers the literals
of all modules in one array, and it declares everything in two headers that every module includes.
mypyc's `separate` mode has neither problem, but it generates slower code than the wheel has.
"""

import re
import struct
from collections import defaultdict
from pathlib import Path

_LITERAL = re.compile(r"\bCPyStatics\[(\d+)\]")
# Each name that mypyc derives from our code has this form. A tuple's name encodes its layout.
_GENERATED_NAME = re.compile(r"\b\w*___\w*")
_DECLARATION = re.compile(r"^typedef struct.*?^}.*?$|^[^\n]+", re.MULTILINE | re.DOTALL)


def link_literals_by_name(sources: list[Path], script: Path) -> None:
    """Replaces indexes into the array by symbols, and writes a linker script that defines those."""
    script.write_text("".join(line for source in sources for line in _name_literals(source)))


def _name_literals(source: Path) -> list[str]:
    symbols: dict[int, str] = {}

    def symbol(match: re.Match[str]) -> str:
        return symbols.setdefault(int(match[1]), f"{source.stem}_literal_{len(symbols)}")

    text = _LITERAL.sub(symbol, source.read_text("utf-8"))
    hidden = '__attribute__((visibility("hidden")))'
    declarations = "".join(
        f"extern struct _object *{name} {hidden};\n" for name in symbols.values()
    )
    source.write_text(declarations + text, "utf-8")
    size = struct.calcsize("P")
    return [f"HIDDEN({name} = CPyStatics + {index * size});\n" for index, name in symbols.items()]


class Declarations:
    """The declarations in mypyc's headers, by the generated names that occur in them."""

    def __init__(self, headers: list[Path]) -> None:
        self._by_name: dict[str, set[str]] = defaultdict(set)
        for header in headers:
            for declaration in _DECLARATION.findall(header.read_text("utf-8")):
                for name in _GENERATED_NAME.findall(declaration):
                    self._by_name[name].add(declaration)

    def used_by(self, code: str) -> list[str]:
        names = set(_GENERATED_NAME.findall(code))
        return sorted({text for name in names for text in self._by_name.get(name, ())})
