"""Raw captures, and `ebpfprof replay`."""

import json
import shutil
import signal
import subprocess

import pytest

from support.profiler import EBPFPROF, wait_until
from support.profiles import MAIN, Recorded
from support.tools import CROSS_GCC, run

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")
WITHOUT_PRIVILEGES = ("setpriv", "--securebits=+noroot", "--inh-caps=-all")


def replay(profiler, *arguments):
    output = profiler.folder / "replayed.pb.gz"
    command = (*WITHOUT_PRIVILEGES, EBPFPROF, "replay", "capture.raw", "-o", output, *arguments)
    process = profiler.spawn(*command, stderr=subprocess.PIPE)
    stderr = process.communicate()[1].decode()
    assert process.returncode == 0, stderr
    return Recorded(output, stderr=stderr)


def test_replay_gives_an_identical_file(profiler, build):
    frames, i386 = build("frames.c"), build("chain.c", "-static", compiler=CROSS_GCC["i386"])
    script = f"{frames} system-call; {frames} vdso; {build('family.c')} fork; {i386}"
    live = profiler.record("--raw", "capture.raw", "--", "sh", "-c", script)
    assert any("read_zero" in stack.kernel for stack in live.stacks)
    assert replay(profiler).path.read_bytes() == live.path.read_bytes()

    raw = (profiler.folder / "capture.raw").stat()
    assert raw.st_mode & 0o777 == 0o600
    assert raw.st_size < live.stats["stack_bytes"] / 2


def test_raw_alone_unwinds_nothing(profiler, build):
    options = (
        "--loader",
        profiler.loader,
        "-F",
        "999",
        "--raw",
        "capture.raw",
        "--stats",
        "s.json",
    )
    assert profiler.spawn(EBPFPROF, *options, "--", build("chain.c")).wait() == 0
    assert {path.name for path in profiler.folder.iterdir()} == {"capture.raw", "s.json"}
    stats = json.loads((profiler.folder / "s.json").read_text())
    assert "complete" not in stats

    replayed = replay(profiler)
    replayed.assert_chain(*CHAIN)
    assert replayed.samples() == stats["samples"]


def test_files_are_found_under_the_sysroot_by_build_id(profiler, build, tmp_path):
    program = shutil.copy(build("chain.c"), tmp_path)
    profiler.record("--raw", "capture.raw", "--", program)
    shutil.copy(build("chain.c", "-O1"), program)

    replayed = replay(profiler)
    assert f"{program} is there only in another build" in replayed.stderr
    assert replayed.chains().most_common(1)[0][0] == ("[incomplete: file-unreadable]", "chain")

    inside = tmp_path / "root" / tmp_path.relative_to("/")
    inside.mkdir(parents=True)
    run("objcopy", "--only-keep-debug", build("chain.c"), inside / "chain")
    assert "--sysroot a folder" in replay(profiler, "--sysroot", tmp_path / "root").stderr
    shutil.copy(build("chain.c"), inside)
    replay(profiler, "--sysroot", tmp_path / "root").assert_chain(*CHAIN)


def test_a_killed_recording_leaves_what_it_had_read(profiler, build):
    target = profiler.spawn_ready(build("chain.c"), 60_000)
    process = profiler.start_recording("--raw", "capture.raw", "--pid", target.pid)
    wait_until(lambda: (profiler.folder / "capture.raw").stat().st_size > 8000)
    process.send_signal(signal.SIGKILL)
    process.wait()
    replayed = replay(profiler)
    replayed.assert_chain(*CHAIN)
    assert "cut short" in replayed.stderr


def test_a_full_disk_costs_only_the_raw_capture(profiler, build):
    recorded = profiler.record("--raw", "/dev/full", "--", build("chain.c"), status=1)
    recorded.assert_chain(*CHAIN)
    assert "/dev/full is cut short: no space left on device" in recorded.stderr


def test_a_redirected_capture_is_private_too(profiler):
    with (profiler.folder / "capture.raw").open("wb") as file:
        assert (
            profiler.spawn(EBPFPROF, "--raw", "/dev/stdout", "--", "true", stdout=file).wait() == 0
        )
    assert (profiler.folder / "capture.raw").stat().st_mode & 0o777 == 0o600
    assert "cut short" not in replay(profiler).stderr
