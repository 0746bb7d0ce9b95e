"""Targets with other roots and namespaces."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from support.containers import (
    NEW_NAMESPACES,
    app,
    container,
    labels_of,
    make_root,
    quoted,
)
from support.profiles import MAIN

pytestmark = pytest.mark.live

one_loader = pytest.mark.parametrize("profiler", ["libbpf"], indirect=True)

CHAIN = (*MAIN, "outer", "middle", "leaf")


def last_descendant(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return last_descendant(children[0]) if children else int(pid)


@one_loader
@pytest.mark.parametrize("kind", ["chroot", "overlay", "tmpfs"])
def test_one_path_and_different_files(profiler, build, tmp_path, kind):
    commands = []
    for name in ("first", "second"):
        root = make_root(tmp_path / name, app(build, name))
        # Files on two such file systems also get the same inode numbers.
        on_tmpfs = f"mount -t tmpfs none /mnt; cp -r {root}/. /mnt; exec chroot /mnt /app"
        commands.append(
            {
                "chroot": ("chroot", root, "/app"),
                "overlay": container(root, tmp_path / f"{name}-state", "/app"),
                "tmpfs": (*NEW_NAMESPACES, "sh", "-ec", on_tmpfs),
            }[kind]
        )
    recorded = profiler.record("--", "sh", "-c", "; ".join(map(quoted, commands)))
    for name in ("first", "second"):
        stacks = recorded.assert_chain(*MAIN, name)
        assert labels_of(stacks, "executable") == {("/app",)}
        assert len(labels_of(stacks, "pid")) == 1


@one_loader
def test_a_hundred_containers_share_their_tables(profiler, build, tmp_path):
    image = make_root(tmp_path / "image", build("chain.c"))
    commands = [container(image, tmp_path / f"state{n}", "/app", 20) for n in range(100)]
    (tmp_path / "start").write_text("\n".join(map(quoted, commands)))
    recorded = profiler.record("--", "sh", "start")
    # Now and then we may be kept from running for all of a container's life.
    assert len(labels_of(recorded.assert_chain(*CHAIN), "pid")) >= 95
    # Each set of tables gives its own locations.
    places = [(recorded.file_of(at), at.address) for at in recorded.message.location]
    in_main = recorded.ending_in("leaf")[0].locations[-4]
    assert places.count(("/app", in_main.address)) == 1


@one_loader
def test_a_forged_build_id_costs_only_its_own_frames(profiler, build, tmp_path):
    same_id = ("-DMILLISECONDS=100", "-Wl,--build-id=0xabcdef0123456789")
    real, fake = (build("brief.c", f"-DNAME={name}", *same_id) for name in ("real", "fake"))
    assert (real.name, real.stat().st_size) == (fake.name, fake.stat().st_size)
    recorded = profiler.record("--", "sh", "-c", f"{fake}; {real}")
    assert labels_of(recorded.assert_chain(*MAIN, "real"), "executable") == {(str(real),)}


@one_loader
@pytest.mark.parametrize("way", ["inside", "link", "pipe"])
def test_a_path_leads_only_to_a_file_within_the_root(profiler, build, tmp_path, way):
    """Once the process is gone, its library's folder is moved, and something takes its place."""
    root = make_root(tmp_path / "root", build("family.c"))
    (root / "plugins").mkdir()
    shutil.copy(build("plugin.c", "-shared", "-fPIC", "-DNAME=secret"), root / "plugins/a.so")
    target = profiler.spawn_ready("chroot", root, "/app", "late-plugin", "/plugins/a.so")
    process = profiler.start_recording("--pid", target.pid)
    process.send_signal(signal.SIGSTOP)
    target.communicate(b"!")
    moved = (root / "plugins").rename((root if way == "inside" else tmp_path) / "moved")
    if way == "pipe":
        (root / "plugins").mkdir()
        os.mkfifo(root / "plugins/a.so")
    else:
        (root / "plugins").symlink_to("/moved" if way == "inside" else moved)
    process.terminate()
    process.send_signal(signal.SIGCONT)
    recorded = profiler.finish(process)
    if way == "inside":
        stacks = recorded.assert_chain(*MAIN, "runs_plugin", "run", "secret")
        assert labels_of(stacks, "executable") == {("/app",)}
    else:
        recorded.assert_chain("[incomplete: file-unreadable]", "a.so", outcome="file-unreadable")


def test_pid_from_outside_nested_namespaces(profiler, build, tmp_path):
    image = make_root(tmp_path / "image", build("chain.c"))
    runtime = profiler.spawn_ready(
        *NEW_NAMESPACES, *container(image, tmp_path / "s", "/app", 60_000)
    )
    pid = last_descendant(runtime.pid)
    recorded = profiler.record_spinning(pid)
    assert labels_of(recorded.assert_chain(*CHAIN), "pid", "tid") == {(pid, pid)}


def test_pid_from_inside_a_namespace(profiler, build):
    script = f'{build("chain.c")} 60000 >/dev/null & exec "$@" --pid $!'
    prefix = (*NEW_NAMESPACES, "--mount-proc", "sh", "-c", script, "sh")
    recorded = profiler.record("-d", "0.5", prefix=prefix)
    assert labels_of(recorded.assert_chain(*CHAIN), "pid", "tid") == {(2, 2)}


def test_all_within_a_pid_namespace(profiler, build):
    """tests/guests shows first that this leaves the rest of the host alone."""
    profiler.spawn(app(build, "bystander", 60_000))
    nested = quoted((*NEW_NAMESPACES, app(build, "nested", 60_000)))
    script = f'{build("chain.c")} 60000 >/dev/null & {nested} & exec "$@"'
    prefix = (*NEW_NAMESPACES, "--mount-proc", "sh", "-c", script, "sh")
    recorded = profiler.record("--all", "-d", "0.7", prefix=prefix)
    recorded.assert_chain(*CHAIN)
    recorded.assert_chain(*MAIN, "nested")
    assert not recorded.through("bystander")
    assert max(stack.labels["pid"] for stack in recorded.stacks) < 20
