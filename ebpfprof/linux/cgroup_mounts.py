"""Where cgroup hierarchies are mounted."""

import os
import re
from typing import NamedTuple

from ebpfprof.fs.mounts import read_mountinfo


class CgroupMount(NamedTuple):
    device: int
    cgroup: str  # the one that appears at `folder`
    folder: str
    is_unified: bool  # v2

    def folder_of(self, cgroup: str) -> str | None:
        return _rebased(cgroup, self.cgroup, self.folder)

    def cgroup_at(self, folder: str) -> str | None:
        return _rebased(folder, self.folder, self.cgroup)


def cgroup_mounts() -> list[CgroupMount]:
    """Those of v2 come first."""
    rows = read_mountinfo("self")
    return [
        CgroupMount(
            os.makedev(*map(int, row.device.split(b":"))),
            _top_cgroup(row.root),
            _unescape(row.folder),
            is_unified=kind == b"cgroup2",
        )
        for kind in (b"cgroup2", b"cgroup")
        for row in rows
        if row.kind == kind
    ]


def _top_cgroup(root: bytes) -> str:
    """In a container, the host's mount shows as /../.., and the paths below it are the host's."""
    return "/" if re.fullmatch(rb"(/\.\.)+", root) else _unescape(root)


def _rebased(path: str, old: str, new: str) -> str | None:
    if not f"{path}/".startswith(f"{old.rstrip('/')}/"):
        return None
    return f"{new.rstrip('/')}/{path[len(old) :].lstrip('/')}".rstrip("/") or "/"


def _unescape(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), path))
