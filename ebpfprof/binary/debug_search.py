"""Where debug files are looked for. One search serves all the files of a recording."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.fs import Root, open_regular
from ebpfprof.text import printable

if TYPE_CHECKING:
    from ebpfprof.binary.debuginfod import Debuginfod

SYSTEM_DEBUG_DIR = "/usr/lib/debug"

_MAX_NOTES = 10


class Place(NamedTuple):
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

    def by_build_id(self, build_id: str) -> Iterator[Place]:
        for folder in self.dirs:
            yield Place(None, os.path.join(folder, build_id_path(build_id)))
        for path in self._loose_files.get(build_id, ()):
            yield Place(None, path)

    def in_dirs(self, *paths: str) -> Iterator[Place]:
        return (Place(root, path) for root in self._roots for path in paths)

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


def usual_search(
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
