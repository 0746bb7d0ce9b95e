"""pyperf benchmarks of each stage, on events captured from the C++ compiler. Needs root.

The stages run again and again on the same events, so their caches are warmer than in
a recording: use these figures to compare revisions, and speed.py for the whole cost.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path
from struct import pack

import pyperf
from workloads import gxx

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture import records
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.live import LiveCapture
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.capture.trigger import Trigger
from ebpfprof.events import SECTION_STACK, Event, Sample
from ebpfprof.modes.cpu import CpuMode
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.profile import folded, pprof
from ebpfprof.profile.model import Profile
from ebpfprof.runtimes.jit.live_files import LiveJitFiles

SAMPLES = 2000


@cache
def captured() -> list[Event]:
    events: list[Event] = []
    with ExitStack() as cleanup:
        pid = cleanup.enter_context(gxx(Path(cleanup.enter_context(tempfile.TemporaryDirectory()))))
        target = cleanup.enter_context(closing(RunningProcesses([pid])))
        files = cleanup.enter_context(closing(HostFiles()))
        jit_files = cleanup.enter_context(closing(LiveJitFiles(files.mount_namespaces, print)))
        options = CaptureOptions(frequency=999)
        capture = LiveCapture(
            target, options, files, DebugSearch(), cleanup, jit_files, lambda _: Trigger()
        )
        capture.start(time.monotonic_ns())
        while capture.counts().taken < SAMPLES:
            time.sleep(0.1)
            events += capture.read()
    positions = [n for n, event in enumerate(events) if isinstance(event, Sample)]
    return events[: positions[:SAMPLES][-1] + 1]


def fed_pipeline(cleanup: ExitStack) -> Pipeline:
    pipeline = Pipeline(
        PipelineInputs(HostFiles(), DebugSearch()), CpuMode(CaptureOptions()), UnwindOptions()
    )
    cleanup.callback(pipeline.close)
    pipeline.feed(captured())
    return pipeline


def decode(_cleanup: ExitStack) -> Callable[[], object]:
    header = bytes(records.SAMPLE_BYTES)
    ring = [
        header
        + b"".join(
            pack("<QII", w.address, len(w.data), SECTION_STACK) + w.data for w in event.stack
        )
        for event in captured()
        if isinstance(event, Sample)
    ]
    decoder = records.SampleDecoder()
    return lambda: all(decoder.decode(record, 0, len(record)) for record in ring)


def walk_cold(cleanup: ExitStack) -> Callable[[], object]:
    captured()
    return lambda: fed_pipeline(cleanup)


def walk_warm(cleanup: ExitStack) -> Callable[[], object]:
    pipeline = fed_pipeline(cleanup)
    return lambda: pipeline.feed(captured())


def name(cleanup: ExitStack) -> Callable[[], Profile]:
    pipeline = fed_pipeline(cleanup)
    return lambda: pipeline.flush(0, 1).profile


def profile(cleanup: ExitStack) -> Profile:
    return name(cleanup)()


def write_pprof(cleanup: ExitStack) -> Callable[[], object]:
    ready = profile(cleanup)
    return lambda: list(pprof.encode(ready))


def write_folded(cleanup: ExitStack) -> Callable[[], object]:
    ready = profile(cleanup)
    return lambda: list(folded.encode(ready))


def timed(loops: int, prepare: Callable[[ExitStack], Callable[[], object]]) -> float:
    total = 0.0
    for _ in range(loops):
        with ExitStack() as cleanup:
            stage = prepare(cleanup)
            start = time.perf_counter()
            stage()
            total += time.perf_counter() - start
    return total


if __name__ == "__main__":
    runner = pyperf.Runner(processes=3, values=5, loops=1)
    for stage in (decode, walk_cold, walk_warm, name, write_pprof, write_folded):
        runner.bench_time_func(f"{stage.__name__}, per sample", timed, stage, inner_loops=SAMPLES)
