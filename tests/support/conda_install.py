"""conda_install.py FOLDER PACKAGE...: creates an environment with packages from conda-forge.

This is a separate process because rattler leaves threads behind, and tests fork and block signals.
"""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def create(folder, *packages):
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(*sys.argv[1:]))
    os._exit(0)  # those threads can crash the interpreter while it shuts down
