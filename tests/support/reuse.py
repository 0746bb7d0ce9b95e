"""Compares a replay that reuses frames with one that walks and merges each stack in full."""

import random
from collections import Counter
from contextlib import closing

from ebpfprof.events import SECTION_CPYTHON_FRAMES, SECTION_V8_FRAMES, MemoryChunk, Sample, Section
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader
from ebpfprof.runtimes.listing.lister import LIST_TAGS
from ebpfprof.runtimes.listing.lists import FRAME_BYTES, HEAD_BYTES

_CHANGED_SAMPLES = 2000
# V8's list only repeats what the stack implies, so it cannot differ by itself.
_LIST_TAGS = {SECTION_CPYTHON_FRAMES + n for n in range(LIST_TAGS)} - {SECTION_V8_FRAMES}


def assert_reuse_is_exact(raw):
    """On the samples as they were recorded, and on copies that differ from them in one place."""
    stacks, frames_by_method = _replay(raw, reuses=True)
    assert stacks
    assert (stacks, frames_by_method) == _replay(raw, reuses=False)


def _replay(raw, reuses):
    options, files = UnwindOptions(), SavedFiles([])
    with open(raw, "rb") as file:
        reader = RawReader(file, str(raw), files)
        inputs = PipelineInputs(files, options.debug_search(), reader.memory, reader.jit_files)
        with closing(Pipeline(inputs, mode_for(reader.metadata().options), options)) as pipeline:
            for event in _with_changed_copies(reader.events()):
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


def _with_changed_copies(events):
    generator, left = random.Random(0), _CHANGED_SAMPLES
    for event in events:
        yield event
        if left and isinstance(event, Sample) and event.stack and generator.random() < 0.5:
            left -= 1
            yield _changed(event, generator)
            yield event


def _changed(sample, generator):
    stack, sections = list(sample.stack), list(sample.sections)
    lists = [n for n, section in enumerate(sections) if section.tag in _LIST_TAGS]
    if lists and len(sections[lists[0]].data) > HEAD_BYTES and generator.random() < 0.5:
        listed = sections[lists[0]]
        sections[lists[0]] = Section(listed.tag, _with_other_code(listed.data, generator))
    else:
        index = generator.randrange(len(stack))
        content = _with_other_word(stack[index].content(), generator)
        stack[index] = MemoryChunk(stack[index].address, content)
    return Sample(
        time=sample.time,
        weight=sample.weight,
        thread=sample.thread,
        kernel_stack=sample.kernel_stack,
        machine=sample.machine,
        registers=sample.registers,
        stack=stack,
        sections=sections,
        initial_sp=sample.initial_sp,
        cut_at=sample.cut_at,
    )


def _with_other_word(content, generator):
    """Another word of the same stack is often a valid return address or frame pointer."""
    words = [content[at : at + 8] for at in range(0, len(content), 8)]
    words[generator.randrange(len(words))] = generator.choice(words)
    return b"".join(words)


def _with_other_code(listed, generator):
    """One frame keeps its address, and gets the code and the instruction of another."""
    starts = range(HEAD_BYTES, len(listed), FRAME_BYTES)
    to, source = generator.choice(starts), generator.choice(starts)
    code = listed[source + 8 : source + FRAME_BYTES]
    return listed[: to + 8] + code + listed[to + FRAME_BYTES :]
