"""The parts of the reader that need no recording: layouts of stripped builds, and garbage."""

import random
import struct

import pytest

from ebpfprof.binary.elf import Elf
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.listing.lists import (
    FRAME_BYTES,
    HEAD_BYTES,
    MAX_LISTED_FRAMES,
    ListedFrame,
    frame_at,
)
from ebpfprof.runtimes.listing.reader import Memory
from ebpfprof.runtimes.ruby.layout import Layout, read_build
from ebpfprof.runtimes.ruby.objects import Objects
from ebpfprof.runtimes.ruby.remote import list_frames

from support.runtimes import conda, matrix
from support.tools import run

START, WORDS = 1 << 16, 1024
ADDRESSES = {"symbols": START, "tls_offset": 0, "tls_words": 64}
LAYOUTS = [
    Layout(**ADDRESSES),
    Layout(**ADDRESSES, class_path=0, class_path_id=START + 8, embedded_text=16, line_table=120),
    Layout(**ADDRESSES, class_path=0, class_path_id=START + 8, vm=START + 16, shapes=8),
]
OBJECT_FLAGS = [2, 3, 5, 7, 0x1E, 0x2002, 0x2005, 0x12007, 0x101A, 0x201A, 0x601A, 0x701A]
FRAME_FLAGS = [0x11110003, 0x22220061, 0x55550083]


def build_of(path):
    with open(path, "rb") as file:
        return read_build(Elf(file.fileno()))


@pytest.mark.parametrize("version", matrix("3.2", "3.3", "3.4", "4.0", default=["4.0"]))
def test_stripping_hides_nothing_that_is_needed(version, tmp_path):
    library = conda(f"ruby={version}") / "lib/libruby.so"
    run("strip", "-o", tmp_path / "stripped", library)
    whole, stripped = build_of(library), build_of(tmp_path / "stripped")
    assert stripped.evaluator[0] == whole.evaluator[0]
    assert stripped.interpreter[0] == whole.interpreter[0]
    searched = {name: getattr(stripped.layout, name) for name in ("tls_offset", "tls_words")}
    assert stripped.layout == whole.layout._replace(**searched)
    assert 0 <= whole.layout.tls_offset - searched["tls_offset"] < 8 * searched["tls_words"]


class Garbage:
    """Words that often look like flags and pointers, so that reads get past the first check."""

    def __init__(self, generator):
        kinds = [
            lambda: START + 8 * generator.randrange(WORDS),
            lambda: START + 8 * generator.randrange(WORDS),
            lambda: generator.choice(OBJECT_FLAGS + FRAME_FLAGS),
            lambda: generator.randrange(64),
            lambda: generator.getrandbits(generator.choice([12, 33, 64])),
        ]
        words = [generator.choice(kinds)() for _ in range(WORDS)]
        frame = START + 8 * generator.randrange(64, WORDS - 70)
        words[3:7] = START + 32, START, (frame - START) // 8 + 70, frame  # a context of ten frames
        self.content = struct.pack(f"<{WORDS}Q", *words)
        self.by_flags = {
            flags: [START + 8 * n for n, word in enumerate(words) if word == flags] or [0]
            for flags in OBJECT_FLAGS
        }
        self.reads = 0

    def read(self, pid, address, size):
        self.reads += 1
        data = self.content[address - START :][:size] if address >= START else b""
        return data if len(data) == size else b""


@pytest.mark.parametrize("layout", LAYOUTS, ids=["fields", "tables", "shapes"])
def test_garbage_gives_no_exception_and_bounded_work(layout):
    generator = random.Random(0)
    for _ in range(40):
        garbage = Garbage(generator)
        memory = Memory(RuntimeContext(garbage, None, True), 1, 0)
        listed = list_frames(memory, layout, START)
        assert len(listed) <= HEAD_BYTES + FRAME_BYTES * MAX_LISTED_FRAMES
        frames = [frame_at(listed, at) for at in range(HEAD_BYTES, len(listed), FRAME_BYTES)]
        for method in [0] * 20 + garbage.by_flags[0x601A]:
            body = START + 8 * generator.randrange(WORDS)
            frames += [ListedFrame(method, body), ListedFrame(method | 1, method)]
        for frame in frames:
            garbage.reads = 0
            if code := Objects(memory, layout).code(frame):
                assert code.lines_at(generator.getrandbits(generator.choice([4, 10, 64])))
            assert garbage.reads < 5000
        for owner in garbage.by_flags[2]:
            assert len(Objects(memory, layout).class_path(owner) or "") <= 4 * 4096
