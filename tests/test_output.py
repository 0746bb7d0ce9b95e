"""Atomic replacement of files."""

import os

import pytest

from ebpfprof.output import replace_file


def replace(path, chunks):
    replace_file(str(path), chunks, mode=0o600, draft_name=".draft", is_synced=True)


def test_a_symlink_and_an_old_draft_are_replaced_and_not_followed(tmp_path):
    other, path = tmp_path / "other", tmp_path / "file"
    other.write_text("other")
    path.symlink_to(other)
    (tmp_path / ".draft").symlink_to(other)
    replace(path, [b"ne", b"w"])
    assert (path.read_text(), path.lstat().st_mode, other.read_text()) == ("new", 0o100600, "other")
    assert sorted(os.listdir(tmp_path)) == ["file", "other"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def chunks():
        yield b"new"
        raise OSError("disk full")

    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"):
        replace(path, chunks())
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])
