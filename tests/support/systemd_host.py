"""A host of the test's own: real systemd as PID 1, in new namespaces and a root of its own."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import ebpfprof

from support.containers import in_cgroup, new_cgroup
from support.profiler import TIMEOUT_S, wait_until
from support.tools import PROGRAMS, skip_without, tool

_NAMESPACES = ("--pid", "--mount", "--cgroup", "--uts", "--ipc", "--net")
_USERS = {"root": 0, "ebpfprof": 901, "shop": 902}


def installed_folders(*others):
    """All that the installed command needs of this host, with no folder inside another."""
    wanted = ["/usr", sys.prefix, sys.base_prefix, Path(ebpfprof.__file__).parent, *others]
    wanted += [path for path in sys.path if path.endswith("-packages")]
    folders = {Path(path) for path in wanted if os.path.isdir(path)}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def make_root(root):
    """Empty but for what programs expect. /usr is to be mounted."""
    for name in ("proc", "sys", "dev", "run", "root", "etc", "tmp", "var/tmp", "var/lib"):
        (root / name).mkdir(parents=True)
    for name in ("tmp", "var/tmp"):
        (root / name).chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("ld.so.cache", "os-release"):
        shutil.copy(f"/etc/{name}", root / "etc")
    users = _USERS.items()
    (root / "etc/passwd").write_text("".join(f"{u}:x:{n}:{n}::/:/bin/sh\n" for u, n in users))
    (root / "etc/group").write_text("".join(f"{u}:x:{n}:\n" for u, n in users))
    (root / "etc/machine-id").write_text(f"{os.urandom(16).hex()}\n")
    return root


class SystemdHost:
    """`root / "debug"` is its /usr/lib/debug."""

    def __init__(self, root):
        self.root, self.pid = make_root(root), None
        (root / "debug").mkdir()
        (root / "console").touch()
        for target in ("default", "sysinit", "basic", "shutdown"):
            self.put(f"/etc/systemd/system/{target}.target", "[Unit]\n")

    def put(self, path, text):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def configure(self, unit, *lines):
        """A service, or additions to one. What it says goes to `log(unit)`."""
        folder = "/etc/systemd/system"
        if not (self.root / f"{folder[1:]}/{unit}.service").exists():
            self.put(f"{folder}/{unit}.service", "[Service]\n")
        lines = ("[Service]", f"StandardOutput=append:/{unit}.log", *lines, "")
        self.put(f"{folder}/{unit}.service.d/test.conf", "\n".join(lines))

    def log(self, unit):
        path = self.root / f"{unit}.log"
        return path.read_text() if path.exists() else ""

    def run(self, *command):
        entering = [tool("nsenter"), "--target", self.pid, *_NAMESPACES, "--root", "--wd"]
        words = [*map(str, (*entering, *command))]
        return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)

    def systemctl(self, *arguments):
        done = self.run("systemctl", *arguments)
        logs = [path.read_text() for path in (self.root / "console", *self.root.glob("*.log"))]
        assert done.returncode == 0, "\n".join([done.stderr, *logs])
        return done.stdout.strip()

    def property_of(self, unit, name):
        return self.systemctl("show", "--value", "-p", name, unit)

    @contextmanager
    def booted(self, folders):
        if not os.path.exists("/lib/systemd/systemd"):
            skip_without("systemd")
        boot = ("sh", PROGRAMS / "boot.sh", self.root, *folders)
        with new_cgroup(2, self.root) as cgroup:
            command = in_cgroup(cgroup, "unshare", *_NAMESPACES, "--fork", "--kill-child", *boot)
            with subprocess.Popen(command, stdin=subprocess.DEVNULL) as parent:
                try:
                    wait_until(lambda: self._is_up(parent), interval_s=0.05)
                    yield self
                finally:
                    parent.send_signal(signal.SIGKILL)
                    # A process that is exiting is not listed, but keeps its cgroup busy.
                    wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())

    def _is_up(self, parent):
        assert parent.poll() is None, (self.root / "console").read_text()
        self.pid = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().strip()
        # Before it has changed its root, systemctl would reach the real host's systemd.
        if not self.pid or Path(f"/proc/{self.pid}/comm").read_text() != "systemd\n":
            return False
        return self.run("systemctl", "is-system-running").returncode == 0
