"""A small host of the test's own, on which pids, paths, ports and host names can be anything.

It has its own processes, mounts, cgroups and network, which is loopback alone. So `--all` samples
only what the test has started, and no address leads off the machine. Its shell is a plain user's,
who has the real sudo.
"""

import ctypes
import fcntl
import os
import pwd
import shlex
import socket
import stat
import struct
import sys
from contextlib import contextmanager
from pathlib import Path

import ebpfprof

from support.containers import NEW_NAMESPACES, in_cgroup, new_cgroup
from support.profiler import Profiler, wait_until
from support.runtimes import CACHE
from support.tools import DEBIAN_GO, tool

HOME = "/srv/home"
HOSTS = ("localhost", "db", "db1", "profiles.example.org")
USER = pwd.getpwnam("nobody")
_PATH = f"{HOME}/bin:{Path(sys.executable).parent}:{DEBIAN_GO}:/usr/sbin:/usr/bin:/sbin:/bin"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Stage(Profiler):
    """What is in `folder` as etc, srv and var/lib is there as /etc, /srv and /var/lib."""

    def __init__(self, folder):
        super().__init__(folder)
        self.home = folder / HOME[1:]

    def open(self):
        tool("sudo")
        for name in ("etc", "etc-work", "var/lib", f"{HOME[1:]}/bin"):
            (self.folder / name).mkdir(parents=True)
        os.chown(self.home, USER.pw_uid, USER.pw_gid)
        (self.home / ".venv").symlink_to(sys.prefix)
        (self.folder / "etc/hosts").write_text(f"127.0.0.1 {' '.join(HOSTS)}\n")
        (self.folder / "etc/sudoers").write_text(
            f'Defaults !fqdn, !syslog, !use_pty, secure_path="{_PATH}"\n'
            "ALL ALL=(ALL) NOPASSWD: ALL\n"
        )
        self.cgroup = self.enter_context(new_cgroup(2, self.folder))
        events = self.cgroup / "cgroup.events"
        self.callback(wait_until, lambda: "populated 0" in events.read_text())
        namespaces = (*NEW_NAMESPACES, "--mount-proc", "--net", "--cgroup")
        self.shell = self.spawn(
            *in_cgroup(self.cgroup, *namespaces, "sh", "-ec", "\n".join(self._boot())),
            env={"PATH": _PATH, "HOME": HOME, "LANG": "C.UTF-8", "BROWSER": "true"},
            bufsize=0,
        )
        assert self.shell.stdout.readline() == b"ready\n"
        with self.network(), socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

    def _boot(self):
        yield "mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=etc-work overlay /etc"
        yield "mount --bind var/lib /var/lib"
        yield "umount --lazy /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup"
        yield from self._reveal(sys.prefix, sys.base_prefix, *sys.path, *ebpfprof.__path__, CACHE)
        yield f"mount --no-canonicalize --bind srv /srv; cd {HOME}; echo ready"
        user = f"--reuid {USER.pw_uid} --regid {USER.pw_gid} --clear-groups"
        yield f"exec setpriv {user} --pdeathsig keep bash -o pipefail"

    def _reveal(self, *paths):
        """Covers /tmp, /root and what is closed to the user with folders that hold only these."""
        covers = {Path("/tmp"), Path("/root")}
        for cover in covers:
            (self.folder / f"covers{cover}").mkdir(parents=True)
        (self.folder / "covers/tmp").chmod(0o1777)
        for path in sorted({Path(path).resolve() for path in paths if os.path.isdir(path)}):
            for above in reversed(path.parents):
                if above in covers or not above.stat().st_mode & stat.S_IXOTH:
                    covers.add(above)
                    (self.folder / f"covers{path}").mkdir(parents=True, exist_ok=True)
                    yield shlex.join(["mount", "--rbind", str(path), f"covers{path}"])
                    break
        for cover in map(str, covers):
            yield shlex.join(["mount", "--no-canonicalize", "--rbind", f"covers{cover}", cover])

    @contextmanager
    def network(self):
        """The sockets, threads and processes that are made meanwhile are on the stage's."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as ours, open(self._network_path()) as its:
            assert setns(its.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(ours.fileno(), 0) == 0

    def _network_path(self):
        return f"/proc/{self.shell.pid}/ns/net"

    def pids(self):
        """As the test sees them."""
        files = self.cgroup.rglob("cgroup.procs")
        return {int(pid) for file in files for pid in file.read_text().split()}
