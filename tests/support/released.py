"""The first release, taken from the repository's history and run uncompiled."""

import shutil
import subprocess
import sys

from support.tools import REPOSITORY, run, skip_without, tool

COMMIT = "7be9d61"

_BPF_FLAGS = ("-target", "bpfel", "-mcpu=v2", "-ffreestanding", "-O2", "-g")
_COMMAND = """#!{python}
import sys
from pathlib import Path
sys.path.insert(0, "{folder}")
import ebpfprof.cli.main
assert Path(ebpfprof.__file__).is_relative_to("{folder}")
sys.exit(ebpfprof.cli.main.main())
"""


def install_release(folder):
    """Returns its command. Its setup.py would take minutes, and build for every CPU."""
    git = [tool("git"), "-c", f"safe.directory={REPOSITORY}", "-C", REPOSITORY]
    archive = [*git, "archive", "-o", folder / "release.tar", COMMIT, "ebpfprof", "bpf", "arch"]
    if subprocess.run(archive, check=False).returncode:
        skip_without(f"a clone that has commit {COMMIT}")
    run("tar", "-xf", "release.tar", cwd=folder)

    objects = shutil.copytree(folder / "bpf", folder / "ebpfprof/capture/bpf_files") / "x86_64"
    shutil.copytree(folder / "arch/x86_64", objects)
    for name in ("profiler", "switches", "heap", "names"):
        run("clang", *_BPF_FLAGS, "-I.", "-c", f"../{name}.c", cwd=objects)
    for package in (folder / "ebpfprof/profile", folder / "ebpfprof/fleet/push"):
        sources = sorted(path.name for path in package.glob("*.proto"))
        output = f"--descriptor_set_out={package.name}.descriptor"
        run(sys.executable, "-m", "grpc_tools.protoc", "-I.", output, *sources, cwd=package)

    command = folder / "command"
    command.write_text(_COMMAND.format(python=sys.executable, folder=folder))
    command.chmod(0o755)
    return command
