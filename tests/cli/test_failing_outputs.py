"""An output that cannot be written is refused at the start, or else saved elsewhere."""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from support.confinement import after_mounting
from support.profiler import EBPFPROF, TIMEOUT_S
from support.profiles import Recorded
from support.tools import run

pytestmark = pytest.mark.live

SMALL_DISK = after_mounting("-t tmpfs -o size=256k none out")
FILL = "cat /dev/zero >out/filler 2>/dev/null"
FAILURES = {"the disk fills": (SMALL_DISK, FILL), "the folder is removed": ((), "rm -r out")}


@pytest.fixture
def launch(tmp_path):
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()

    def launched(*command):
        return subprocess.run(
            [*map(str, command)],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path / "elsewhere")},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
            check=False,
        )

    return launched


def saved(text):
    """Maps each requested name to the fallback file that the message reports."""
    paths = [Path(path) for path in re.findall(r"Saved it as (\S+) instead", text)]
    for path in paths:
        assert (path.parent.name, stat.S_IMODE(path.stat().st_mode)) == ("elsewhere", 0o600)
    return {path.name.split("-", 2)[2]: path for path in paths}


@pytest.mark.parametrize(
    "options",
    [
        "-o out/a.pb.gz",
        "--stats out/a",
        "--raw out/a",
        "trace -f main --log out/a",
        "top -o out/a.svg",
    ],
)
def test_a_full_disk_is_refused_at_the_start(launch, tmp_path, options):
    filled = (*SMALL_DISK, "sh", "-c", f'{FILL}; exec "$@"', "sh")
    done = launch(*filled, EBPFPROF, *options.split(), "--", "touch", "ran")
    assert done.returncode == 1
    assert re.fullmatch("ebpfprof: cannot write out/a.*: no space left on device.*\n", done.stderr)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("failure", FAILURES)
def test_a_capture_is_saved_elsewhere(launch, build, tmp_path, failure):
    prefix, script = FAILURES[failure]
    script = f"until [ -s out/a.raw ]; do sleep 0.01; done; {script}; {build('chain.c')}"
    outputs = ("--raw", "out/a.raw", "-o", "a.pb.gz")
    done = launch(*prefix, EBPFPROF, "-q", "-F", 999, *outputs, "--", "sh", "-c", script)
    assert done.returncode == 1
    run(EBPFPROF, "replay", saved(done.stderr)["a.raw"], "-o", tmp_path / "b.pb.gz")
    assert Recorded(tmp_path / "b.pb.gz").samples() == Recorded(tmp_path / "a.pb.gz").samples() > 0


@pytest.mark.parametrize("failure", FAILURES)
def test_trace_outputs_are_saved_elsewhere(launch, failure):
    prefix, script = FAILURES[failure]
    outputs = ("-o", "out/a.pb.gz", "-o", "out/a.trace.json", "--stats", "out/s", "--log", "out/l")
    command = ("sh", "-c", f"{script}; true")
    done = launch(*prefix, EBPFPROF, "trace", "-f", "libc:malloc", *outputs, "--", *command)
    assert done.returncode == 1
    files = saved(done.stderr)
    assert Recorded(files["a.pb.gz"]).through("malloc")
    assert json.loads(files["s"].read_text())["mode"] == "trace"
    assert "malloc" in files["l"].read_text()
    assert "malloc" in files["a.trace.json"].read_text()


def test_top_profile_is_saved_elsewhere(launch, build):
    script = f"rmdir out; {build('chain.c')}"
    done = launch(EBPFPROF, "top", "-o", "out/a.folded", "--", "sh", "-c", script)
    assert "leaf" in saved(done.stderr)["a.folded"].read_text()


def test_api_capture_is_saved_elsewhere(launch):
    script = """if True:
        import shutil, ebpfprof
        with ebpfprof.record(raw="out/a.raw") as recording:
            shutil.rmtree("out")
        print(*recording.notes)
    """
    done = launch(sys.executable, "-c", script)
    assert saved(done.stdout)["a.raw"].stat().st_size


def test_a_capture_leaves_half_of_the_other_disk(launch, build):
    """The whole capture would be about 35K."""
    disks = after_mounting("-t tmpfs -o size=8k none out", "-t tmpfs -o size=32k none elsewhere")
    script = '"$@"; stat -c %s elsewhere/*'
    options = ("-F", 999, "--raw", "out/a.raw", "--", build("chain.c"), 1500)
    done = launch(*disks, "sh", "-c", script, "sh", EBPFPROF, *options)
    assert "a.raw is cut short: no space left" in done.stderr
    assert 0 < int(done.stdout.split()[-1]) <= 16 << 10


@pytest.mark.parametrize(("mode", "owner"), [("0700", 0), ("0777", 65534)])
def test_under_sudo_the_fallback_has_the_owner_that_the_output_would_have(
    launch, tmp_path, mode, owner
):
    (tmp_path / "elsewhere").chmod(0o777)
    disk = after_mounting(f"-t tmpfs -o size=256k,mode={mode} none out")
    as_sudo = ("env", "SUDO_UID=65534", "SUDO_GID=65534", EBPFPROF, "--user", "root")
    done = launch(*disk, *as_sudo, "-o", "out/a.pb.gz", "--", "sh", "-c", FILL)
    assert saved(done.stderr)["a.pb.gz"].stat().st_uid == owner
