"""Reads mountinfo, and finds which mounts can stall, without calling into any file system."""

import os
import re
import time
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

# Any other kind may depend on a server or on a process.
_LOCAL_KINDS = frozenset(
    b"bcachefs btrfs devtmpfs erofs exfat ext2 ext3 ext4 f2fs hugetlbfs iso9660 jffs2 jfs ntfs3"
    b" proc ramfs reiserfs rootfs squashfs sysfs tmpfs ubifs vfat xfs zfs".split()
)
_REMOTE_DEVICES = (b"/dev/drbd", b"/dev/etherd", b"/dev/nbd", b"/dev/rbd", b"/dev/ublk")
_ROW = re.compile(rb"^(\d+) \d+ (\S+) (\S+) (\S+) .*? - (\S+) (\S*) (\S*)$", re.MULTILINE)
_LAYERS = re.compile(rb"(?:lower|upper|data)dir\+?=([^,]+)")

# A mount's id is reused after it is unmounted.
_FRESH_S = 1
_KEPT_S = 10  # for processes that have ended, whose mountinfo cannot be read


class MountRow(NamedTuple):
    """A line of /proc/PID/mountinfo. Paths still have their octal escapes."""

    number: bytes
    device: bytes
    root: bytes
    folder: bytes
    kind: bytes
    source: bytes
    options: bytes


class MountTraits(NamedTuple):
    is_local: bool
    may_be_overlay: bool


_UNKNOWN = MountTraits(is_local=False, may_be_overlay=True)
_LOCAL = MountTraits(is_local=True, may_be_overlay=False)
_seen: dict[int, tuple[float, MountTraits]] = {}


def mount_of(fd: int) -> int:
    with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as file:
        return int(file.read(4096).partition(b"mnt_id:")[2].split()[0])


@cache
def permanent_mounts() -> frozenset[int]:
    """The mounts that cannot be unmounted while we run, whichever files we have open."""
    return _own_mounts() | _mounts_of("/proc/self/cwd", "/proc/1/root")


@cache
def _own_mounts() -> frozenset[int]:
    """The mounts that we cannot run without, so that guarding them would be useless."""
    with open(os.memfd_create("mount"), "rb") as memory:
        return _mounts_of("/", "/proc/self/exe", f"/proc/self/fd/{memory.fileno()}")


def _mounts_of(*paths: str) -> frozenset[int]:
    found = set()
    for path in paths:
        with suppress(PermissionError, FileNotFoundError):
            fd = os.open(path, os.O_PATH)
            found.add(mount_of(fd))
            os.close(fd)
    return frozenset(found)


def describe(number: int, pid: int | None) -> MountTraits:
    """`pid` is a process that may have the mount in its namespace."""
    if number in _own_mounts():
        return _LOCAL
    now = time.monotonic()
    seen_at, mount = _seen.get(number, (-_KEPT_S, _UNKNOWN))
    if now - seen_at < _FRESH_S:
        return mount
    for pid_or_self in (pid, "self", 1):
        if row := next(
            (row for row in read_mountinfo(pid_or_self) if int(row.number) == number), None
        ):
            mount = _classify(row.kind, row.source, row.options)
            for other, (other_seen_at, _) in list(_seen.items()):
                if now - other_seen_at > _KEPT_S:
                    _seen.pop(other, None)
            _seen[number] = now, mount
            return mount
    return mount if now - seen_at < _KEPT_S else _UNKNOWN


def read_mountinfo(pid_or_self: int | str | None) -> list[MountRow]:
    """Empty if the process is gone."""
    with suppress(OSError), open(f"/proc/{pid_or_self}/mountinfo", "rb") as file:
        return list(map(MountRow._make, _ROW.findall(file.read())))
    return []


@lru_cache(maxsize=1024)
def _classify(kind: bytes, source: bytes, options: bytes) -> MountTraits:
    if kind != b"overlay":
        return MountTraits(_is_local_kind(kind, source), may_be_overlay=False)
    # The layers of an image that is pulled on demand are FUSE mounts of the host's.
    remote = _remote_folders(int(time.monotonic() / _FRESH_S))
    layers = [layer for found in _LAYERS.findall(options) for layer in found.split(b":") if layer]
    # containerd gives many layers as paths relative to its folder of snapshots.
    is_remote = any(
        (layer + b"/").startswith(folder) if layer.startswith(b"/") else b"/snapshots/" in folder
        for layer in layers
        for folder in remote
    )
    return MountTraits(not is_remote, may_be_overlay=True)


@lru_cache(maxsize=1)
def _remote_folders(_period: int) -> list[bytes]:
    """The argument makes the cached result expire."""
    return [
        row.folder + b"/"
        for pid_or_self in ("self", 1)
        for row in read_mountinfo(pid_or_self)
        if row.kind != b"overlay" and not _is_local_kind(row.kind, row.source)
    ]


def _is_local_kind(kind: bytes, source: bytes) -> bool:
    return kind in _LOCAL_KINDS and not source.startswith(_REMOTE_DEVICES)
