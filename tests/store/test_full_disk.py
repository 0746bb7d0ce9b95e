"""A store on a small file system of its own, which fills up."""

import os
from contextlib import suppress

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.store.writer import StoreWriter

from support.tools import go_pprof, run
from support.windows import AMPLE, HOUR, NOON, sample, stored, window

pytestmark = pytest.mark.live


@pytest.fixture
def disk(tmp_path):
    run("mount", "-t", "tmpfs", "-o", "size=1m", "none", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def fill(disk):
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2 << 20))


def test_a_full_disk_costs_only_its_own_windows(disk, caplog):
    caplog.set_level("INFO")
    folder = disk / "store"
    writer = StoreWriter(str(folder), AMPLE)

    def write(start_s):
        """A name that does not fit in what is left of any page."""
        name = os.urandom(30_000).hex()
        writer.submit(window(NOON + start_s, sample(name, 1), sample("common", 1)))
        writer.flush()
        return {name: 1}

    kept = write(0) | write(10)
    fill(disk)
    for start_s in (20, 30, HOUR, HOUR + 10):
        write(start_s)
    assert stored(folder) == kept | {"common": 2}
    (disk / "filler").unlink()
    kept |= write(HOUR + 20)
    writer.close()

    assert writer.counts()[:2] == (3, 4)
    assert stored(folder) == kept | {"common": 3}
    assert "Total samples = 6s" in go_pprof("-top", *folder.glob("cpu/*"))
    failure, recovery = caplog.messages
    assert "no space left on device" in failure
    assert "again" in recovery
    assert not list(folder.rglob(".draft*"))


def test_starting_on_a_full_disk(disk):
    StoreWriter(str(disk / "old"), AMPLE).close()
    fill(disk)
    StoreWriter(str(disk / "old"), AMPLE).close()
    with pytest.raises(ProfilerError, match="no space left on device"):
        StoreWriter(str(disk / "new"), AMPLE)
    assert not list((disk / "new").iterdir())
