"""Checks that a profiler leaves no BPF objects in the kernel and no probes in its target."""

import os
import re
import subprocess
from functools import partial
from pathlib import Path

from support.profiler import read_descriptors, wait_until
from support.tools import tool

KINDS = {"prog", "map", "link"}


def bpf_objects_of(pid):
    """Perf events and probes keep their programs loaded, so they are covered too."""
    info = "".join(read_descriptors(pid, "fdinfo"))
    return set(re.findall(r"^(prog|map|link)_id:\s*(\d+)", info, re.MULTILINE))


def await_removal(objects):
    """The kernel frees an object shortly after its last descriptor is closed."""

    def is_gone(kind, number):
        command = [tool("bpftool"), kind, "show", "id", number]
        return b"No such file" in subprocess.run(command, capture_output=True, check=False).stderr

    assert {kind for kind, _ in objects} == KINDS
    for entry in objects:
        wait_until(partial(is_gone, *entry))


def files_with_changed_code(pid):
    changed = set()
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, modes, offset, _, inode, *path = line.split(maxsplit=5)
            if "x" in modes and inode != "0":
                start, end = (int(bound, 16) for bound in span.split("-"))
                code = Path(*path).read_bytes()[int(offset, 16) :][: end - start]
                if os.pread(memory.fileno(), len(code), start) != code:
                    changed.update(path)
    return changed
