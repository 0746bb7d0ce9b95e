"""A saved capture goes in, a profile comes out."""

import os
import resource
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ebpfprof.binary.debug_file import SYSTEM_DEBUG_DIR
from ebpfprof.capture.facts import Facts
from ebpfprof.capture.kernel.limits import lift_limit
from ebpfprof.capture.raw.files import SavedFiles
from ebpfprof.capture.raw.reader import RawReader
from ebpfprof.errors import ProfilerError, reason_of
from ebpfprof.modes import mode_for
from ebpfprof.pipeline import Pipeline, Result, UnwindOptions


class Replay(NamedTuple):
    facts: Facts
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
        mode = mode_for(reader.facts().options)
        pipeline = Pipeline(files, None, options, mode, reader.memory, reader.jit_files)
        pipeline.host.has_runtimes = reader.facts().has_runtimes
        with closing(pipeline):
            pipeline.feed(reader.events())
            facts = reader.facts()
            return Replay(facts, pipeline.finish(facts), files.missing)
