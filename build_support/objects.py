"""Runs compilers on all cores, and reuses their output in an incremental build."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from build_support.cache import CACHE, digest

INCREMENTAL = bool(os.environ.get("EBPFPROF_INCREMENTAL"))

_OBJECTS = CACHE / "build" / "objects"
_KEEP_UNUSED_S = 3 * 24 * 3600

_Job = TypeVar("_Job")


def run_in_parallel(title: str, function: Callable[[_Job], object], jobs: Sequence[_Job]) -> None:
    """scripts/common.sh shows the lines that start with "progress:"."""
    print(f"progress: {title}", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for done, _ in enumerate(pool.map(function, jobs), 1):
            print(f"progress: {title}, {done} of {len(jobs)}", flush=True)


def build_object(output: Path, inputs: object, build: Callable[[], object]) -> None:
    """`build` writes `output`. The repr of `inputs` must cover all that the output depends on."""
    if not INCREMENTAL:
        build()
        return
    kept = _OBJECTS / digest(inputs)
    if kept.exists():
        kept.touch()
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(kept, output)
        return
    build()
    _OBJECTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_OBJECTS.parent) as folder:
        os.replace(shutil.copy(output, folder), kept)


def remove_unused_objects() -> None:
    for path in _OBJECTS.glob("*"):
        if path.stat().st_mtime < time.time() - _KEEP_UNUSED_S:
            path.unlink()
