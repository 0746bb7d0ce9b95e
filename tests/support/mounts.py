"""A mount namespace of the test's own, so that the host's mounts stay as they are."""

import subprocess
from pathlib import Path

from support.profiler import wait_until
from support.tools import run


class MountNamespace:
    def __init__(self, profiler):
        self._profiler = profiler
        holder = profiler.spawn_ready("unshare", "--mount", "sh", "-c", "echo ready; exec cat")
        self._pid = holder.pid
        self.prefix = ("nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", f"--wdns={profiler.folder}")

    def run(self, *command):
        """Returns whether the command succeeded."""
        words = [*self.prefix, *map(str, command)]
        return subprocess.run(words, capture_output=True, check=False).returncode == 0

    def tmpfs(self, name, *files):
        folder = self._profiler.folder / name
        folder.mkdir()
        assert self.run("mount", "-t", "tmpfs", "none", folder)
        assert self.run("cp", "-a", *files, folder)
        return folder

    def serve(self, build, source, switch):
        """Mounts tests/programs/stalling_fs.c, and returns the folder."""
        flags = run("pkg-config", "--cflags", "--libs", "fuse3").split()
        server = build("stalling_fs.c", "-D_GNU_SOURCE", *flags)
        folder = self._profiler.folder / "served"
        folder.mkdir()
        self._profiler.spawn(*self.prefix, server, source, switch, folder)
        wait_until(lambda: str(folder) in Path(f"/proc/{self._pid}/mountinfo").read_text())
        return folder
