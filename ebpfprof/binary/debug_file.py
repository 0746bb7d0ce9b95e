"""Separate debug files, found by build id."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ebpfprof.binary.elf import BadFileError, Elf

SYSTEM_DEBUG_DIR = "/usr/lib/debug"


class DebugSearch:
    """Where debug files are looked for, besides a file's own root."""

    def __init__(
        self, dirs: Sequence[str] = (), tell: Callable[[str], None] = lambda line: None
    ) -> None:
        self.dirs = dirs
        self.tell = tell  # says a line to the user
        self.may_download = False  # so naming a file can take long


@contextmanager
def debug_file(build_id: str, debug_dirs: Sequence[str]) -> Iterator[Elf | None]:
    for directory in debug_dirs if build_id else ():
        path = f"{directory}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
        if not (os.path.isfile(path) and os.access(path, os.R_OK, effective_ids=True)):
            continue
        with open(path, "rb") as file:
            try:
                elf = Elf(file.fileno())
            except BadFileError:
                continue
            if elf.build_id == build_id:  # a stale one would give believable, wrong names
                yield elf
                return
    yield None
