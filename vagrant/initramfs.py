"""Packs the files that a kernel starts with, in cpio's "newc" format."""

import stat
from pathlib import Path

INIT = Path(__file__).with_name("init")


def initramfs(boot: Path) -> bytes:
    program = stat.S_IFREG | 0o755
    members = [
        _member("init", program, INIT.read_bytes()),
        _member("boot", stat.S_IFDIR | 0o755),
        *(_member(f"boot/{path.name}", program, path.read_bytes()) for path in boot.iterdir()),
        _member("TRAILER!!!", 0),
    ]
    return b"".join(members)


def _member(name: str, mode: int, data: bytes = b"") -> bytes:
    # inode, mode, uid, gid, links, time, size, two devices, the name's size, checksum
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    header = "070701" + "".join(f"{field:08x}" for field in fields)
    return _padded(f"{header}{name}\0".encode()) + _padded(data)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
