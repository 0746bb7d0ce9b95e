"""How instructions.py reads valgrind's counts, and rewrites a capture."""

import os

from captures import inflated, write_uncompressed
from instructions import instructions_in

COUNTS = """cmd: python -m ebpfprof
events: Ir
fl=walk.c
fn=walk
10 700
11 30
fl=???
fn=adler32_z
0 5000
fn=crc32_z
0 4
summary: 5734
"""


def test_only_the_captures_checksum_is_left_out(tmp_path):
    (tmp_path / "counts").write_text(COUNTS)
    assert instructions_in(tmp_path / "counts") == 734


def test_a_rewritten_capture_is_uncompressed_and_private(tmp_path):
    raw, pieces = tmp_path / "capture.raw", [bytes(100_000), os.urandom(100_000)]
    write_uncompressed(raw, pieces)
    assert b"".join(inflated(raw)) == b"".join(pieces)
    assert raw.stat().st_size > 200_000
    assert raw.stat().st_mode & 0o077 == 0
