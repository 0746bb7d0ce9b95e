"""The files that hold what was taken out of a program: its symbols and its DWARF.

Paths that come out of a file are its author's to choose. They are opened only inside
the root of the process that ran it, or inside a debug folder.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import basename, dirname, join
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof import fs
from ebpfprof.binary.compression import debug_section, inflate_xz
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.reader import ByteReader
from ebpfprof.fs import Origin, Root, open_regular
from ebpfprof.fs.stalls import StalledError
from ebpfprof.text import printable


class DebugFiles:
    """What it returns stays open until it is closed. `path` is what the user calls the file."""

    def __init__(self, elf: Elf, search: DebugSearch, origin: Origin | None, path: str) -> None:
        self._elf = elf
        self._search = search
        self._origin = origin
        self._path = path
        self._descriptors: list[int] = []
        self._places: dict[Elf, DebugPath] = {elf: DebugPath(*origin)} if origin else {}

    def close(self) -> None:
        while self._descriptors:
            fs.close(self._descriptors.pop())

    def note(self, fault: str) -> None:
        if self._path:
            self._search.warn(f"{self._path}: {fault}.")

    def debug_file(self, may_download: bool = False) -> Elf | None:
        """One with DWARF if there is any, else one with symbols."""
        if has_dwarf(self._elf) and self._elf.section(".symtab"):
            return None
        with_symbols, stale = None, None
        for place, candidate in self._each(self._debug_places(may_download)):
            if not (has_dwarf(candidate) or candidate.section(".symtab")):
                continue
            if not self._is_ours(candidate):  # it would give believable, wrong names
                stale = stale or place
            elif has_dwarf(candidate):
                return self._keep(candidate, place)
            elif with_symbols is None:
                with_symbols = self._keep(candidate, place)
        if stale and not with_symbols:
            self.note(f"{stale.path} is of another build and was not used: install the right one")
        return with_symbols

    def mini_debug_info(self) -> Elf | None:
        """An ELF file inside the file, with the symbols that .dynsym lacks."""
        section = self._elf.section(".gnu_debugdata")
        if section is None:
            return None
        try:
            self._descriptors.append(fd := os.memfd_create("symbols"))
            for piece in inflate_xz(self._elf, section):
                os.write(fd, piece)
            return Elf(fd)
        except (BadFileError, OSError) as error:
            self.note(f"its MiniDebugInfo was not used: {error}")
            return None

    def supplement(self, holder: Elf) -> Elf | None:
        link = supplement_link(holder)
        if link is None or not link.identity:
            return None
        places = self._supplement_places(holder, link)
        found = self._first(
            places, lambda elf: supplement_identity(elf) == link.identity
        )
        client = self._search.debuginfod
        if found is None and not (client and client.would_download(link.identity)):
            self.note(f"some inlined frames are missing: give --debug-dir with its {link.path}")
        return found

    def packages(self) -> Iterator[Elf]:
        """Files that may hold all its split DWARF."""
        path = f"{self._origin.path if self._origin else self._path}.dwp"
        places = [*self._in_root(path, SYSTEM_DEBUG_DIR + path)]
        places += self._search.in_dirs(path, basename(path))
        return (self._keep(elf, place) for place, elf in self._each(places))

    def split_files(self, name: str, build_folder: str) -> Iterator[Elf]:
        """Files that may hold one unit. There can be thousands: each is open for its turn only."""
        as_built = join(build_folder, name)
        beside = dirname(self._origin.path) if self._origin else ""
        places = [*self._in_root(as_built, join(beside, name), join(beside, basename(name)))]
        places += self._search.in_dirs(as_built, name, basename(name))
        return (elf for _, elf in self._each(places))

    def _debug_places(self, may_download: bool) -> Iterator[DebugPath]:
        yield from self._by_build_id(self._elf.build_id)
        if link := debug_link(self._elf):
            beside = join(dirname(self._origin.path if self._origin else self._path), link.name)
            hidden = join(dirname(beside), ".debug", link.name)
            yield from self._in_root(beside, hidden, SYSTEM_DEBUG_DIR + beside)
            yield from self._search.in_dirs(beside, link.name)
        yield from self._from_servers(self._elf.build_id, may_download)

    def _supplement_places(
        self, holder: Elf, link: SupplementLink
    ) -> Iterator[DebugPath]:
        yield from self._by_build_id(link.identity)
        place = self._places.get(holder)
        if place and place.root:
            yield DebugPath(place.root, join(dirname(place.path), link.path))
        in_debug_dir = ".dwz/" + link.path.rpartition(".dwz/")[2]
        yield from self._in_root(link.path, join(SYSTEM_DEBUG_DIR, in_debug_dir))
        yield from self._search.in_dirs(in_debug_dir, basename(link.path))
        yield from self._from_servers(link.identity, may_download=True)

    def _by_build_id(self, build_id: str) -> Iterator[DebugPath]:
        if build_id:
            yield from self._search.by_build_id(build_id)
            yield from self._in_root(join(SYSTEM_DEBUG_DIR, build_id_path(build_id)))

    def _in_root(self, *paths: str) -> list[DebugPath]:
        return [DebugPath(self._origin.root, path) for path in paths] if self._origin else []

    def _from_servers(self, build_id: str, may_download: bool) -> Iterator[DebugPath]:
        if client := self._search.debuginfod:
            path = client.fetch(build_id, self._path) if may_download else client.cached(build_id)
            if path:
                yield DebugPath(None, path)

    def _is_ours(self, candidate: Elf) -> bool:
        if self._elf.build_id and candidate.build_id:
            return candidate.build_id == self._elf.build_id
        link = debug_link(self._elf)
        return link is not None and has_crc(candidate, link.crc)

    def _first(self, places: Iterable[DebugPath], is_wanted: Callable[[Elf], bool]) -> Elf | None:
        for place, elf in self._each(places):
            if is_wanted(elf):
                return self._keep(elf, place)
        return None

    def _keep(self, elf: Elf, place: DebugPath) -> Elf:
        elf.fd = os.dup(elf.fd)
        self._descriptors.append(elf.fd)
        self._places[elf] = place
        return elf

    def _each(self, places: Iterable[DebugPath]) -> Iterator[tuple[DebugPath, Elf]]:
        for place in places:
            fd = None
            try:
                if (fd := place.open()) is not None:
                    yield place, Elf(fd)
            except StalledError:
                self.note(f"{place.path} was not used: its file system does not answer")
            except (BadFileError, OSError):
                pass
            finally:
                if fd is not None:
                    fs.close(fd)


def has_dwarf(elf: Elf) -> bool:
    return debug_section(elf, "info") is not None


# MERGED: Where debug files are looked for. One search serves all the files of a recording.


if TYPE_CHECKING:
    from ebpfprof.binary.debuginfod import Debuginfod

SYSTEM_DEBUG_DIR = "/usr/lib/debug"

_MAX_NOTES = 10


class DebugPath(NamedTuple):
    """Where a file may be. Only a path that we made up ourselves goes without a root."""

    root: Root | None
    path: str

    def open(self) -> int | None:
        """Raises StalledError."""
        return self.root.open(self.path) if self.root else open_regular(self.path)


class DebugSearch:
    """Where debug files are looked for, besides a file's own root."""

    def __init__(
        self, dirs: Sequence[str] = (), tell: Callable[[str], None] = lambda line: None
    ) -> None:
        self.dirs = dirs
        self.tell = tell  # says a line to the user
        self._urls = os.environ.get("DEBUGINFOD_URLS", "").split()
        self.may_download = bool(self._urls)  # so naming a file can take long
        self._notes: set[str] = set()

    def warn(self, line: str) -> None:
        """Says what is wrong with a file: once, and not for each of a thousand."""
        if line not in self._notes and len(self._notes) <= _MAX_NOTES:
            self._notes.add(line)
            is_last = len(self._notes) > _MAX_NOTES
            self.tell("More files have faults." if is_last else printable(line))

    def by_build_id(self, build_id: str) -> Iterator[DebugPath]:
        for folder in self.dirs:
            yield DebugPath(None, os.path.join(folder, build_id_path(build_id)))
        for path in self._loose_files.get(build_id, ()):
            yield DebugPath(None, path)

    def in_dirs(self, *paths: str) -> Iterator[DebugPath]:
        return (DebugPath(root, path) for root in self._roots for path in paths)

    @cached_property
    def debuginfod(self) -> "Debuginfod | None":
        if not self._urls:
            return None
        from ebpfprof.binary.debuginfod import Debuginfod  # noqa: PLC0415 - seldom on

        return Debuginfod(self._urls, self.tell)

    @cached_property
    def _roots(self) -> list[Root]:
        roots = []
        for folder in self.dirs:
            with suppress(OSError):
                roots.append(Root(folder))
        return roots

    @cached_property
    def _loose_files(self) -> dict[str, list[str]]:
        """Those that lie in the folders themselves, under any name, by build id."""
        found: dict[str, list[str]] = {}
        for folder in self.dirs:
            with suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    path = os.path.join(folder, name)
                    found.setdefault(_build_id_of(path), []).append(path)
        return found


