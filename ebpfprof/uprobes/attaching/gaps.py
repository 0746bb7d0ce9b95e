"""The times during which a target ran code whose probes were not attached."""

import os
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from ebpfprof.events import Diagnostics
from ebpfprof.text import printable

_MAX_LISTED = 100


class ProbeGap(NamedTuple):
    """The field names are keys of `--stats`."""

    pid: int
    file: str
    after: str  # a "fork", a "load", a "pause", a "move" into the target, or an "exit"
    nanoseconds: int
    failure: str  # why the probes were never attached, or were lost; empty if only late


def stall_message(paths: Collection[str]) -> str:
    first, others = next(iter(paths)), f" and {len(paths) - 1:,} more" * (len(paths) > 1)
    return (
        f"cannot read {printable(first)}{others} to set probes: its file system does not answer; "
        "check the mount, and try again when it does"
    )


class ProbeGaps:
    def __init__(self) -> None:
        self.lost_probes: set[int] = set()  # processes that have lost probes, or may have
        self.stalled: dict[str, None] = {}  # the paths of files that could not be read
        self._first: list[ProbeGap] = []
        self._closed: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._longest: ProbeGap | None = None

    def add(self, gap: ProbeGap) -> None:
        if len(self._first) < _MAX_LISTED:
            self._first.append(gap)
        if gap.failure:
            self._failures[gap.failure] += 1
            return
        self._closed[gap.after] += 1
        if self._longest is None or gap.nanoseconds > self._longest.nanoseconds:
            self._longest = gap

    def add_loss(self, pid: int, file: str, after: str, failure: str) -> None:
        self.lost_probes.add(pid)
        self.add(ProbeGap(pid, file, after, 0, failure))

    def add_stall(self, pid: int, file: str, after: str) -> None:
        if len(self.stalled) < _MAX_LISTED:
            self.stalled[file] = None
        self.add(ProbeGap(pid, file, after, 0, "its file system does not answer"))

    def diagnostics(self) -> Diagnostics:
        lines = []
        if longest := self._longest:
            causes = ", ".join(
                f"{count:,} after a {cause}" for cause, count in self._closed.items()
            )
            lines.append(
                f"Gaps until probes were in place, in which events were missed: {causes}. The "
                f"longest was {longest.nanoseconds / 1e6:.1f} ms, for "
                f"{os.path.basename(longest.file)} in process {longest.pid}."
            )
        lines += [
            f"Gaps that never closed, because {failure}: {count:,}."
            for failure, count in self._failures.items()
        ]
        lines += [f"Warning: {stall_message(self.stalled)}."] if self.stalled else []
        count = self._closed.total() + self._failures.total()
        return Diagnostics(
            lines, {"gap_count": count, "gaps": [gap._asdict() for gap in self._first]}
        )
