"""scripts/demo and scripts/setup on hosts that are too old, as imitated by fake commands."""

import shutil
import subprocess
import sys

import pytest

from support.tools import REPOSITORY

AS_PYTHON_3_10 = f"""exec {sys.executable} -c "import sys; sys.version_info = (3, 10, 12)
$2" """
HOST = {
    "id": "echo 0",
    "uname": "echo 5.15.0-91-generic",
    "python3": f'exec {sys.executable} "$@"',
    "dpkg-query": '[ "$3" != libbpf1 ] && echo installed',
    "apt-cache": "",
    "apt-get": 'echo "$2" >>apt.log; [ "$2" = update ] || { echo "E: no libbpf1" >&2; exit 100; }',
}


@pytest.mark.parametrize(
    ("script", "changes", "words", "apt_steps"),
    [
        ("demo", {"python3": AS_PYTHON_3_10}, "3.11 or later, as it is from Debian 12 and", []),
        ("setup", {"python3": AS_PYTHON_3_10}, "3.11 or later", []),
        ("demo", {"uname": "echo 5.4.0-200-generic"}, "needs 5.10 or later", []),
        ("demo", {}, "no package libbpf1: the oldest supported releases are", ["update"]),
    ],
    ids=["ubuntu-22.04", "setup", "kernel", "newer-python-on-an-old-release"],
)
def test_requirements_are_checked_before_anything_is_installed(
    tmp_path, script, changes, words, apt_steps
):
    shutil.copytree(REPOSITORY / "scripts", tmp_path / "scripts")
    (tmp_path / "apt.log").touch()
    for name, text in (HOST | changes).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    command = tmp_path / "scripts" / script
    done = subprocess.run(command, env=path, capture_output=True, text=True, check=False)
    [line] = done.stderr.splitlines()
    assert (done.returncode, words in line) == (1, True), line
    assert (tmp_path / "apt.log").read_text().split() == apt_steps
