"""Caches the sites of listed frames."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.int_map import IntMap
from ebpfprof.native import i64
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.listing.reader import Code
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import Site

UNNAMED: Final = Function("[unknown]", "")
HIDDEN: Final = Site(-1, None, 0, Rule(""))  # for a listed frame that is not shown

# At either limit the cache is emptied, and code that still runs is read again.
_MAX_SITES: Final = 1 << 17
_MAX_CODE_BYTES: Final = 16 << 20
_BYTES_PER_CODE: Final = 400  # besides its tables


class NameCache:
    """All processes that map one file share it, since their hashes have different salts."""

    def __init__(self, method: str, path: str) -> None:
        self.sites: IntMap[Site] = IntMap()  # by the sum of hash and position
        self.codes: dict[int, Code] = {}  # by hash
        self.failures: dict[int, int] = {}  # how often a hash's copies have given no code
        self._path = path
        self._rule = Rule(method)
        self._code_bytes = 0
        self._by_lines: dict[tuple[Line, ...], Site] = {}

    def add_code(self, code_hash: int, code: Code) -> None:
        self._make_room(_BYTES_PER_CODE + code.footprint)
        self.codes[code_hash] = code

    def add_failure(self, code_hash: int) -> None:
        self._make_room(_BYTES_PER_CODE)
        self.failures[code_hash] = self.failures.get(code_hash, 0) + 1

    def add_site(self, key: i64, lines: list[Line], context: RuntimeContext) -> Site:
        if self.sites.count >= _MAX_SITES:
            self.sites = IntMap()
            self._by_lines.clear()
        site = self._site_for(lines, context) if lines else HIDDEN
        self.sites.put(key, site)
        return site

    def unnamed_site(self, context: RuntimeContext) -> Site:
        return self._site_for([Line(UNNAMED, 0)], context)

    def _site_for(self, lines: list[Line], context: RuntimeContext) -> Site:
        key = tuple(lines)
        if key not in self._by_lines:
            self._by_lines[key] = context.make_site(self._path, lines, self._rule)
        return self._by_lines[key]

    def _make_room(self, size: int) -> None:
        if self._code_bytes > _MAX_CODE_BYTES:
            self.codes, self.failures, self._code_bytes = {}, {}, 0
        self._code_bytes += size
