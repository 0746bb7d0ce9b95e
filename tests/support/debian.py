"""Debian's packages of any suite and CPU. They are unpacked when first needed, not installed."""

import sys
from functools import cache
from pathlib import Path

from support.runtimes import conda
from support.tools import run


@cache
def debian(suite, arch, *packages):
    """Returns the root of the packages and their dependencies. Its links stay inside it."""
    script = Path(__file__).with_name("debian_unpack.py")
    return Path(run(sys.executable, "-P", script, suite, arch, *packages).strip())


def use_own_libraries(root, program, *needed):
    """Makes an amd64 program in `root` load that suite's libc, which is newer than the host's.

    `needed` are libraries that it would otherwise open later, and find on the host.
    """
    patchelf, libraries = conda("patchelf") / "bin" / "patchelf", root / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2"
    if run(patchelf, "--print-interpreter", program).strip() == str(loader):
        return
    for name in needed:
        run(patchelf, "--add-needed", name, program)
    run(patchelf, "--force-rpath", "--add-rpath", libraries, program)
    run(patchelf, "--set-interpreter", loader, program)
