"""Runs `ebpfprof report` in this process, and reads its tables and those of `go tool pprof`."""

import re

from ebpfprof.cli import report as command
from ebpfprof.errors import ProfilerError
from ebpfprof.profile import pprof

from support.tools import go_pprof


class Report:
    """Returns what was printed, or the error. Standard error is kept in `stderr`."""

    def __init__(self, capfd):
        self._capfd = capfd
        self.shown = self.stderr = ""

    def __call__(self, *words, status=0):
        refusal = ""
        try:
            ended_with = command.main(list(map(str, words)))
        except ProfilerError as error:
            ended_with, refusal = error.exit_status, str(error)
        self.shown, self.stderr = self._capfd.readouterr()
        assert ended_with == status, refusal
        return refusal or re.sub(" +", " ", self.shown)

    def top(self, *words):
        """The total, and rows of name, self and total."""
        self(*words, "--exact", "-n", "0")
        rows = re.findall(r"(?m)^ *([-+]?\d+) +\S+% +([-+]?\d+) +\S+%  (.+?)(?:  .*)?$", self.shown)
        whole = re.search(r"\d+", self.shown)[0]
        return int(whole), [(name, int(own), int(total)) for own, total, name in rows]


def go_top(*words, unit="ns"):
    text = go_pprof("-top", "-nodefraction=0", f"-unit={unit}", *words)
    rows = re.findall(r"(?m)^ *(-?\d+)\w* +\S+% +\S+% +(-?\d+)\w* +\S+%  (.+)$", text)
    whole = re.search(r"of (\d+)\w* total", text)[1]
    plain = re.compile(r" \((partial-)?inline\)$")
    return int(whole), [(plain.sub("", name), int(own), int(total)) for own, total, name in rows]


def save(path, profile):
    path.write_bytes(b"".join(pprof.encode(profile)))
    return path
