"""A store through kills, damage, clock steps, expiry and concurrent use."""

import gzip
import io
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.profile.readers.load import load
from ebpfprof.store import blocks
from ebpfprof.store.reader import StoreSource
from ebpfprof.store.writer import MAX_WAITING_WINDOWS, Retention, StoreWriter

from support.windows import (
    AMPLE,
    DAY,
    HOUR,
    NOON,
    sample,
    seconds_by_stack,
    selection,
    store,
    stored,
    window,
)

YEARS = 3650 * DAY

# Forks a writer for each N, and kills it before its Nth change to the disk.
KILLER = """
import itertools, os, signal, sys
from ebpfprof.store.writer import Retention, StoreWriter
from support.windows import HOUR, NOON, sample, window

def write(folder, changes_left):
    def fatal(call):
        def counted(*arguments, **options):
            if not next(changes_left):
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)
        return counted
    os.fsync = lambda fd: None
    for name in ("fsync", "replace", "link", "unlink"):
        setattr(os, name, fatal(getattr(os, name)))
    writer = StoreWriter(folder, Retention(100 * HOUR, 1 << 30))
    for n, start in enumerate((0, 10, 20, HOUR)):
        writer.submit(window(NOON + start, sample(f"w{n}", 1)))
        writer.flush()
        os.write(1, b"+")
    writer.close()

for n in itertools.count():
    if not os.fork():
        write(f"{sys.argv[1]}/{n}", itertools.count(n, -1))
        os._exit(0)
    status = os.wait()[1]
    print("", status, flush=True)
    if status != signal.SIGKILL:
        break
"""


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def numbered(starts, first=0):
    return [window(start, sample(f"w{n}", 1)) for n, start in enumerate(starts, first)]


def once_each(numbers):
    return {f"w{n}": 1 for n in numbers}


def test_a_kill_at_any_step_neither_loses_nor_doubles_a_window(tmp_path):
    runs = subprocess.check_output(
        [sys.executable, "-c", KILLER, tmp_path], cwd=Path(__file__).parents[1], text=True
    ).splitlines()
    assert len(runs) > 20
    assert runs[-1] == "++++ 0"
    for n, run in enumerate(runs[:-1]):
        folder, confirmed = tmp_path / str(n), run.count("+")
        assert run.endswith(f" {signal.SIGKILL}")
        for path in folder.rglob("*.pb.gz"):
            assert load(str(path)).samples
        store(folder, [window(NOON + 2 * HOUR, sample("later", 1))])
        assert stored(folder) in [
            once_each(range(count)) | {"later": 1} for count in (confirmed, confirmed + 1)
        ]
        assert not list(folder.rglob(".draft*"))


def test_queries_beside_a_writer_see_each_window_once(tmp_path):
    store(tmp_path, [])
    windows = numbered(range(NOON, NOON + DAY, 300))
    writer = threading.Thread(target=store, args=(tmp_path, windows, Retention(8 * HOUR, 1 << 30)))
    writer.start()
    source, is_writing = StoreSource(str(tmp_path), warn=pytest.fail), True
    while is_writing:
        is_writing = writer.is_alive()
        seen = seconds_by_stack(source.merged(selection()))
        assert set(seen.values()) <= {1}
    assert once_each(range(288 - 96, 288)).items() <= seen.items()
    assert len(seen) <= 96 + 12


def test_retention_by_size_may_be_lowered(tmp_path):
    writer = StoreWriter(str(tmp_path), AMPLE)
    for n, each in enumerate(numbered(range(NOON, NOON + DAY, 300))):
        if n == 200:
            assert writer.counts().stored_bytes > 40_000
            writer.retention = AMPLE._replace(max_bytes=20_000)
        writer.submit(each)
        writer.flush()
    writer.close()
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.pb.gz"))
    assert writer.counts() == (288, 0, on_disk)
    assert 15_000 < on_disk <= 20_000
    kept = stored(tmp_path)
    assert kept == once_each(range(288 - len(kept), 288))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("step", [YEARS, -YEARS, -2 * HOUR])
