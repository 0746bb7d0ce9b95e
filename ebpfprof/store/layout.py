"""The names of a store's files."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from ebpfprof.errors import ProfilerError
from ebpfprof.store.window import KINDS

DEFAULT_FOLDER = "/var/lib/ebpfprof"
VERSION = 1
VERSION_FILE = "VERSION"
VERSION_TEXT = f"ebpfprof store {VERSION}\n".encode()
ROLLUPS = "rollups"
SECOND_NS = 10**9
HOUR_NS = 3600 * SECOND_NS

_NAME = re.compile(r"([0-9]{8}T[0-9]{6}Z)-([0-9]{1,18})\.pb\.gz")


class Segment(NamedTuple):
    """A file of windows of one kind, which all start in one hour of UTC."""

    clock_ms: int  # when it was created, on the `RetentionClock`
    kind: str
    start_s: int  # of its first window

    def path(self, folder: str) -> str:
        start = datetime.fromtimestamp(self.start_s, UTC)
        return os.path.join(folder, self.kind, f"{start:%Y%m%dT%H%M%SZ}-{self.clock_ms}.pb.gz")

    def rollup_path(self, folder: str) -> str:
        """Roll-ups have their own folder, so that `go tool pprof cpu/*` counts nothing twice."""
        return self.path(os.path.join(folder, ROLLUPS))

    def may_overlap(self, since_ns: int, until_ns: int) -> bool:
        start_ns = self.start_s * SECOND_NS
        return start_ns < until_ns and since_ns < start_ns - start_ns % HOUR_NS + HOUR_NS


def segments_in(folder: str) -> list[Segment]:
    """Returns the segments, oldest first. Ignores files with other names."""
    segments = []
    for kind in KINDS:
        for name in names_in(os.path.join(folder, kind)):
            if match := _NAME.fullmatch(name):
                with suppress(ValueError):  # not a valid date
                    start_s = int(datetime.fromisoformat(match[1]).timestamp())
                    segments.append(Segment(int(match[2]), kind, start_s))
    return sorted(segments)


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def is_store(folder: str) -> bool:
    """Raises ProfilerError for a store that this release cannot read."""
    path = os.path.join(folder, VERSION_FILE)
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        match = re.fullmatch(rb"ebpfprof store ([1-9][0-9]*)\s*", file.read(100))
    if not match:
        raise ProfilerError(
            f"{path} is damaged or another program's: choose another folder, or if this is a "
            f"store, put `{VERSION_TEXT.decode().strip()}` in that file"
        )
    if int(match[1]) > VERSION:
        raise ProfilerError(
            f"the store {folder} has version {int(match[1])}, and this ebpfprof knows "
            f"{VERSION}: upgrade ebpfprof"
        )
    return True
