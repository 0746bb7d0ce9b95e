"""An isolated host for a test, on which pids, paths, ports and host names can be anything.

It has its own PID, mount, cgroup and network namespaces, and only loopback. So `--all` samples only
what the test has started, and no address leads off the machine. Its shell runs as an unprivileged
user who may use the real sudo.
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
_OWN_FOLDERS = ("/root", "/srv", "/tmp", "/var/lib")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Sandbox(Profiler):
    """Its /etc, /root, /srv, /tmp and /var/lib are stored under `folder`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.home = folder / HOME[1:]

    def open(self):
        tool("sudo")
        for path in (*_OWN_FOLDERS, "/etc", "/etc-work", f"{HOME}/bin"):
            (self.folder / f".{path}").mkdir(parents=True)
        (self.folder / "tmp").chmod(0o1777)
        os.chown(self.home, USER.pw_uid, USER.pw_gid)
        (self.home / ".venv").symlink_to(sys.prefix)
        (self.folder / "etc/hosts").write_text(f"127.0.0.1 {' '.join(HOSTS)}\n")
        (self.folder / "etc/sudoers").write_text(
            f'Defaults !fqdn, !syslog, !use_pty, secure_path="{_PATH}"\n'
            'Defaults env_keep += "EBPFPROF_*"\n'
            "ALL ALL=(ALL) NOPASSWD: ALL\n"
        )
        self.cgroup = self.enter_context(new_cgroup(2, self.folder))
        events = self.cgroup / "cgroup.events"
        self.callback(wait_until, lambda: "populated 0" in events.read_text())
        namespaces = (*NEW_NAMESPACES, "--mount-proc", "--net", "--cgroup")
        self.shell = self.spawn(
            *in_cgroup(self.cgroup, *namespaces, "sh", "-ec", "\n".join(self._boot_commands())),
            env={"PATH": _PATH, "HOME": HOME, "LANG": "C.UTF-8", "BROWSER": "true"},
            bufsize=0,
        )
        assert self.shell.stdout.readline() == b"ready\n"
        with self.network(), socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

    def _boot_commands(self):
        yield "mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=etc-work overlay /etc"
        yield "umount --lazy /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup"
        yield from self._private_mounts(
            sys.prefix, sys.base_prefix, *sys.path, *ebpfprof.__path__, CACHE
        )
        yield f"cd {HOME}; echo ready"
        user = f"--reuid {USER.pw_uid} --regid {USER.pw_gid} --clear-groups"
        yield f"exec setpriv {user} --pdeathsig keep bash -o pipefail"

    def _private_mounts(self, *needed):
        """Mounts over `_OWN_FOLDERS` and folders closed to the user, keeping `needed` visible."""
        covered = set(map(Path, _OWN_FOLDERS))
        for path in sorted({Path(path).resolve() for path in needed if os.path.isdir(path)}):
            for above in reversed(path.parents):
                if above in covered or not above.stat().st_mode & stat.S_IXOTH:
                    covered.add(above)
                    (self.folder / f".{path}").mkdir(parents=True, exist_ok=True)
                    yield shlex.join(["mount", "--rbind", str(path), f".{path}"])
                    break
        for path in sorted(covered):
            yield shlex.join(["mount", "--no-canonicalize", "--rbind", f".{path}", str(path)])

    @contextmanager
    def network(self):
        """Sockets, threads and processes created in this block use the sandbox's network."""
        setns = ctypes.CDLL(None).setns
        path = f"/proc/{self.shell.pid}/ns/net"
        with open("/proc/thread-self/ns/net") as ours, open(path) as theirs:
            assert setns(theirs.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(ours.fileno(), 0) == 0

    def pids(self):
        """Returns the sandbox's processes, by their pids in the test's namespace."""
        files = self.cgroup.rglob("cgroup.procs")
        return {int(pid) for file in files for pid in file.read_text().split()}
