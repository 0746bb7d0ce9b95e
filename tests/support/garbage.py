"""Replays a capture with garbage in some reads of its memory, and in some of BPF's copies."""

import random
from contextlib import closing
from itertools import islice

from fuzz.mutations import number, word

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.events import CLOCK_PID, SECTION_CPYTHON_FRAMES, Sample, gather_singly
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader


class GarbageMemory:
    def __init__(self, memory, seed, sound_reads):
        self.damaged = 0
        self._memory, self._dice = memory, random.Random(seed)
        # The first reads are of the layout, and damage there ends the test early.
        self._sound_reads = 0 if seed % 4 == 0 else sound_reads
        self._rate = self._dice.choice((0.02, 0.1, 0.4))

    def read(self, pid, address, size):
        data = self._memory.read(pid, address, size)
        self._sound_reads -= 1
        return data if pid == CLOCK_PID or self._sound_reads >= 0 else self._damage(data, size)

    def with_damaged_sections(self, event):
        for section in event.sections if isinstance(event, Sample) else ():
            if section.tag >= SECTION_CPYTHON_FRAMES:
                section.data = self._damage(section.data, len(section.data))
        return event

    def _damage(self, sound, size):
        data, dice = bytearray(sound), self._dice
        if not size or dice.random() > self._rate:
            return sound
        self.damaged += 1
        if not data or dice.random() < 0.1:
            return dice.randbytes(size) if size < 1 << 16 else b""
        for _ in range(dice.choice((1, 1, 4, 16))):
            width = dice.choice((1, 2, 4, 8))
            at, other = (dice.randrange(size) // width * width for _ in range(2))
            value = dice.choice((word(number(dice), width), sound[other : other + width]))
            data[at : at + width] = value.ljust(width, b"\0")
        return bytes(data[:size])

    def gather(self, pid, spans):
        return gather_singly(self, pid, spans)


def assert_survives_garbage(raw, seeds, events=400, sysroots=(), sound_reads=0):
    damaged, warnings = 0, []
    for seed in seeds:
        options, files = UnwindOptions(), SavedFiles([str(root) for root in sysroots])
        with open(raw, "rb") as file:
            reader = RawReader(file, str(raw), files)
            memory = GarbageMemory(reader.memory, seed, sound_reads)
            inputs = PipelineInputs(
                files, DebugSearch([], warnings.append), memory, reader.jit_files
            )
            mode = mode_for(reader.metadata().options)
            with closing(Pipeline(inputs, mode, options)) as pipeline:
                pipeline.feed(map(memory.with_damaged_sections, islice(reader.events(), events)))
        assert not [line for line in warnings if "Internal error" in line], seed
        damaged += memory.damaged
    assert damaged > 20
