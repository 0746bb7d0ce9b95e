"""Notices kernel modules that are loaded and unloaded. perf has no record for either."""

import os
from contextlib import suppress
from typing import NamedTuple


class Module(NamedTuple):
    name: bytes
    address: bytes
    inode: int  # of its folder in sysfs, which is new each time it is loaded


class ModuleWatch:
    def __init__(self) -> None:
        self._has_modules = os.path.exists("/proc/modules")
        self._uevents = b""
        self._loaded: frozenset[Module] = frozenset()

    def loaded(self) -> frozenset[Module]:
        """Each change makes a uevent, and their count is much cheaper to read than the list."""
        if self._has_modules:
            uevents = _read("/sys/kernel/uevent_seqnum")
            if not uevents or uevents != self._uevents:
                self._uevents, self._loaded = uevents, _live_modules()
        return self._loaded


def _live_modules() -> frozenset[Module]:
    rows = [line.split() for line in _read("/proc/modules").splitlines()]
    return frozenset(Module(row[0], row[5], _inode(row[0])) for row in rows if row[4] == b"Live")


def _inode(name: bytes) -> int:
    with suppress(OSError):
        return os.stat(b"/sys/module/" + name).st_ino
    return 0


def _read(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""
