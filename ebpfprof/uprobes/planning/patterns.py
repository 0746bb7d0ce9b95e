"""What the user writes to choose functions: `[LIBRARY:]GLOB`."""

import re
from fnmatch import fnmatchcase
from os.path import basename, realpath
from typing import NamedTuple

# Any other lone colon is part of a name: `f[abi:cxx11]`, or Go's `type:.eq.T` and `go:buildid`.
_LIBRARY = re.compile(r"(?!type:\.)((?:[^:\[<(]|\[[^:\]]*\])*):(?!:)(.*)", re.DOTALL)
_VERSION = re.compile(r"(-\d[\d.]*)?\.so(\.\w+)*$|(?<=\d)(\.\d+)+$")
# As in `parse(int) const`, `work (a.c)` or `run(int) (b.cc:12)`.
_ADDITION = re.compile(
    r"(?<=[^ .(]) ?\((?!anonymous namespace\)|\*\w)(?=.*\)( const| volatile| ?&&?)*$)"
)


class Pattern(NamedTuple):
    text: str
    library: str  # empty for any file
    glob: str

    def stems(self) -> list[str]:
        """What the name may be, if the glob is one with the addition that tells it from others."""
        return [self.glob[: match.start()] for match in _ADDITION.finditer(self.glob)]

    def admits(self, path: str) -> bool:
        """`c`, `libc`, `libc.so` and `libc.so.6` all admit libc.so.6, and none admits libcrypto."""
        if not self.library:
            return True
        path = path.removesuffix(" (deleted)")
        if "/" in self.library:
            # Mappings go by the file's real path, and /lib is often a link.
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


def parse(text: str) -> Pattern:
    match = _LIBRARY.fullmatch(text)
    library, glob = match.groups() if match else ("", text)
    if match and not library:
        raise ValueError(f"{text!r} has no library before its colon: name one, or drop the colon")
    if not glob:
        raise ValueError(f"{text!r} names no function: give a name or a glob, as in '{text}*'")
    return Pattern(text, library, glob)
