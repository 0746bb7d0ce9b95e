"""A perf map has no times, so where an address is reused a sample gets the right name or none."""

import pytest

from ebpfprof.events import FilePiece
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.jit.formats import PerfMap

MS = 1_000_000


class File:
    content, now, written_at = b"1000 10 old\n", 1000 * MS, 0

    def read(self, pid, path, offset, size):
        data = self.content[offset : offset + size]
        return FilePiece(self.now, len(self.content), data, self.written_at)


@pytest.mark.parametrize(
    ("added", "meanwhile"),
    [
        (b"1000 10 new\n", b"old"),
        (b"1000 10 new\n2000 10 other\n", b"[unknown]"),
        (b"1000 10 brief\n1000 10 new\n", b"[unknown]"),
    ],
)
def test_between_the_last_reading_and_the_last_write(added, meanwhile):
    file = File()
    listing = PerfMap(RuntimeContext(None, None, True, file), 1, "map")
    assert listing.find(0x1000, file.now).name == b"old"
    file.content, file.written_at, file.now = file.content + added, 1100 * MS, 1200 * MS
    assert listing.find(0x1000, 1010 * MS).name == meanwhile
    assert listing.find(0x1000, 1110 * MS).name == b"new"
