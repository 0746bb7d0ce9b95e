import logging

import pytest

from ebpfprof.export.pusher import Pusher

from support.profiler import TIMEOUT_S, wait_until
from support.push_servers import Pyroscope
from support.push_windows import PERIOD_NS, named
from support.tools import run

pytestmark = pytest.mark.live

DISK_BYTES = 64 << 10


@pytest.fixture
def disk(tmp_path):
    run("mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2 * DISK_BYTES))


def test_delivery_goes_on_from_memory(disk, caplog):
    fill(disk)
    with Pyroscope() as server:
        pusher = Pusher(server.endpoint(), str(disk), 1 << 20)
        for name in "abc":
            pusher.submit(named(name))
        pusher.close(TIMEOUT_S)
    assert server.total("cpu") == 3 * PERIOD_NS
    (line,) = caplog.messages
    assert "no space left on device" in line
    assert not list(disk.glob("*/*"))


@pytest.mark.parametrize(("mended", "survivors"), [(True, "abc"), (False, "a")])
def test_what_survives_a_restart(disk, caplog, mended, survivors):
    caplog.set_level(logging.INFO)
    server = Pyroscope()
    pusher = Pusher(server.endpoint(), str(disk), 1 << 20)
    pusher.submit(named("a"))
    wait_until(lambda: list(disk.glob("*/*.parcel")))
    fill(disk)
    pusher.submit(named("b"))
    pusher.submit(named("c"))
    wait_until(lambda: pusher.counts().queued == 3 and "no space" in caplog.text)
    if mended:
        (disk / "filler").unlink()
    pusher.close(TIMEOUT_S)
    assert ("neither spooled nor delivered: 2" in caplog.text) != mended
    with server:
        Pusher(server.endpoint(), str(disk), 1 << 20).close(TIMEOUT_S)
    assert "".join(row.stack[0] for row in server.rows[::2]) == survivors
