"""Roots and cgroups, made as container runtimes make them."""

import os
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

from ebpfprof.linux.cgroup_mounts import cgroup_mounts

from support.profiler import wait_until
from support.tools import run, skip_without

NEW_NAMESPACES = ("unshare", "--mount", "--pid", "--fork", "--kill-child")


def make_root(folder, program):
    """Copies the program to /app in the folder, along with the libraries that it needs."""
    for library in filter(lambda word: word.startswith("/"), run("ldd", program).split()):
        (folder / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, folder / library[1:])
    shutil.copy(program, folder / "app")
    return folder


def container(image, state, *command):
    """Returns a command line that runs `command` on a private overlay of `image`."""
    for name in ("upper", "work", "merged"):
        (state / name).mkdir(parents=True)
    layers = f"lowerdir={image},upperdir={state}/upper,workdir={state}/work"
    script = f'mount -t overlay -o {layers} overlay {state}/merged; exec chroot {state}/merged "$@"'
    return (*NEW_NAMESPACES, "sh", "-ec", script, "sh", *command)


def in_cgroup(folder, *command):
    return ("sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', folder, *command)


@contextmanager
def new_cgroup(version, state):
    """Yields an empty cgroup. For v1 it is in systemd's hierarchy, or else in one of its own."""
    mounts = [mount for mount in cgroup_mounts() if mount.is_unified == (version == 2)]
    mounts = [mount for mount in mounts if version == 2 or mount.folder.endswith("/systemd")]
    if mounts:
        top = Path(mounts[0].folder)
    elif version == 1:
        top = state / "hierarchy"
        top.mkdir()
        run("mount", "-t", "cgroup", "-o", "none,name=ebpfprof-test", "none", top)
    else:
        skip_without("cgroup v2")
    folder = top / f"ebpfprof-test-{os.urandom(4).hex()}"
    folder.mkdir()
    try:
        yield folder
    finally:
        remove_cgroup(folder)
        if not mounts:
            run("umount", top)


def remove_cgroup(folder):
    for below, _, _ in os.walk(folder, topdown=False):
        wait_until(lambda: not Path(below, "cgroup.procs").read_text())  # noqa: B023
        os.rmdir(below)


def app(build, name, milliseconds=100):
    """Builds a program that spins in a function of that name."""
    return build("brief.c", f"-DNAME={name}", f"-DMILLISECONDS={milliseconds}")


def labels_of(stacks, *names):
    return {tuple(stack.labels.get(name) for name in names) for stack in stacks}


def quoted(command):
    return shlex.join(map(str, command))
