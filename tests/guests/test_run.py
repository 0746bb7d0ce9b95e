"""vagrant/run itself. Each guest boots once, and the tests read what it reported."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from functools import cache

import pytest

from support.tools import REPOSITORY, lacking

RUN = [sys.executable, REPOSITORY / "vagrant" / "run"]
MACHINES = {
    "x86_64": ("x86_64", "6.1."),
    "x86_64-5.10": ("x86_64", "5.10."),
    "i386": ("i686", "6.1."),
    "arm64": ("aarch64", "6.1."),
    "arm": ("armv7l", "6.1."),
    "riscv64": ("riscv64", "6.12."),
}
AWKWARD_ARGUMENTS = ["", "two words", "'\"$HOME`\\", "line\nbreak", "--", "é"]
EVERY_BYTE = bytes(range(256)) * 1024

REPORTER = """
import ctypes, importlib.util, json, os, pathlib, socket, subprocess, sys
ctypes.CDLL("libbpf.so.1")
subprocess.run(["xz", "--version"], stdout=subprocess.DEVNULL, check=True)
subprocess.Popen(["sleep", "9999"])  # holds the streams open, and must not be waited for
report = {
    "machine": os.uname().machine,
    "release": os.uname().release,
    "cpus": os.cpu_count(),
    "interfaces": [name for _, name in socket.if_nameindex()],
    "arguments": sys.argv[2:],
    "version": subprocess.check_output(["ebpfprof", "--version"], text=True),
    "precompiled": os.path.exists(importlib.util.cache_from_source(json.__file__)),
}
share = pathlib.Path(sys.argv[1])
(share / "report.json").write_text(json.dumps(report))
data = (share / "input").read_bytes()
sys.stdout.buffer.write(data)
sys.stderr.buffer.write(data[::-1])
sys.exit(42)
"""

each_guest = pytest.mark.parametrize("guest", MACHINES)


def run(*arguments, **options):
    return subprocess.run([*RUN, *arguments], capture_output=True, check=False, **options)


def require_qemu(guest):
    cpu = guest.partition("-")[0]
    settings = tomllib.loads((REPOSITORY / "arch" / cpu / "guest.toml").read_text())[cpu]
    if not shutil.which(settings["qemu"]):
        lacking(settings["qemu_package"])


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    """boot(GUEST) is the finished vagrant/run, and the report that the guest left in the share."""

    @cache
    def run_reporter(guest):
        share = tmp_path_factory.mktemp("share") / "a space, and a comma"
        share.mkdir()
        (share / "input").write_bytes(EVERY_BYTE)
        command = ["python3", "-c", REPORTER, share, *AWKWARD_ARGUMENTS]
        return run(guest, "--share", share, "--", *command), share / "report.json"

    def booted(guest):
        require_qemu(guest)
        done, report = run_reporter(guest)
        assert report.exists(), done.stderr.decode(errors="replace")
        return done, json.loads(report.read_text())

    return booted


@each_guest
def test_guest_is_the_machine_it_is_named_for(boot, guest):
    _, report = boot(guest)
    machine, release = MACHINES[guest]
    assert report["machine"] == machine
    assert report["release"].startswith(release)
    assert report["cpus"] == 2
    assert report["interfaces"] == ["lo"]


@each_guest
def test_arguments_output_and_status_pass_through(boot, guest):
    done, report = boot(guest)
    assert report["arguments"] == AWKWARD_ARGUMENTS
    assert done.stdout == EVERY_BYTE
    assert done.stderr == EVERY_BYTE[::-1]
    assert done.returncode == 42


@each_guest
def test_guest_runs_ebpfprof(boot, guest):
    _, report = boot(guest)
    assert report["version"].startswith("ebpfprof ")
    assert report["precompiled"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vax", "--", "true"], "unknown guest vax; choose from arm, arm64, "),
        (["arm"], "give a command after --"),
        (["arm", "--share", "/dev/null", "--", "true"], "cannot share /dev/null: not a folder"),
        (
            ["arm64", "--", "true"],
            "qemu-system-aarch64 is missing; install Debian's qemu-system-arm",
        ),
    ],
)
def test_refusal_is_one_line(arguments, message, tmp_path):
    done = run(*arguments, env=os.environ | {"PATH": str(tmp_path)}, text=True)
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith(f"vagrant/run: {message}")
    assert done.stderr.count("\n") == 1
