"""Replays a capture of a JVM while some reads of its memory return garbage."""

import random
from contextlib import closing
from itertools import islice

from fuzz.mutations import number, word

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.events import CLOCK_PID, gather_singly
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader


class GarbageMemory:
    def __init__(self, memory, seed):
        self.damaged = 0
        self._memory, self._dice = memory, random.Random(seed)
        # The first reads are of the layout, and damage there ends the test early.
        self._sound_reads = 0 if seed % 4 == 0 else 400
        self._rate = self._dice.choice((0.02, 0.1, 0.4))

    def read(self, pid, address, size):
        data, dice = bytearray(self._memory.read(pid, address, size)), self._dice
        self._sound_reads -= 1
        if pid == CLOCK_PID or self._sound_reads >= 0 or dice.random() > self._rate:
            return bytes(data)
        self.damaged += 1
        if not data or dice.random() < 0.1:
            return dice.randbytes(size) if size < 1 << 16 else b""
        for _ in range(dice.choice((1, 1, 4, 16))):
            width = dice.choice((1, 2, 4, 8))
            at = dice.randrange(size) // width * width
            data[at : at + width] = word(number(dice), width)
        return bytes(data[:size])

    def gather(self, pid, spans):
        return gather_singly(self, pid, spans)


def assert_survives_garbage(raw, seeds, events=400, sysroots=()):
    damaged, warnings = 0, []
    for seed in seeds:
        options, files = UnwindOptions(), SavedFiles([str(root) for root in sysroots])
        with open(raw, "rb") as file:
            reader = RawReader(file, str(raw), files)
            memory = GarbageMemory(reader.memory, seed)
            inputs = PipelineInputs(
                files, DebugSearch([], warnings.append), memory, reader.jit_files
            )
            mode = mode_for(reader.metadata().options)
            with closing(Pipeline(inputs, mode, options)) as pipeline:
                pipeline.feed(islice(reader.events(), events))
        assert not [line for line in warnings if "Internal error" in line], seed
        damaged += memory.damaged
    assert damaged > 100
