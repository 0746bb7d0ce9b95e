"""Replays a capture of an interpreter whose memory, copies and frame lists are damaged."""

import random
from contextlib import closing

from ebpfprof.events import CLOCK_PID, SECTION_THREAD_POINTER, Sample, Section, gather_singly
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader

_MAX_READS_PER_SAMPLE = 20_000
_MAX_INVENTED_BYTES = 1 << 16


class _DamagedMemory:
    def __init__(self, memory, generator):
        self._memory, self._generator = memory, generator
        self._rate = generator.choice((0.02, 0.1, 0.5))
        self._words = [bytes(8), b"\xff" * 8]  # from the process, so many are valid pointers
        self.reads = 0

    def read(self, pid, address, size):
        self.reads += 1
        data = self._memory.read(pid, address, size)
        if not data and size <= _MAX_INVENTED_BYTES and self._generator.random() < 0.5:
            return b"".join(self._generator.choices(self._words, k=size // 8 + 1))[:size]
        return data if pid == CLOCK_PID else self.damaged(data)

    def gather(self, pid, spans):
        return gather_singly(self, pid, spans)

    def damaged(self, data):
        generator, data = self._generator, bytearray(data)
        while len(data) >= 8 and generator.random() < self._rate:
            at = 8 * generator.randrange(min(len(data) // 8, generator.choice((16, 1 << 20))))
            self._words.append(bytes(data[at : at + 8]))
            if generator.random() < 0.5:
                data[at : at + 8] = generator.choice(self._words)
            else:
                data[at + generator.randrange(8)] = generator.randrange(256)
        return bytes(data)


def assert_damage_raises_nothing(raw, seeds):
    """And that the work for each sample is bounded."""
    options, files = UnwindOptions(), SavedFiles([])
    for seed in seeds:
        with open(raw, "rb") as file:
            reader, generator = RawReader(file, str(raw), files), random.Random(seed)
            memory = _DamagedMemory(reader.memory, generator)
            inputs = PipelineInputs(files, options.debug_search(), memory, reader.jit_files)
            mode = mode_for(reader.metadata().options)
            with closing(Pipeline(inputs, mode, options)) as pipeline:
                assert _feed(pipeline, reader.events(), memory, generator)


def _feed(pipeline, events, memory, generator):
    """Samples go straight to the unwinder: the pipeline would turn an exception into a reason."""
    walks = 0
    for event in events:
        if not isinstance(event, Sample):
            pipeline.feed([event])
            continue
        is_blocked = bool(event.section(SECTION_THREAD_POINTER))
        sections, space = event.sections, pipeline.processes.space_of(event.thread.pid)
        for _ in range(200 if is_blocked else int(len(sections) > 1 or generator.random() < 0.2)):
            event.time += 100_000_000 * is_blocked  # so that its names are read again
            event.sections = [Section(s.tag, memory.damaged(s.data), s.address) for s in sections]
            memory.reads = 0
            pipeline.unwinder.walk(event, space, pipeline.runtimes.of(space.pid))
            assert memory.reads < _MAX_READS_PER_SAMPLE
            walks += bool(pipeline.runtimes.of(space.pid))
    return walks
