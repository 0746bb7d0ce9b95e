"""Predicts which files a command will map, without running anything.

An extra file costs nothing, while a missing one is prepared late. So it prefers extra files.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from glob import escape, glob

from ebpfprof import fs
from ebpfprof.binary.dynamic import Dependencies, dependencies_of
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.capture.targets.command import find_program
from ebpfprof.errors import ProfilerError
from ebpfprof.events import OpenFile

_MAX_FILES = 1024
_MAX_WORDS = 32
_MAX_LIST_BYTES = 16 << 20
_DEFAULT_FOLDERS = ("/lib", "/usr/lib", "/lib64", "/usr/lib64", "/usr/local/lib")
_ASSIGNMENT = re.compile(r"\b(LD_\w+)=(\S*)")  # as given to env
_CACHED_PATH = re.compile(rb"/[^\0]*\.so[^\0/]*(?=\0)")


def expected_files(
    arguments: Sequence[str], environment: Mapping[bytes, bytes]
) -> Iterator[tuple[OpenFile, str]]:
    """Each with its path, libraries before those that need them. The caller closes them."""
    root = fs.Root("/")
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    search = _LibrarySearch(variables | dict(_ASSIGNMENT.findall(" ".join(arguments))))
    for program in _programs(arguments):
        search.add_program(program)
    for path in reversed(search.found):
        if (fd := fs.open_regular(path)) is not None:
            yield OpenFile(fd, fs.Origin(root, path)), path


def direct_needs(arguments: Sequence[str]) -> Iterator[str]:
    """The command's programs and the names of their libraries, which are much quicker to find."""
    for program in _programs(arguments):
        if needs := _needs(program):
            yield os.path.realpath(program)
            yield from (f"/{name}" for name in needs.libraries)


def _programs(arguments: Sequence[str]) -> Iterator[str]:
    """The command may be a script, or only start the real one, as env, taskset and sh -c do."""
    start = _read(arguments[0], 256)
    shebang = os.fsdecode(start[2:].partition(b"\n")[0]) if start.startswith(b"#!") else ""
    words = re.findall(r"[^\s;&|()'\"]+", " ".join([shebang, *arguments[1:]]))
    for word in [arguments[0], *arguments[1:_MAX_WORDS], *words[:_MAX_WORDS]]:
        with suppress(ProfilerError, ValueError):
            yield find_program(word)


class _LibrarySearch:
    """Follows the search order of the dynamic loaders of glibc and musl."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.found: dict[str, None] = {}
        self._library_path = _split(environment.get("LD_LIBRARY_PATH", ""))
        preloads = f"{environment.get('LD_PRELOAD', '')} {os.fsdecode(_read('/etc/ld.so.preload'))}"
        self._preloads = preloads.replace(":", " ").split()

    def add_program(self, path: str) -> None:
        if (needs := _needs(path := os.path.realpath(path))) is None or path in self.found:
            return
        self.found[path] = None
        if not needs.interpreter:
            return
        first = needs._replace(libraries=[*self._preloads, *needs.libraries, needs.interpreter])
        waiting = [(path, first, self._folders(needs.rpath, path))]
        for parent, parent_needs, inherited in waiting:
            runpath = self._folders(parent_needs.runpath, parent)
            folders = [*([] if runpath else inherited), *self._library_path, *runpath]
            for name in parent_needs.libraries:
                for library, library_needs in self._libraries(name, folders, needs):
                    if library not in self.found and len(self.found) < _MAX_FILES:
                        self.found[library] = None
                        rpath = [*self._folders(library_needs.rpath, library), *inherited]
                        waiting.append((library, library_needs, rpath))

    def _libraries(
        self, name: str, folders: list[str], program: Dependencies
    ) -> list[tuple[str, Dependencies]]:
        """Returns several if the choice depends on the CPU's features."""
        if "musl" in program.interpreter:
            if name.startswith("libc."):  # the loader is the C library
                return []
            cpu = os.path.basename(program.interpreter).partition(".")[0]
            system = _split(os.fsdecode(_read(f"/etc/{cpu}.path")).replace("\n", ":"))
            places = [_in_folder(folder, name) for folder in (*folders, *system)]
        else:
            places = [*(_in_folder(folder, name) for folder in folders), self._cache.get(name, [])]
        places += [_in_folder(folder, name) for folder in self._default_folders]
        for paths in [[name]] if "/" in name else places:
            real = [(os.path.realpath(path), _needs(path)) for path in paths]
            if compatible := [
                (p, needs) for p, needs in real if needs and needs.machine == program.machine
            ]:
                return compatible
        return []

    @cached_property
    def _default_folders(self) -> list[str]:
        """Debian's loader also looks in the folders of its CPU, with or without a cache."""
        return [*glob("/lib/*-linux-gnu*"), *glob("/usr/lib/*-linux-gnu*"), *_DEFAULT_FOLDERS]

    @cached_property
    def _cache(self) -> dict[str, list[str]]:
        by_name: dict[str, list[str]] = {}
        for path in map(os.fsdecode, _CACHED_PATH.findall(_read("/etc/ld.so.cache"))):
            by_name.setdefault(os.path.basename(path), []).append(path)
        return by_name

    def _folders(self, listed: str, owner: str) -> list[str]:
        origin = os.path.dirname(owner)
        return _split(listed.replace("${ORIGIN}", origin).replace("$ORIGIN", origin))


def _in_folder(folder: str, name: str) -> list[str]:
    return [*glob(f"{escape(folder)}/glibc-hwcaps/*/{escape(name)}"), os.path.join(folder, name)]


def _split(listed: str) -> list[str]:
    return [folder or "." for folder in listed.split(":")] if listed else []


def _needs(path: str) -> Dependencies | None:
    if (fd := fs.open_regular(path)) is None:
        return None
    try:
        return dependencies_of(Elf(fd))
    except BadFileError:
        return None
    finally:
        fs.close(fd)


def _read(path: str, size: int = _MAX_LIST_BYTES) -> bytes:
    if (fd := fs.open_regular(path)) is None:
        return b""
    with open(fd, "rb") as file, suppress(OSError):
        return fs.read_at_most(file, size)
    return b""
