"""Folders in the user's cache that are built once and never change, so readers need no lock."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebpfprof").absolute()


def digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def cached_folder(name: str, inputs: object, build: Callable[[Path], None]) -> Path:
    """Returns a folder that `build` has filled, now or earlier, for inputs of the same repr."""
    entry = CACHE / f"{name}-{digest(inputs)[:12]}"
    if entry.exists():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    partial = entry.with_name(f".{entry.name}.partial")
    with open(entry.with_name(f".{entry.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
            partial.mkdir()
            try:
                build(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return entry
