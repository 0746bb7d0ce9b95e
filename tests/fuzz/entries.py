"""The entry points through which input reaches the product. They catch only its refusals."""

import os
import sys
from contextlib import closing

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.cli import commands
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Executed, Sample
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions
from ebpfprof.profile import pprof
from ebpfprof.report.outcomes import UnwindOutcomes
from ebpfprof.unwind.outcome import METHODS

from support.synthetic import BASE, FilesByPath, mapped

MAPPED_BYTES = 1 << 24


class _Control:
    def __getattr__(self, name):
        return lambda *learned: None

    def read_map(self, name, key, size):
        return b""


def started(path):
    return [Executed(0, 1), mapped(BASE, BASE + MAPPED_BYTES, path)]


def recording(events, methods=METHODS, memory=None, jit_files=None, debug_dirs=()):
    """Runs the pipeline. Returns the names, the methods and the warnings."""
    said, options = [], CaptureOptions()
    unwinding = UnwindOptions(frozenset(methods), debug_dirs, log=said.append)
    inputs = PipelineInputs(FilesByPath(), unwinding.debug_search(), memory, jit_files, _Control())
    pipeline = Pipeline(inputs, mode_for(options), unwinding)
    with closing(pipeline):
        pipeline.feed(events)
        pipeline.runtimes.close()
        profile, method_stats, diagnostics, _ = pipeline.flush(0, 0)
    assert b"".join(pprof.encode(profile))
    assert sum(each.values[0] for each in profile.samples) == sum(
        isinstance(event, Sample) for event in events
    )
    _check_words([*said, *diagnostics.lines])
    frames = {at for each in profile.samples for at in each.stack}
    names = {(at.function.name, at.mapping and at.mapping.path) for at in frames}
    return names, [f"by {method}" for method in UnwindOutcomes(profile, method_stats).frames], said


def command(name, *words):
    """Returns the output, or the error message."""
    os.ftruncate(1, 0)
    os.lseek(1, 0, os.SEEK_SET)
    try:
        commands.load(name).main(list(map(str, words)))
    except ProfilerError as error:
        return str(error)
    sys.stdout.flush()
    said = os.pread(1, 1 << 20, 0)
    assert b"\x1b" not in said, f"an escape reaches the terminal: {said[said.find(27) - 60 :][:99]}"
    _check_words(said.decode(errors="replace").splitlines())
    return said


def _check_words(lines):
    for line in lines:
        assert "internal error" not in line.lower(), line
