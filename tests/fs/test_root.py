"""No path leads out of a root, and only regular files are opened."""

import os

from ebpfprof.fs import Root, open_regular


def content(fd):
    if fd is None:
        return None
    with open(fd) as file:
        return file.read()


def test_no_path_leaves_a_root(tmp_path):
    inside = tmp_path / "root"
    inside.mkdir()
    (tmp_path / "file").write_text("outside")
    (inside / "file").write_text("inside")
    (inside / "up").symlink_to("../file")
    (inside / "absolute").symlink_to("/file")
    (inside / "out").symlink_to(tmp_path / "file")
    root = Root(str(inside))
    assert {content(root.open(p)) for p in ("/file", "../file", "up", "absolute")} == {"inside"}
    assert root.open("out") is None
    assert root.open("file\0junk") is None
    assert Root("/").open(f"/proc/self/root/{tmp_path}/file") is None


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path, "/dev/zero"):
        assert open_regular(str(path)) is Root("/").open(str(path)) is None
