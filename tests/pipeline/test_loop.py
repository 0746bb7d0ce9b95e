"""The pipeline on events that are made here."""

from contextlib import closing

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Executed, Thread
from ebpfprof.modes.cpu import CpuMode, WindowedCpuMode
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.pipeline.site_locations import SiteSymbolizer, WindowSymbolizer

from support.synthetic import BASE, SP, FilesByPath, mapped, sample
from support.tools import assemble, symbols_of

RIP, RSP = 16, 7
LIBRARY = """
first: .cfi_startproc; .cfi_undefined rip; nop; .cfi_endproc; .size first, . - first
second: .cfi_startproc; .cfi_undefined rip; nop; .cfi_endproc; .size second, . - second
"""


def events_in(tmp_path):
    """Three threads, each sampled in both functions, at the times 0 to 5."""
    library = assemble(LIBRARY, tmp_path / "a.so")
    symbols = symbols_of(library)
    yield from (Executed(0, 1), mapped(BASE, BASE + 0x9000, library))
    for time, name in enumerate(["first", "second"] * 3):
        taken = sample({RIP: BASE + symbols[name][0], RSP: SP}, SP, bytes(64))
        taken.time, taken.thread = time, Thread(1, time // 2, "pool", "worker")
        yield taken


def pipeline_of(mode, symbolizer_type):
    inputs = PipelineInputs(FilesByPath(), DebugSearch())
    return closing(Pipeline(inputs, mode(CaptureOptions()), UnwindOptions(), symbolizer_type))


def rows(result):
    return sorted(
        (dict(each.labels)["tid"], [at.function.name for at in each.stack], each.values)
        for each in result.profile.samples
    )


def test_threads_share_the_stacks_that_they_have_in_common(tmp_path):
    with pipeline_of(CpuMode, SiteSymbolizer) as pipeline:
        pipeline.feed(events_in(tmp_path))
        samples = pipeline.flush(0, 6).profile.samples
    assert len(samples) == 6
    assert len({id(each.stack) for each in samples}) == 2


def test_two_flushes_add_up_to_one(tmp_path):
    events = list(events_in(tmp_path))
    with pipeline_of(CpuMode, SiteSymbolizer) as pipeline:
        pipeline.feed(events)
        whole = rows(pipeline.flush(0, 6))
    with pipeline_of(WindowedCpuMode, WindowSymbolizer) as pipeline:
        pipeline.feed(events)
        early, late = rows(pipeline.flush(0, 3)), rows(pipeline.flush(3, 6))
    assert [(tid, names) for tid, names, _ in early] == [
        (0, ["first"]),
        (0, ["second"]),
        (1, ["first"]),
    ]
    assert early + late == whole
