"""Which look-ups and reads go through a worker."""

import sys

import pytest

from support.mounts import MountNamespace
from support.tools import run

pytestmark = [pytest.mark.live, pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)]

READS = """
import sys
from ebpfprof import fs
from ebpfprof.fs import Root
for path in sys.argv[1:]:
    fd = Root("/").open(path)
    found = None if fd is None else (fs.read(fd, 4, 1), fs.is_guarded(fd))
    print(found, "ebpfprof.fs.guard" in sys.modules)
"""


def test_local_mounts_need_no_worker_and_an_overlay_of_fuse_has_one(profiler, build):
    mounts, program = MountNamespace(profiler), build("chain.c")
    memory = mounts.tmpfs("memory", program)
    served = mounts.serve(build, program.parent, profiler.folder / "never")
    empty = mounts.tmpfs("empty", "/bin/true")
    overlays = {name: profiler.folder / name for name in ("local", "remote")}
    for folder, lower in zip(overlays.values(), (memory, served), strict=True):
        folder.mkdir()
        assert mounts.run("mount", "-t", "overlay", f"-olowerdir={lower}:{empty}", "none", folder)
    paths = [memory / "chain", memory / "absent", overlays["local"] / "chain"]
    paths += [overlays["remote"] / "chain", served / "chain", served / "absent"]

    assert run(*mounts.prefix, sys.executable, "-c", READS, *paths).splitlines() == [
        r"(b'ELF\x02', False) False",
        "None False",
        r"(b'ELF\x02', False) False",
        r"(b'ELF\x02', True) True",
        r"(b'ELF\x02', True) True",
        "None True",
    ]
