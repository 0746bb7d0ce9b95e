"""A guest's one boot: it makes every recording, and leaves them in the share for the tests."""

import copy
import json
import shlex
import shutil
from functools import cache
from itertools import chain

from guests import golang, waiting
from guests.builds import BUILDS, PROGRAMS
from guests.machines import settings_of, vagrant_run
from guests.probing import jobs_of

from support.profiler import EBPFPROF
from support.profiles import Recorded
from support.tools import run, tool

AWKWARD_ARGUMENTS = ["", "two words", "'\"$HOME`\\", "line\nbreak", "--", "é"]
EVERY_BYTE = bytes(range(256)) * 1024
REPLAYED_GUEST = "arm"
DOCTORED_GUEST = "x86_64"
CONFINED_GUESTS = ("x86_64-5.10", "i386")  # the oldest kernel, and one without BTF
# The host's would add names, but only while it has the very libc that a guest has.
_HIDE = '[ ! -d /usr/lib/debug ] || mount -t tmpfs none /usr/lib/debug; exec "$@"'
_WITHOUT_DEBUG_FILES = ("unshare", "--map-root-user", "--mount", "sh", "-ec", _HIDE, "-")
_ALIASES = ("on-cpu1", "in-service", "outsider", "insider", "nested")


def _recorder(guest, name):
    commands = [f"/opt/{build.name} {shlex.join(build.cases)}" for build in BUILDS[guest][name]]
    if name == "raw":
        script = "; ".join([*commands, "sh stock.sh", "sh system.sh"])
        # A recorder under emulation lags, and would hear of a new interpreter too late.
        python = "mkfifo /tmp/busy; python3 busy.py /tmp/busy </dev/null &"
        return f"{python} echo {shlex.quote(script)} | sh capture.sh raw --all"
    options = ["--raw", f"{name}.capture"] if guest == REPLAYED_GUEST else []
    options += ["--loader", name, "-o", f"{name}.pb.gz", "--stats", f"{name}.json"]
    recorder = ["ebpfprof", "-F", "199", *options]
    command = shlex.join([*recorder, "--", "sh", "-c", "; ".join(commands)])
    return f"{command} >{name}.out 2>{name}.err; echo $? >{name}.status"


def _script(guest):
    """Starting ebpfprof takes seconds under emulation, so a recording holds many processes."""
    return "\n".join(
        [
            "cp -r opt /",  # each read from the share is a trip to the host
            *(f"ln -s /opt/{BUILDS[guest]['libbpf'][0].name} /tmp/{alias}" for alias in _ALIASES),
            *(_recorder(guest, name) for name in BUILDS[guest]),
            *(job.command() for job in jobs_of(guest)),
            waiting.COMMAND,
            golang.command(guest),
            "sh confined.sh 2>confined.err" if guest in CONFINED_GUESTS else "",
            "sh doctor.sh 2>doctor.err" if guest == DOCTORED_GUEST else "",
            'exec python3 report.py "$@"',
        ]
    )


class Visit:
    def __init__(self, guest, share):
        tool(settings_of(guest)["qemu"])
        self.guest, self.share = guest, shutil.copytree(PROGRAMS, share)
        (share / "opt").mkdir(exist_ok=True)
        for build in chain(*BUILDS[guest].values()):
            build.compile(share / "opt")
        for job in jobs_of(guest):
            job.compile(share, share / "opt")
        waiting.compile_for(guest, share / "opt")
        golang.compile_for(guest, share / "opt")
        (share / "input").write_bytes(EVERY_BYTE)
        (share / "visit.sh").write_text(_script(guest))
        self.done = vagrant_run(guest, "--share", share, "--", "sh", "visit.sh", *AWKWARD_ARGUMENTS)
        self.recording, self.replayed = cache(self._recording), cache(self._replayed)

    def read(self, name):
        assert (self.share / name).exists(), self.done.stderr[-4000:].decode(errors="replace")
        return (self.share / name).read_text()

    def report(self):
        return json.loads(self.read("report.json"))

    def _recording(self, name):
        assert self.read(f"{name}.status") == "0\n", self.read(f"{name}.err")
        stats = json.loads(self.read(f"{name}.json"))
        assert stats["loader"] == name
        return Recorded(self.share / f"{name}.pb.gz", stats)

    def _replayed(self, name):
        """What the host makes of a capture."""
        assert self.read(f"{name}.status") == "0\n", self.read(f"{name}.err")
        root = vagrant_run(self.guest, "--print-root", text=True).stdout.removesuffix("\n")
        output, stats = self.share / f"{name}.host.pb.gz", self.share / f"{name}.host.json"
        options = ["--sysroot", root, "--sysroot", self.share, "-o", output, "--stats", stats]
        run(*_WITHOUT_DEBUG_FILES, EBPFPROF, "replay", self.share / f"{name}.capture", *options)
        return Recorded(output, json.loads(stats.read_text()))

    def case(self, name, build, case):
        """The part of a recording that one child of cases.c gave."""
        recorded = self.replayed(name) if name == "raw" else self.recording(name)
        runs = {key: rest for key, *rest in map(str.split, self.read(f"{name}.out").splitlines())}
        pid, status = map(int, runs[f"{build.name}/{case}"])
        assert status == 0
        return labelled(recorded, "pid", pid)


def labelled(recorded, label, value):
    part = copy.copy(recorded)
    part.stacks = [stack for stack in recorded.stacks if stack.labels[label] == value]
    return part
