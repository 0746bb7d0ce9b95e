"""The parts of the reader that need no recording: layouts, and garbage."""

import os
import random
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import find_symbols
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
from ebpfprof.runtimes.ruby.objects import Objects, fitted_to_process
from ebpfprof.runtimes.ruby.remote import list_frames

from support.ruby import command_of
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


@pytest.mark.parametrize("version", matrix("3.1.0", "3.2", "3.3", "3.4", "4.0", default=["4.0"]))
def test_stripping_hides_nothing_that_is_needed(version, tmp_path):
    library = conda(f"ruby={version}") / "lib/libruby.so"
    run("strip", "-o", tmp_path / "stripped", library)
    whole, stripped = build_of(library), build_of(tmp_path / "stripped")
    assert stripped.evaluator[0] == whole.evaluator[0]
    assert stripped.interpreter[0] == whole.interpreter[0]
    searched = {name: getattr(stripped.layout, name) for name in ("tls_offset", "tls_words")}
    assert stripped.layout == whole.layout._replace(**searched)
    assert 0 <= whole.layout.tls_offset - searched["tls_offset"] < 8 * searched["tls_words"]


def test_text_that_bpf_could_not_copy_comes_from_the_file():
    """A forked process has no page of a file mapped until it touches it."""
    with open(conda("ruby=4.0") / "lib/libruby.so", "rb") as file:
        elf, bias, owner, string = Elf(file.fileno()), 1 << 40, START, START + 400
        [(text, _)] = find_symbols(elf, ["ruby_engine"]).values()
        copies = {
            owner: struct.pack("<Q144xQ", 2, string),
            string: struct.pack("<5Q", 0x2005, 0, 4, bias + text, 0),
        }
        memory = Memory(RuntimeContext(None, None, True), 1, bias, copies=copies)
        assert Objects(memory, Layout()).class_path(owner) is None
        assert Objects(memory, Layout(), elf).class_path(owner) == "ruby"


class Process:
    def __init__(self, file):
        self._file = file

    def read(self, pid, address, size):
        with suppress(OSError):
            return os.pread(self._file.fileno(), size, address)
        return b""


@pytest.mark.parametrize("version", matrix("3.2", "3.3", "3.4", "4.0", default=["4.0"]))
def test_a_process_corrects_the_layout_of_classes(profiler, version):
    library = (conda(f"ruby={version}") / "lib/libruby.so").resolve()
    target = profiler.spawn_ready(*command_of(version), "-e", "puts 'ready'; $stdout.flush; gets")
    mappings = Path(f"/proc/{target.pid}/maps").read_text().splitlines()
    bias = next(int(line.partition("-")[0], 16) for line in mappings if str(library) in line)
    build = build_of(library)
    wrong = {"class_path": 24, "attached": 24, "singleton_flag": 1 << 15}
    layout = build.layout._replace(**({"shapes": 8} if version == "3.2" else wrong))
    with open(f"/proc/{target.pid}/mem", "rb") as file:
        memory = Memory(RuntimeContext(Process(file), None, True), target.pid, bias)
        assert fitted_to_process(memory, layout, build.object_class) == build.layout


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
        assert fitted_to_process(memory, layout, START + 8 * generator.randrange(WORDS)) is None
