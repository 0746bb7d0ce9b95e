"""The files that hold what was taken out of a program: its symbols and its DWARF.

Paths that come out of a file are its author's to choose. They are opened only inside
the root of the process that ran it, or inside a debug folder.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from os.path import basename, dirname, join

from ebpfprof import fs
from ebpfprof.binary import links
from ebpfprof.binary.compression import debug_section, inflate_xz
from ebpfprof.binary.debug_search import SYSTEM_DEBUG_DIR, DebugSearch, Place, build_id_path
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.fs import Origin
from ebpfprof.fs.stalls import StalledError


class DebugFiles:
    """What it returns stays open until it is closed. `path` is what the user calls the file."""

    def __init__(self, elf: Elf, search: DebugSearch, origin: Origin | None, path: str) -> None:
        self._elf = elf
        self._search = search
        self._origin = origin
        self._path = path
        self._descriptors: list[int] = []
        self._places: dict[Elf, Place] = {elf: Place(*origin)} if origin else {}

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
        link = links.supplement_link(holder)
        if link is None or not link.identity:
            return None
        places = self._supplement_places(holder, link)
        found = self._first(places, lambda elf: links.supplement_identity(elf) == link.identity)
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

    def _debug_places(self, may_download: bool) -> Iterator[Place]:
        yield from self._by_build_id(self._elf.build_id)
        if link := links.debug_link(self._elf):
            beside = join(dirname(self._origin.path if self._origin else self._path), link.name)
            hidden = join(dirname(beside), ".debug", link.name)
            yield from self._in_root(beside, hidden, SYSTEM_DEBUG_DIR + beside)
            yield from self._search.in_dirs(beside, link.name)
        yield from self._from_servers(self._elf.build_id, may_download)

    def _supplement_places(self, holder: Elf, link: links.SupplementLink) -> Iterator[Place]:
        yield from self._by_build_id(link.identity)
        place = self._places.get(holder)
        if place and place.root:
            yield Place(place.root, join(dirname(place.path), link.path))
        in_debug_dir = ".dwz/" + link.path.rpartition(".dwz/")[2]
        yield from self._in_root(link.path, join(SYSTEM_DEBUG_DIR, in_debug_dir))
        yield from self._search.in_dirs(in_debug_dir, basename(link.path))
        yield from self._from_servers(link.identity, may_download=True)

    def _by_build_id(self, build_id: str) -> Iterator[Place]:
        if build_id:
            yield from self._search.by_build_id(build_id)
            yield from self._in_root(join(SYSTEM_DEBUG_DIR, build_id_path(build_id)))

    def _in_root(self, *paths: str) -> list[Place]:
        return [Place(self._origin.root, path) for path in paths] if self._origin else []

    def _from_servers(self, build_id: str, may_download: bool) -> Iterator[Place]:
        if client := self._search.debuginfod:
            path = client.fetch(build_id, self._path) if may_download else client.cached(build_id)
            if path:
                yield Place(None, path)

    def _is_ours(self, candidate: Elf) -> bool:
        if self._elf.build_id and candidate.build_id:
            return candidate.build_id == self._elf.build_id
        link = links.debug_link(self._elf)
        return link is not None and links.has_crc(candidate, link.crc)

    def _first(self, places: Iterable[Place], is_wanted: Callable[[Elf], bool]) -> Elf | None:
        for place, elf in self._each(places):
            if is_wanted(elf):
                return self._keep(elf, place)
        return None

    def _keep(self, elf: Elf, place: Place) -> Elf:
        elf.fd = os.dup(elf.fd)
        self._descriptors.append(elf.fd)
        self._places[elf] = place
        return elf

    def _each(self, places: Iterable[Place]) -> Iterator[tuple[Place, Elf]]:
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