def default_search(
    dirs: Sequence[str] = (), tell: Callable[[str], None] = lambda line: None
) -> DebugSearch:
    """In the user's folders, and then in the system's."""
    return DebugSearch([*dirs, SYSTEM_DEBUG_DIR], tell)


def build_id_path(build_id: str) -> str:
    return f".build-id/{build_id[:2]}/{build_id[2:]}.debug"


def _build_id_of(path: str) -> str:
    fd = open_regular(path)
    if fd is None:
        return ""
    try:
        return Elf(fd).build_id
    except BadFileError:
        return ""
    finally:
        os.close(fd)


# MERGED: The sections by which one file names another, and says how to recognise it.


MAX_CHECKSUMMED_BYTES = 2 << 30

_MAX_LINK_BYTES = 8192
_CHECKSUM_STEP = 256 << 10


class DebugLink(NamedTuple):
    name: str
    crc: int


class SupplementLink(NamedTuple):
    """To the file into which dwz has moved what several debug files share."""

    path: str
    identity: str


def debug_link(elf: Elf) -> DebugLink | None:
    with suppress(BadFileError):
        link = _cursor(elf, ".gnu_debuglink")
        name = os.fsdecode(link.string())
        link.take(-link.position % 4)
        return DebugLink(name, link.unsigned(4))
    return None


