"""Finds the separate files that have a program's symbols and DWARF.

The author of a file chooses the paths in it. They are therefore opened only inside the root of the
process that ran it, or inside a debug folder.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from os.path import basename, dirname, join
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof import fs
from ebpfprof.binary.compression import debug_section
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.reader import ByteReader
from ebpfprof.fs import Origin, Root, open_regular
from ebpfprof.fs.stalls import StalledError
from ebpfprof.text import printable

SYSTEM_DEBUG_DIR = "/usr/lib/debug"

_MAX_WARNINGS = 10


MAX_CHECKSUMMED_BYTES = 2 << 30

_MAX_LINK_BYTES = 8192


class DebugPath(NamedTuple):
    """A path to try. Only a path that does not come from a target's file may lack a root."""

    root: Root | None
    path: str

    def open(self) -> int | None:
        """Raises StalledError."""
        return self.root.open(self.path) if self.root else open_regular(self.path)


class DebugSearch:
    """The debug folders, debuginfod servers and cache on disk that a recording's files share."""

    def __init__(
        self,
        dirs: Sequence[str] = (),
        log: Callable[[str], None] = lambda line: None,
        uses_cache: bool = False,
    ) -> None:
        self.dirs = dirs
        self.log = log
        self._uses_cache = uses_cache
        self._urls = os.environ.get("DEBUGINFOD_URLS", "").split()
        self.may_download = bool(self._urls)  # so symbolizing a file can take long
        self._warnings: set[str] = set()

    def warn(self, line: str) -> None:
        """Reports a problem with a file. Repeats are dropped, and the total is limited."""
        if line not in self._warnings and len(self._warnings) <= _MAX_WARNINGS:
            self._warnings.add(line)
            is_last = len(self._warnings) > _MAX_WARNINGS
            self.log("More files have problems." if is_last else printable(line))

    def by_build_id(self, build_id: str) -> Iterator[DebugPath]:
        for folder in self.dirs:
            yield DebugPath(None, os.path.join(folder, build_id_path(build_id)))
        for path in self._files_by_build_id.get(build_id, ()):
            yield DebugPath(None, path)

    def in_dirs(self, *paths: str) -> Iterator[DebugPath]:
        return (DebugPath(root, path) for root in self._roots for path in paths)

    @cached_property
    def cache(self) -> "DiskCache | None":
        from ebpfprof.binary.cache import default_cache  # noqa: PLC0415 - few files need it

        return default_cache(self.warn) if self._uses_cache else None

    @cached_property
    def debuginfod(self) -> "Debuginfod | None":
        if not self._urls:
            return None
        from ebpfprof.binary.debuginfod import Debuginfod  # noqa: PLC0415 - rarely enabled

        return Debuginfod(self._urls, self.log)

    @cached_property
    def _roots(self) -> list[Root]:
        roots = []
        for folder in self.dirs:
            with suppress(OSError):
                roots.append(Root(folder))
        return roots

    @cached_property
    def _files_by_build_id(self) -> dict[str, list[str]]:
        """The files directly in the debug folders, whatever their names."""
        found: dict[str, list[str]] = {}
        for folder in self.dirs:
            with suppress(OSError):
                for name in sorted(os.listdir(folder)):
                    path = os.path.join(folder, name)
                    found.setdefault(_build_id_of(path), []).append(path)
        return found


def default_search(
    dirs: Sequence[str] = (), log: Callable[[str], None] = lambda line: None
) -> DebugSearch:
    """Searches the user's folders, and then the system's. It uses the user's cache."""
    return DebugSearch([*dirs, SYSTEM_DEBUG_DIR], log, uses_cache=True)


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


class DebugLink(NamedTuple):
    name: str
    crc: int


class SupplementLink(NamedTuple):
    """The content of .gnu_debugaltlink or .debug_sup."""

    path: str
    identity: str


def debug_link(elf: Elf) -> DebugLink | None:
    with suppress(BadFileError):
        link = _section_reader(elf, ".gnu_debuglink")
        name = os.fsdecode(link.string())
        link.take(-link.position() % 4)
        return DebugLink(name, link.unsigned(4))
    return None


def has_crc(elf: Elf, wanted: int) -> bool:
    return elf.size <= MAX_CHECKSUMMED_BYTES and elf.crc32(0, elf.size) == wanted


def supplement_link(elf: Elf) -> SupplementLink | None:
    with suppress(BadFileError):
        link = _section_reader(elf, ".gnu_debugaltlink")
        path = os.fsdecode(link.string())
        return SupplementLink(path, link.take(link.size - link.position()).hex())
    return _standard_link(elf)


def supplement_identity(elf: Elf) -> str:
    """The build id of a GNU supplementary file, or the checksum of a DWARF 5 one."""
    own = _standard_link(elf)
    if own is None:
        return elf.build_id
    return "" if own.path else own.identity  # a file that names a supplement is not one


def _standard_link(elf: Elf) -> SupplementLink | None:
    with suppress(BadFileError):
        link = _section_reader(elf, ".debug_sup")
        link.take(3)  # the version, and which end of the link this is
        return SupplementLink(os.fsdecode(link.string()), link.block().hex())
    return None


def _section_reader(elf: Elf, name: str) -> ByteReader:
    section = elf.section(name)
    return ByteReader(
        elf.read(section.offset, min(section.size, _MAX_LINK_BYTES)) if section else b""
    )


