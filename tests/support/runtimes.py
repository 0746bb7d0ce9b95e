"""Real runtimes from conda-forge, installed on first need and kept from run to run."""

import fcntl
import os
import shutil
from pathlib import Path

from support.tools import run

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "ebpfprof", "runtimes")


def matrix(*versions):
    """The oldest and the newest, or all under `scripts/test --all-runtimes`."""
    if os.environ.get("EBPFPROF_ALL_RUNTIMES"):
        return list(versions)
    return list(dict.fromkeys([versions[0], versions[-1]]))


def conda(*packages):
    """The folder in which they are installed, as in conda("python=3.14")."""
    folder = CACHE / "+".join(packages).replace("=", "-")
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages)
            (folder / "installed").touch()
    return folder
