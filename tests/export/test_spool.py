import errno
import logging
import os
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebpfprof.errors import ProfilerError
from ebpfprof.export.log import ThrottledLog
from ebpfprof.export.spool import MAX_UNSAVED_BYTES, Spool

ONE = 24 + 1  # what a batch of one byte takes


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "root" / "endpoint"


def opened(folder, contents=b"", max_bytes=1 << 20):
    """With a batch for each byte."""
    spool = Spool(str(folder), max_bytes, ThrottledLog("name"))
    for byte in contents:
        spool.put(bytes([byte]))
    return spool


def drain(spool):
    taken = b""
    while spool:
        with spool.oldest() as batches:
            for batch in batches:
                taken += batch.content
                spool.remove(batch.name)
    return taken


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def test_files_are_private_and_as_documented(folder):
    opened(folder, b"a")
    (file,) = folder.iterdir()
    assert file.read_bytes() == b"ebpfpush" + struct.pack("<IIQ", 1, zlib.crc32(b"a"), 1) + b"a"
    modes = [path.stat().st_mode & 0o777 for path in (folder.parent, folder, file)]
    assert modes == [0o700, 0o700, 0o600]


def test_order_survives_restarts_whatever_the_files_times(folder):
    opened(folder, b"abcdefghijk")
    for age, file in enumerate(sorted(folder.iterdir())):
        os.utime(file, (1000 - age, 1000 - age))
    opened(folder, b"lm")
    spool = opened(folder)
    assert (len(spool), spool.size) == (13, 13 * ONE)
    assert drain(spool) == b"abcdefghijklm"
    assert (spool.size, list(folder.iterdir())) == (0, [])


def test_the_oldest_batches_are_dropped_first(folder, caplog):
    spool = opened(folder, b"abcde", max_bytes=3 * ONE)
    assert (spool.dropped, len(list(folder.iterdir())), len(caplog.messages)) == (2, 3, 1)
    assert drain(opened(folder, max_bytes=2 * ONE)) == b"de"


def test_a_batch_being_sent_is_not_dropped(folder):
    spool = opened(folder, b"ab", max_bytes=2 * ONE)
    with spool.oldest():
        spool.put(b"c")
    assert (drain(spool), spool.dropped) == (b"ac", 1)


def test_a_batch_larger_than_the_spool_evicts_nothing(folder, caplog):
    spool = opened(folder, b"ab", max_bytes=100)
    spool.put(bytes(100))
    assert (drain(spool), spool.dropped) == (b"ab", 1)
    assert "allow the spool more" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:-1] + b"?", "checksum"),
        (lambda data: data + b"?", "checksum"),
        (lambda data: bytes(len(data)), "not a spool file"),
        (lambda data: data[:8] + b"\2" + data[9:], "version 2, and ours is 1"),
    ],
)
def test_a_damaged_file_costs_itself_and_one_line(folder, caplog, damage, message):
    opened(folder, b"abc")
    file = sorted(folder.iterdir())[1]
    file.write_bytes(damage(file.read_bytes()))
    spool = opened(folder)
    assert (drain(spool), spool.dropped, list(folder.iterdir())) == (b"ac", 1, [])
    (line,) = caplog.messages
    assert str(file) in line
    assert message in line


def test_drafts_are_cleared_and_other_files_left_alone(folder):
    opened(folder, b"a")
    (folder / "0000000000000002-00000000.parcel.draft").write_text("torn")
    (folder / "notes").write_text("not ours")
    assert drain(opened(folder)) == b"a"
    assert [file.name for file in folder.iterdir()] == ["notes"]


def test_a_deleted_folder_is_made_again(folder):
    spool = opened(folder, b"a")
    shutil.rmtree(folder.parent)
    spool.put(b"b")
    assert (spool.unsaved, drain(spool), spool.dropped) == (0, b"b", 1)


def test_a_file_in_the_folders_place_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ProfilerError, match="not a directory"):
        opened(tmp_path / "file" / "endpoint")


def test_running_out_of_descriptors_is_not_damage(folder, monkeypatch):
    spool = opened(folder, b"a")
    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", failing(errno.EMFILE))
        with pytest.raises(OSError, match="Too many"):
            drain(spool)
    assert drain(spool) == b"a"


def test_what_the_disk_refuses_waits_in_bounded_memory(folder, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    spool, half = opened(folder, b"a", 1 << 30), MAX_UNSAVED_BYTES // 2
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", failing(errno.ENOSPC))
        for content in (b"b", b"c", b"d"):
            spool.put(content * half)
    assert (spool.unsaved, spool.dropped, len(list(folder.iterdir()))) == (2, 1, 1)
    spool.put(b"e")
    assert drain(opened(folder, max_bytes=1 << 30)) == b"a" + b"c" * half + b"d" * half + b"e"
    full, dropping, recovered = caplog.messages
    assert "no space left on device" in full
    assert "dropping the oldest" in dropping
    assert "can be written to again" in recovered


def test_a_batch_delivered_while_it_is_written_leaves_no_file(folder, monkeypatch):
    spool, replace, taken = opened(folder), os.replace, []

    def replace_after_delivery(*arguments, **options):
        taken.append(drain(spool))
        replace(*arguments, **options)

    monkeypatch.setattr(os, "replace", replace_after_delivery)
    spool.put(b"a")
    assert (b"".join(taken), list(folder.iterdir())) == (b"a", [])


def test_every_batch_is_taken_once_or_counted_as_dropped(folder):
    spool, taken = opened(folder, max_bytes=4 * ONE), b""
    with ThreadPoolExecutor() as pool:
        putting = pool.submit(lambda: [spool.put(bytes([byte])) for byte in range(256)])
        while not putting.done():
            taken += drain(spool)
    putting.result()
    taken += drain(spool)
    assert list(taken) == sorted(set(taken))
    assert (len(taken) + spool.dropped, spool.size, list(folder.iterdir())) == (256, 0, [])
