"""Folders that are built once and never change, so that using one takes no lock."""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "ebpfprof", "guests").absolute()


def cached(name: str, inputs: object, build: Callable[[Path], None]) -> Path:
    """Returns a folder that `build` has filled, now or earlier, for inputs of the same repr."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    entry = cache_folder() / f"{name}-{digest[:12]}"
    if entry.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open(entry.with_name(f".{name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            if sys.stderr.isatty():
                print(f"vagrant/run: building {name}", file=sys.stderr)
            _build_whole(entry, entry.with_name(f".{name}.partial"), build)
    return entry


def _build_whole(entry: Path, partial: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
    partial.mkdir()
    try:
        build(partial)
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
