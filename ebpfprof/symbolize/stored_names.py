"""Keeps a file's demangled names in the cache on disk.

An entry maps symbols to names, so it stays right whichever file has that build id and size.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import chain

from ebpfprof import fs
from ebpfprof.binary.cache import CacheKey, DiskCache, key_of, version_on_disk
from ebpfprof.binary.elf import Elf
from ebpfprof.symbolize.demangle import demangled_only

MAX_ENTRY_BYTES = 4 << 20


class StoredNames:
    def __init__(self, disk: DiskCache, key: CacheKey) -> None:
        self._disk = disk
        self._key = key
        texts = iter((disk.load(key) or b"").decode(errors="replace").split("\0"))
        self._stored = dict(zip(texts, texts, strict=False))
        self._new: dict[str, str] = {}

    def demangle_all(self, symbols: set[str]) -> dict[str, str]:
        stored = self._stored
        self._new |= (new := demangled_only(symbols.difference(stored)))
        return {symbol: stored.get(symbol) or new.get(symbol, symbol) for symbol in symbols}

    def save(self) -> None:
        if self._new:
            self._disk.store(self._key, _encode(chain(self._new.items(), self._stored.items())))


def stored_names(elf: Elf, disk: DiskCache | None) -> StoredNames | None:
    if disk is None or version_on_disk(elf) is None:
        return None
    return StoredNames(disk, key_of(elf, "names", elf.size, _demangler_version()))


def _encode(pairs: Iterable[tuple[str, str]]) -> bytes:
    """Symbols and names, each followed by a NUL. The last pairs are dropped if they do not fit."""
    content = bytearray()
    for symbol, name in pairs:
        if "\0" not in name:
            row = f"{symbol}\0{name}\0".encode()
            if len(content) + len(row) > MAX_ENTRY_BYTES:
                break
            content += row
    return bytes(content)


@cache
def _demangler_version() -> list[tuple[int, int, int]]:
    """By the files of its modules, since importing them or their metadata is slow."""
    versions = []
    modules = "pycxxfilt", "ebpfprof.symbolize.manglings", "ebpfprof.symbolize.d_mangling"
    for spec in map(find_spec, modules):
        with suppress(OSError):
            versions.append(fs.version_of(os.stat(spec.origin or "" if spec else "")))
    return versions
