"""The frames of a walk, as packed site numbers and stack pointers."""

# Compiled with mypyc.

from typing import Final

from mypy_extensions import mypyc_attr

from ebpfprof.native import (
    BytesWriter,
    i32,
    i64,
    read_i32_le,
    read_i64_le,
    write_i32_le,
    write_i64_le,
)
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.sites import Site, SiteTable

MAX_FRAMES: Final = 16384
SITE_BYTES: Final = 4

_SP_BYTES: Final = 8


class FrameListBuilder:
    """The frames found so far. Its buffers are reused from walk to walk."""

    def __init__(self, table: SiteTable) -> None:
        self.table = table
        self.count: i64 = 0
        self.sp: i64 = 0  # of the last frame
        self._numbers = BytesWriter()
        self._sps = BytesWriter()
        self._keeps_sps = False  # only runtimes need them

    def start(self, sp: i64, keeps_sps: bool) -> None:
        self.count, self.sp, self._keeps_sps = 0, sp, keeps_sps
        self._numbers.truncate(0)
        self._sps.truncate(0)

    def add(self, site: Site, sp: i64) -> None:
        self._add(i64(site.number), sp)

    def add_runtime_site(self, site: Site, sp: i64) -> None:
        """Adds a site that a runtime has made."""
        self.table.intern(site)
        self.add(site, sp)

    def copy_from(self, frame_list: "FrameList", start: i64, end: i64) -> None:
        for index in range(start, end):
            self._add(frame_list.number(index), frame_list.sp(index))

    def numbers(self) -> bytes:
        return self._numbers.getvalue()

    def frame_list(self, outcome: Outcome) -> "FrameList":
        return FrameList(self, self.numbers(), self._sps.getvalue(), outcome)

    def roll_back(self, count: i64, sp: i64) -> None:
        """Returns to an earlier state, and uncounts the steps taken since."""
        if count < self.count:
            numbers = self.numbers()
            for index in range(count - 1, self.count - 1):
                self.table.sites[i64(read_i32_le(numbers, SITE_BYTES * index))].steps -= 1
            self._numbers.truncate(SITE_BYTES * count)
            if self._keeps_sps:
                self._sps.truncate(_SP_BYTES * count)
            self.count, self.sp = count, sp

    def _add(self, number: i64, sp: i64) -> None:
        write_i32_le(self._numbers, i32(number))
        if self._keeps_sps:
            write_i64_le(self._sps, sp)
        self.count += 1
        self.sp = sp


@mypyc_attr(acyclic=True)
class FrameList:
    """The frames of a finished walk, leaf first."""

    def __init__(
        self, builder: FrameListBuilder, numbers: bytes, sps: bytes, outcome: Outcome
    ) -> None:
        self.numbers = numbers
        self.count: i64 = len(numbers) // SITE_BYTES
        self.outcome = outcome
        self._builder = builder
        self._sps = sps

    def number(self, index: i64) -> i64:
        return i64(read_i32_le(self.numbers, SITE_BYTES * index))

    def site(self, index: i64) -> Site:
        return self._builder.table.sites[self.number(index)]

    def sp(self, index: i64) -> i64:
        return read_i64_le(self._sps, _SP_BYTES * index)

    def new_builder(self) -> FrameListBuilder:
        """Returns an empty builder for an edited version. This list stays valid."""
        self._builder.start(0, True)
        return self._builder
