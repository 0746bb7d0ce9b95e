"""Runs `ebpfprof trace`, and reads its log back."""

import re
from typing import NamedTuple

import pytest

from support.probing import full
from support.profiler import Profiler, with_defaults

both_loaders = pytest.mark.parametrize("tracer", ["libbpf", full("bcc")], indirect=True)

_LINE = re.compile(r" *([\d.]+) +(?:[\d.]+ [mu]?s)? \| ( *)(.*)")


class Tracer(Profiler):
    def command(self, *arguments):
        log = self.folder / "calls.log"
        defaults = {"--loader": self.loader, "--stats": self.stats, "--log": log}
        return [self.program, "trace", "-o", self.output, *with_defaults(defaults, arguments)]

    def finish(self, process, status=0):
        recorded = super().finish(process, status)
        recorded.log = (self.folder / "calls.log").read_text()
        recorded.functions = functions_of(recorded.stats)
        recorded.counts = {name: each["calls"] for name, each in recorded.functions.items()}
        recorded.tracks = tracks_of(recorded.log)
        return recorded


def functions_of(stats):
    return {each["name"]: each for each in stats["functions"] if each["calls"]}


class Track(NamedTuple):
    title: str
    nesting: str  # such as "a(b c(d)) e"


def tracks_of(log):
    return [
        Track(title, nesting(_LINE.fullmatch(line)[3] for line in lines))
        for title, *lines in (block.splitlines() for block in log.split("\n\n") if block)
    ]


def nesting(lines):
    """Shortens lines such as `f() {`, `g();` and `}`, which uftrace prints too, to `f(g)`."""
    words = [
        ")" if line.startswith("}") else line.partition("(")[0] + "(" * line.endswith("{")
        for line in lines
    ]
    return " ".join(words).replace("( ", "(").replace(" )", ")")
