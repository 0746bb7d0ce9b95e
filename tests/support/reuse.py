"""Compares a replay that reuses frames with one that walks and merges each stack in full."""

from collections import Counter
from contextlib import closing

from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader


def assert_reuse_is_exact(raw):
    stacks, frames_by_method = _replay(raw, reuses=True)
    assert stacks
    assert (stacks, frames_by_method) == _replay(raw, reuses=False)


def _replay(raw, reuses):
    options, files = UnwindOptions(), SavedFiles([])
    with open(raw, "rb") as file:
        reader = RawReader(file, str(raw), files)
        inputs = PipelineInputs(files, options.debug_search(), reader.memory, reader.jit_files)
        with closing(Pipeline(inputs, mode_for(reader.metadata().options), options)) as pipeline:
            for event in reader.events():
                if not reuses:
                    pipeline.unwinder.forget_walks()
                pipeline.feed([event])
            pipeline.runtimes.close()
            result = pipeline.flush(0, 1)
    stacks = Counter()
    for sample in result.profile.samples:
        frames = tuple((each.function, each.line, each.address) for each in sample.stack)
        stacks[sample.labels, frames] += sample.taken
    return stacks, result.method_stats.frames
