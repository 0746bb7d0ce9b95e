"""The traces and heap profiles that each guest makes."""

import shlex
from typing import NamedTuple

from guests.machines import settings_of

from support.tools import run

_TRACE = "trace --func t_* --args t_leaf=int,str,int,int,int --result int --log {name}.log"
_HEAP = "--mode heap --sample-bytes 1"
_FLAGS = {"arm": ["-marm"], "arm64": ["-mbranch-protection=standard"]}


class Job(NamedTuple):
    name: str
    cpu: str  # of the program
    options: str

    def compile(self, programs, folder):
        flags = [
            "-O2",
            "-static",
            "-funwind-tables",
            "-Wl,--eh-frame-hdr",
            *_FLAGS.get(self.cpu, []),
        ]
        compiler = f"{settings_of(self.cpu)['triple']}-gcc"
        run(compiler, *flags, programs / "probes.c", "-o", folder / f"probes-{self.cpu}")

    def command(self):
        name = self.name
        files = ["-o", f"{name}.pb.gz", "--stats", f"{name}.json", "--no-inline"]
        words = ["ebpfprof", *self.options.format(name=name).split(), *files]
        command = shlex.join([*words, "--", f"/opt/probes-{self.cpu}"])
        return f"{command} >{name}.out 2>{name}.err; echo $? >{name}.status"


def jobs_of(guest):
    cpu = guest.partition("-")[0]
    jobs = [Job("trace", cpu, _TRACE)]
    if guest != "x86_64":  # which has nothing that the host and the oldest kernel lack
        jobs.append(Job("heap", cpu, _HEAP))
    if guest == "arm64":
        jobs.append(Job("32-bit", "arm", _TRACE))
    return jobs
