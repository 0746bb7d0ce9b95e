"""The frames that a walk has found so far."""

from typing import Final

from ebpfprof.native import BytesWriter, i64, read_i32_le, write_i32_le
from ebpfprof.unwind.runtime import Trail
from ebpfprof.unwind.sites import Site, SiteTable

MAX_FRAMES: Final = 16384
SITE_BYTES: Final = 4


class FramesFound:
    def __init__(self, table: SiteTable) -> None:
        self.count: i64 = 0
        self.sp: i64 = 0  # of the last
        self.trail: Trail | None = None  # kept only for runtimes
        self._table = table
        self._numbers = BytesWriter()

    def start(self, sp: i64, trail: Trail | None) -> None:
        self.count, self.sp, self.trail = 0, sp, trail
        self._numbers.truncate(0)

    def add(self, site: Site, sp: i64) -> None:
        write_i32_le(self._numbers, site.number)
        self.count += 1
        self.sp = sp
        if self.trail is not None:
            self.trail.add(site, sp)

    def numbers(self) -> bytes:
        return self._numbers.getvalue()

    def go_back(self, count: i64, sp: i64) -> None:
        """To an earlier state. The steps from its last frame on have not been taken after all."""
        if count < self.count:
            numbers = self.numbers()
            for index in range(count - 1, self.count - 1):
                self._table.sites[i64(read_i32_le(numbers, SITE_BYTES * index))].steps -= 1
            self._numbers.truncate(SITE_BYTES * count)
            self.count, self.sp = count, sp
            if self.trail is not None:
                self.trail.cut(count)
