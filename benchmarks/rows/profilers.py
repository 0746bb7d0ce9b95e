"""The profilers' command lines. Each instance has a new folder for its files and its caches."""

import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from costs import EBPFPROF, Command, Cost
from workloads import conda

import ebpfprof
from ebpfprof.profile.model import MANAGED_PATHS

UNNAMED = dict.fromkeys(MANAGED_PATHS, ("[unknown]",))
UNNAMED["[java]"] = ("[unknown Java method]", "Interpreter")


class ProfilerFolder:
    def __init__(self, parent: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.environment = ("env", f"HOME={self.folder}", f"XDG_CACHE_HOME={self.folder}/cache")

    def clear_cache(self) -> None:
        shutil.rmtree(self.folder / "cache", ignore_errors=True)


class Ours(ProfilerFolder):
    def __init__(self, parent: Path, *options: object) -> None:
        super().__init__(parent)
        self.profile = self.folder / "profile.pb.gz"
        self._options = (*options, "-o", self.profile, "--stats", self.folder / "stats.json")

    def command(
        self, subcommand: str, *arguments: object, program: Command = (EBPFPROF,)
    ) -> Command:
        return (*self.environment, *program, subcommand, *self._options, *arguments)

    def attach(self, pids: list[int], hertz: int, *options: object) -> Command:
        return self.command("record", "--pid", ",".join(map(str, pids)), "-F", hertz, *options)

    def stats(self) -> dict[str, Any]:
        return json.loads((self.folder / "stats.json").read_text())


class Perf(ProfilerFolder):
    """With DWARF stacks of the default 8 KiB, and by default the same timer as ours."""

    def __init__(self, parent: Path, event: str = "cpu-clock") -> None:
        super().__init__(parent)
        self._event = event
        self._data = self.folder / "perf.data"
        self._perf = (*self.environment, "perf", "--buildid-dir", self.folder / "build-ids")

    def record(self, hertz: int, *arguments: object) -> Command:
        self._data.unlink(missing_ok=True)
        sampling = ("-e", self._event, "-F", hertz, "--call-graph", "dwarf")
        # Its build id cache costs it time, and its hard links would invalidate our cache's entries.
        output = ("--no-buildid-cache", "-o", self._data)
        return (*self._perf, "record", *sampling, *output, *arguments)

    def attach(self, pids: list[int], hertz: int, seconds: float) -> Command:
        return self.record(hertz, "-p", ",".join(map(str, pids)), "--", "sleep", seconds)

    def script(self) -> Command:
        return (*self._perf, "script", "-i", self._data, "--no-inline")

    def samply(self) -> Command:
        samply = conda("samply") / "bin" / "samply"
        output = ("--save-only", "-o", self.folder / "samply.json.gz")
        return (*self.environment, samply, "import", *output, self._data)

    @staticmethod
    def samples(recording: Cost) -> int:
        if not (found := re.search(r"\((\d+) samples\)", recording.stderr)):
            raise RuntimeError("perf has recorded no samples: give more --seconds")
        return int(found[1])


def named_shares(profile: Path) -> dict[str, float]:
    """For each runtime of `UNNAMED` that is in the profile, the share of its frames with names."""
    frames, named = Counter[str](), Counter[str]()
    for stack in ebpfprof.load(profile).stacks():
        for frame in stack.frames:
            if frame.binary in UNNAMED:
                frames[frame.binary] += stack.weight
                named[frame.binary] += stack.weight * (frame.function not in UNNAMED[frame.binary])
    return {runtime: named[runtime] / weight for runtime, weight in frames.items()}