class DebugFiles:
    """The debug files of one ELF file. Those that it returns stay open until `close`.

    `path` is the file's name in warnings. Without one, nothing is reported.
    """

    def __init__(self, elf: Elf, search: DebugSearch, origin: Origin | None, path: str) -> None:
        self.elf = elf
        self._search = search
        self._origin = origin
        self._path = path
        self._descriptors: list[int] = []
        self._paths: dict[Elf, DebugPath] = {elf: DebugPath(*origin)} if origin else {}

    @property
    def cache(self) -> "DiskCache | None":
        return self._search.cache

    def close(self) -> None:
        while self._descriptors:
            fs.close(self._descriptors.pop())

    def warn(self, problem: str) -> None:
        if self._path:
            self._search.warn(f"{self._path}: {problem}.")

    def debug_file(self, may_download: bool = False) -> Elf | None:
        """A debug file with DWARF if there is one, else one with symbols."""
        if has_dwarf(self.elf) and self.elf.section(".symtab"):
            return None
        with_symbols, stale = None, None
        for where, candidate in self._open_each(self._debug_file_paths(may_download)):
            if not (has_dwarf(candidate) or candidate.section(".symtab")):
                continue
            if not self._matches(candidate):  # its names would be plausible but wrong
                stale = stale or where
            elif has_dwarf(candidate):
                return self._keep(candidate, where)
            elif with_symbols is None:
                with_symbols = self._keep(candidate, where)
        if stale and not with_symbols:
            self.warn(f"{stale.path} is from another build and was not used: install the right one")
        return with_symbols

    def mini_debug_info(self) -> Elf | None:
        """The ELF file in .gnu_debugdata, which has the symbols that .dynsym lacks."""
        section = self.elf.section(".gnu_debugdata")
        if section is None:
            return None
        from ebpfprof.binary.inflated import open_mini_debug_info  # noqa: PLC0415 - as for `cache`

        try:
            self._descriptors.append(fd := open_mini_debug_info(self.elf, section, self.cache))
            return Elf(fd)
        except (BadFileError, OSError) as error:
            self.warn(f"its MiniDebugInfo was not used: {error}")
            return None

    def supplement(self, referrer: Elf) -> Elf | None:
        """The file into which dwz has moved the DWARF that `referrer` shares with others."""
        link = supplement_link(referrer)
        if link is None or not link.identity:
            return None
        for where, elf in self._open_each(self._supplement_paths(referrer, link)):
            if supplement_identity(elf) == link.identity:
                return self._keep(elf, where)
        client = self._search.debuginfod
        if not (client and client.would_download(link.identity)):
            self.warn(f"some inlined frames are missing: give --debug-dir with its {link.path}")
        return None

    def packages(self) -> Iterator[Elf]:
        """The candidates for its .dwp file."""
        path = f"{self._origin.path if self._origin else self._path}.dwp"
        paths = [*self._in_root(path, SYSTEM_DEBUG_DIR + path)]
        paths += self._search.in_dirs(path, basename(path))
        return (self._keep(elf, where) for where, elf in self._open_each(paths))

    def split_files(self, name: str, build_folder: str) -> Iterator[Elf]:
        """The candidates for a unit's .dwo file. Each is closed when the next is requested."""
        as_built = join(build_folder, name)
        beside = dirname(self._origin.path) if self._origin else ""
        paths = [*self._in_root(as_built, join(beside, name), join(beside, basename(name)))]
        paths += self._search.in_dirs(as_built, name, basename(name))
        return (elf for _, elf in self._open_each(paths))

    def _debug_file_paths(self, may_download: bool) -> Iterator[DebugPath]:
        yield from self._by_build_id(self.elf.build_id)
        if link := debug_link(self.elf):
            beside = join(dirname(self._origin.path if self._origin else self._path), link.name)
            hidden = join(dirname(beside), ".debug", link.name)
            yield from self._in_root(beside, hidden, SYSTEM_DEBUG_DIR + beside)
            yield from self._search.in_dirs(beside, link.name)
        yield from self._from_servers(self.elf.build_id, may_download)

    def _supplement_paths(self, referrer: Elf, link: SupplementLink) -> Iterator[DebugPath]:
        yield from self._by_build_id(link.identity)
        where = self._paths.get(referrer)
        if where and where.root:
            yield DebugPath(where.root, join(dirname(where.path), link.path))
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

    def _matches(self, candidate: Elf) -> bool:
        if self.elf.build_id and candidate.build_id:
            return candidate.build_id == self.elf.build_id
        link = debug_link(self.elf)
        return link is not None and has_crc(candidate, link.crc)

    def _keep(self, elf: Elf, where: DebugPath) -> Elf:
        elf.fd = os.dup(elf.fd)
        self._descriptors.append(elf.fd)
        self._paths[elf] = where
        return elf

    def _open_each(self, paths: Iterable[DebugPath]) -> Iterator[tuple[DebugPath, Elf]]:
        for where in paths:
            fd = None
            try:
                if (fd := where.open()) is not None:
                    yield where, Elf(fd)
            except StalledError:
                self.warn(f"{where.path} was not used: its file system does not answer")
            except (BadFileError, OSError):
                pass
            finally:
                if fd is not None:
                    fs.close(fd)


def has_dwarf(elf: Elf) -> bool:
    return debug_section(elf, "info") is not None


if TYPE_CHECKING:
    from ebpfprof.binary.cache import DiskCache
    from ebpfprof.binary.debuginfod import Debuginfod
