"""Language runtimes from conda-forge. Each is installed when first needed, and then kept."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

import pytest

from support.tools import run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ebpfprof", "runtimes")


def matrix(*values, default):
    """Parameters for a test. Those that are not in `default` run only with --full."""
    return [pytest.param(v, marks=() if v in default else pytest.mark.full) for v in values]


def conda(*packages):
    """Returns the folder in which the packages are installed, as in conda("python=3.14")."""
    folder = CACHE / "+".join(packages).replace("=", "-")
    CACHE.mkdir(parents=True, exist_ok=True)
    # Not renamed into place: installed files contain their own path.
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            run(
                sys.executable,
                "-P",
                Path(__file__).with_name("conda_install.py"),
                folder,
                *packages,
            )
            (folder / "installed").touch()
    return folder
