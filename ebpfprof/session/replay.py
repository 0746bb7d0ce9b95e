"""A saved capture goes in, a profile comes out."""

import os
import resource
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR
from ebpfprof.capture.metadata import CaptureMetadata
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.linux.host import lift_limit
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import Pipeline, Result, UnwindOptions
from ebpfprof.rawfile.files import SavedFiles
from ebpfprof.rawfile.reader import RawReader


class Replay(NamedTuple):
    metadata: CaptureMetadata
    result: Result
    missing_files: dict[str, str]  # by path, what is wrong


def replay(path: str, sysroots: Sequence[str], options: UnwindOptions) -> Replay:
    their_debug_dirs = [os.path.join(root, SYSTEM_DEBUG_DIR.lstrip("/")) for root in sysroots]
    options = options._replace(debug_dirs=[*options.debug_dirs, *their_debug_dirs])
    try:
        file = open(path, "rb")  # noqa: SIM115 - only a failure to open is the path's fault
    except OSError as error:
        cure = (
            "only its owner may read a raw capture"
            if isinstance(error, PermissionError)
            else "check the path"
        )
        raise ProfilerError(f"cannot read {path}: {reason_of(error)}; {cure}") from None
    lift_limit(resource.RLIMIT_NOFILE)
    files = SavedFiles(sysroots)
    with file:
        reader = RawReader(file, path, files)
        mode = mode_for(reader.metadata().options)
        pipeline = Pipeline(files, None, options, mode, reader.memory, reader.jit_files)
        with closing(pipeline):
            pipeline.feed(reader.events())
            metadata = reader.metadata()
            return Replay(metadata, pipeline.finish(metadata), files.missing)
