"""Boots a guest once to run all its jobs, and reads the results from the shared folder."""

import copy
import json
import shutil
from functools import cache

from guests.cases import BUILDS
from guests.jobs import prepare_job
from guests.machines import PROGRAMS, settings_of, vagrant_run

from support.profiler import EBPFPROF
from support.profiles import Recorded
from support.tools import run, tool

AWKWARD_ARGUMENTS = ["", "two words", "'\"$HOME`\\", "line\nbreak", "--", "é"]
EVERY_BYTE = bytes(range(256)) * 1024

# The host's debug files would add names, but only while it has exactly the guest's libc.
_HIDE = '[ ! -d /usr/lib/debug ] || mount -t tmpfs none /usr/lib/debug; exec "$@"'
_WITHOUT_DEBUG_FILES = ("unshare", "--map-root-user", "--mount", "sh", "-ec", _HIDE, "-")
# Names under which the scripts in programs/ run cases.c.
_ALIASES = ("on-cpu1", "in-service", "outsider", "insider", "nested")


class Boot:
    def __init__(self, guest, jobs, share, timeout=600):
        tool(settings_of(guest)["qemu"])
        self.guest, self.share = guest, shutil.copytree(PROGRAMS, share)
        (share / "opt").mkdir()
        script = [
            "cp -r opt /",  # reads from the share are slow
            *(f"ln -s /opt/{BUILDS[guest]['libbpf'][0].name} /tmp/{alias}" for alias in _ALIASES),
            *(prepare_job(job, guest, share / "opt") for job in jobs),
            'exec python3 report.py "$@"',
        ]
        (share / "input").write_bytes(EVERY_BYTE)
        (share / "jobs.sh").write_text("\n".join(script))
        self.done = vagrant_run(
            guest,
            "--share",
            share,
            f"--timeout={timeout}",
            "--",
            "sh",
            "jobs.sh",
            *AWKWARD_ARGUMENTS,
        )
        self.recording, self.replayed = cache(self._recording), cache(self._replayed)

    def read(self, name):
        assert (self.share / name).exists(), self.done.stderr[-4000:].decode(errors="replace")
        return (self.share / name).read_text()

    def report(self):
        return json.loads(self.read("report.json"))

    def _recording(self, name):
        assert self.read(f"{name}.status") == "0\n", self.read(f"{name}.err")
        stats = json.loads(self.read(f"{name}.json"))
        assert stats["loader"] == ("bcc" if name == "bcc" else "libbpf")
        return Recorded(self.share / f"{name}.pb.gz", stats)

    def _replayed(self, name):
        """The host's replay of one of the guest's captures."""
        assert self.read(f"{name}.status") == "0\n", self.read(f"{name}.err")
        root = vagrant_run(self.guest, "--print-root", text=True).stdout.removesuffix("\n")
        output, stats = self.share / f"{name}.host.pb.gz", self.share / f"{name}.host.json"
        options = ["--sysroot", root, "--sysroot", self.share, "-o", output, "--stats", stats]
        run(*_WITHOUT_DEBUG_FILES, EBPFPROF, "replay", self.share / f"{name}.capture", *options)
        return Recorded(output, json.loads(stats.read_text()))

    def case(self, name, build, case):
        """The samples of the child of cases.c that ran one case."""
        recorded = self.replayed(name) if name == "raw" else self.recording(name)
        runs = {key: rest for key, *rest in map(str.split, self.read(f"{name}.out").splitlines())}
        pid, status = map(int, runs[f"{build.name}/{case}"])
        assert status == 0
        return labelled(recorded, "pid", pid)


def labelled(recorded, label, value):
    part = copy.copy(recorded)
    part.stacks = [stack for stack in recorded.stacks if stack.labels[label] == value]
    return part
