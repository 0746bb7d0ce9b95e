"""Where cgroup hierarchies are mounted."""

import os
import re
from typing import NamedTuple

_MOUNT = re.compile(rb"^\d+ \d+ (\d+):(\d+) (\S+) (\S+) .* - cgroup(2?) ", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class CgroupMount(NamedTuple):
    device: int
    cgroup: str  # the one that shows at `folder`
    folder: str
    is_unified: bool  # v2

    def folder_of(self, cgroup: str) -> str | None:
        return _rebased(cgroup, self.cgroup, self.folder)

    def cgroup_at(self, folder: str) -> str | None:
        return _rebased(folder, self.folder, self.cgroup)


def cgroup_mounts() -> list[CgroupMount]:
    """v2's first."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = _MOUNT.findall(file.read())
    mounts = [
        CgroupMount(os.makedev(int(major), int(minor)), _top(cgroup), _unescape(folder), bool(v2))
        for major, minor, cgroup, folder, v2 in rows
    ]
    return sorted(mounts, key=lambda mount: not mount.is_unified)


def _top(cgroup: bytes) -> str:
    """In a container, the host's mount shows as /../.. Paths below it are then the host's own."""
    return "/" if re.fullmatch(rb"(/\.\.)+", cgroup) else _unescape(cgroup)


def _rebased(path: str, old: str, new: str) -> str | None:
    if not f"{path}/".startswith(f"{old.rstrip('/')}/"):
        return None
    return f"{new.rstrip('/')}/{path[len(old) :].lstrip('/')}".rstrip("/") or "/"


def _unescape(path: bytes) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda escape: bytes([int(escape[1], 8)]), path))
