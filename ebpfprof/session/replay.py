"""Feeds a pipeline from a raw capture."""

import os
import resource
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR
from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.linux.host import lift_limit
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, PipelineResult, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader


class ReplayResult(NamedTuple):
    metadata: CaptureMetadata
    result: PipelineResult
    missing_files: dict[str, str]  # by path, what is wrong


def replay(path: str, sysroots: Sequence[str], options: UnwindOptions) -> ReplayResult:
    sysroot_dirs = [os.path.join(root, SYSTEM_DEBUG_DIR.lstrip("/")) for root in sysroots]
    options = options._replace(debug_dirs=[*options.debug_dirs, *sysroot_dirs])
    try:
        file = open(path, "rb")  # noqa: SIM115 - only a failure to open is the path's fault
    except OSError as error:
        remedy = (
            "only its owner may read a raw capture"
            if isinstance(error, PermissionError)
            else "check the path"
        )
        raise ProfilerError(f"cannot read {path}: {reason_of(error)}; {remedy}") from None
    lift_limit(resource.RLIMIT_NOFILE)
    files = SavedFiles(sysroots)
    with file:
        reader = RawReader(file, path, files)
        inputs = PipelineInputs(files, options.debug_search(), reader.memory, reader.jit_files)
        with closing(Pipeline(inputs, mode_for(reader.metadata().options), options)) as pipeline:
            pipeline.feed(reader.events())
            pipeline.runtimes.close()  # they read last names
            metadata = reader.metadata()
            start = metadata.clock_start
            result = pipeline.flush(start, start + metadata.duration_ns)
    return ReplayResult(metadata, result.with_metadata(metadata), files.missing)