def has_crc(elf: Elf, wanted: int) -> bool:
    if elf.size > MAX_CHECKSUMMED_BYTES:
        return False
    crc = 0
    for offset in range(0, elf.size, _CHECKSUM_STEP):
        crc = zlib.crc32(elf.read(offset, _CHECKSUM_STEP), crc)
    return crc == wanted


def supplement_link(elf: Elf) -> SupplementLink | None:
    with suppress(BadFileError):
        link = _cursor(elf, ".gnu_debugaltlink")
        return SupplementLink(os.fsdecode(link.string()), link.data[link.position :].hex())
    return _standard_link(elf)


def supplement_identity(elf: Elf) -> str:
    """GNU's supplements go by their build id, and DWARF 5's by a checksum."""
    own = _standard_link(elf)
    if own is None:
        return elf.build_id
    return "" if own.path else own.identity  # a file that names a supplement is not one


def _standard_link(elf: Elf) -> SupplementLink | None:
    with suppress(BadFileError):
        link = _cursor(elf, ".debug_sup")
        link.take(3)  # the version, and which end of the link this is
        return SupplementLink(os.fsdecode(link.string()), link.block().hex())
    return None


def _cursor(elf: Elf, name: str) -> ByteReader:
    section = elf.section(name)
    return ByteReader(
        elf.read(section.offset, min(section.size, _MAX_LINK_BYTES)) if section else b""
    )


Place = DebugPath  # FORWARD  # noqa  # fmt: skip
usual_search = default_search  # FORWARD  # noqa  # fmt: skip