def test_clock_steps_neither_wipe_nor_overwrite(tmp_path, caplog, step, restarts):
    retention = Retention(DAY, 1 << 30)
    before = numbered([NOON, NOON + HOUR])
    after = numbered([NOON + 2 * HOUR + step, NOON + 3 * HOUR + step], 2)
    for windows in (before, after) if restarts else (before + after,):
        store(tmp_path, windows, retention)
    assert stored(tmp_path) == once_each(range(4))
    [line] = caplog.messages
    assert "the clock" in line

    store(tmp_path, numbered([NOON + hours * HOUR + step for hours in (13, 23, 33)], 4), retention)
    assert stored(tmp_path) == once_each([4, 5, 6])


@pytest.mark.parametrize(
    ("damage", "readable"),
    [
        (lambda data: data[:-9], [0, 2]),
        (lambda data: data[:-30] + bytes(8) + data[-22:], [0, 2]),
        (lambda data: b"", [2]),
        (lambda data: gzip.compress(b"something else"), [2]),
    ],
)
def test_a_damaged_file_costs_only_itself(tmp_path, caplog, damage, readable):
    store(tmp_path, numbered([NOON, NOON + 10, NOON + HOUR]))
    [rollup], segment = tmp_path.glob("rollups/cpu/*"), min(tmp_path.glob("cpu/*"))
    rollup.write_bytes(damage(rollup.read_bytes()))
    assert stored(tmp_path) == once_each(range(3))
    assert caplog.messages == [f"{rollup} is damaged; its segment is read instead"]

    rollup.unlink()
    segment.write_bytes(damage(segment.read_bytes()))
    caplog.clear()
    assert stored(tmp_path) == once_each(readable)
    assert store(tmp_path, numbered([NOON + 2 * HOUR, NOON + 2 * HOUR + 10], 3)).failed == 0
    assert [line.partition(";")[0] for line in caplog.messages] == [f"{segment} is damaged"] * 2


@pytest.mark.parametrize("pattern", ["cpu/2*", "cpu/.draft*", "**/*[Nz]"])
def test_files_removed_under_a_writer(tmp_path, pattern):
    writer = StoreWriter(str(tmp_path), AMPLE)
    for n, each in enumerate(numbered(range(NOON, NOON + 40, 10))):
        if n == 2:
            for path in list(tmp_path.glob(pattern)):
                path.unlink()
        writer.submit(each)
        writer.flush()
    writer.close()
    assert stored(tmp_path) == once_each(range(4) if "draft" in pattern else [2, 3])


def test_a_stalled_disk_drops_windows_and_does_not_block(tmp_path, monkeypatch, caplog):
    writer = StoreWriter(str(tmp_path), AMPLE)
    stalled, released = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda fd: stalled.set() or released.wait())
    for each in numbered(range(NOON, NOON + MAX_WAITING_WINDOWS + 4)):
        writer.submit(each)
        assert stalled.wait(60)
    released.set()
    writer.close()
    assert writer.counts()[:2] == (MAX_WAITING_WINDOWS + 1, 3)
    assert len(caplog.messages) == 1


def test_one_agent_at_a_time(tmp_path):
    first = StoreWriter(str(tmp_path), AMPLE)
    with pytest.raises(ProfilerError, match="another agent is writing"):
        StoreWriter(str(tmp_path), AMPLE)
    first.close()
    assert store(tmp_path, [window(NOON)]).written == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "", "holds other files such as thesis.tex"),
        ("VERSION", "1.2.3\n", "another program's"),
        ("VERSION", "ebpfprof store 2\n", "upgrade ebpfprof"),
    ],
)
def test_foreign_folders_are_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ProfilerError, match=message):
        StoreWriter(str(tmp_path), AMPLE)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, text)]


def test_foreign_files_are_kept(tmp_path):
    others = [tmp_path / name for name in ("lost+found/a", "spool/b", "cpu/notes.pb.gz")]
    for path in others:
        if path.parent.name == "cpu":
            store(tmp_path, [])
        path.parent.mkdir()
        path.write_text("mine")
    store(tmp_path, numbered([NOON, NOON + HOUR]), Retention(DAY, 1))
    assert stored(tmp_path) == once_each([1])
    assert [path.read_text() for path in others] == ["mine"] * 3


def test_durations_that_add_up_to_more_than_64_bits():
    times = blocks.WindowTimes(0, 0, 0, (1 << 63) - 1, 1)
    packed = blocks.pack_block(blocks.Block(times.joined(times), b"", b""), times)
    assert [batch.times for batch in blocks.read_blocks(io.BytesIO(packed))] == [times]
