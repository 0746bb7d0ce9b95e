"""The profilers' commands. Each instance has a new folder for its files, and for all it caches."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import conda
from costs import EBPFPROF, Command, Cost
from workloads import PROGRAMS


class Tool:
    def __init__(self, parent: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self._at_home = ("env", f"HOME={self.folder}", f"XDG_CACHE_HOME={self.folder}/cache")


class Ours(Tool):
    def __init__(self, parent: Path, *options: object) -> None:
        super().__init__(parent)
        self.profile = self.folder / "profile.pb.gz"
        self._options = (*options, "-o", self.profile, "--stats", self.folder / "stats.json")

    def command(
        self, subcommand: str, *arguments: object, program: Command = (EBPFPROF,)
    ) -> Command:
        return (*self._at_home, *program, subcommand, *self._options, *arguments)

    def attach(self, pids: list[int], hertz: int, *options: object) -> Command:
        return self.command("record", "--pid", ",".join(map(str, pids)), "-F", hertz, *options)

    def stats(self) -> dict[str, Any]:
        return json.loads((self.folder / "stats.json").read_text())


class Perf(Tool):
    """With DWARF stacks of the default 8 KiB, and the same timer as ours."""

    def __init__(self, parent: Path) -> None:
        super().__init__(parent)
        self._data = self.folder / "perf.data"
        self._perf = (*self._at_home, "perf", "--buildid-dir", self.folder / "build-ids")

    def record(self, hertz: int, *arguments: object) -> Command:
        self._data.unlink(missing_ok=True)
        sampling = ("-e", "cpu-clock", "-F", hertz, "--call-graph", "dwarf")
        return (*self._perf, "record", *sampling, "-o", self._data, *arguments)

    def attach(self, pids: list[int], hertz: int, seconds: float) -> Command:
        return self.record(hertz, "-p", ",".join(map(str, pids)), "--", "sleep", seconds)

    def script(self, inlining: str) -> Command:
        return (*self._perf, "script", "-i", self._data, inlining)

    def samply(self) -> Command:
        samply = conda.installed(conda.SAMPLY) / "bin" / "samply"
        output = ("--save-only", "-o", self.folder / "samply.json.gz")
        return (*self._at_home, samply, "import", *output, self._data)

    @staticmethod
    def samples(recording: Cost) -> int:
        return int(re.search(r"\((\d+) samples\)", recording.said)[1])


def build(name: str, folder: Path) -> Path:
    """One of our C programs, as distributions build theirs: with no frame pointers."""
    flags = ("-O2", "-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-pthread")
    subprocess.run(["gcc", *flags, PROGRAMS / f"{name}.c", "-o", folder / name], check=True)
    return folder / name
