"""The rules that hold for every test: time limits, --full, and no skips in CI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.profiler import process_state, wait_until
from support.tools import REPOSITORY

HANGS = """
import subprocess, time, pytest

@pytest.fixture
def slow_cleanup():
    yield
    time.sleep(1000)

@pytest.mark.timeout(2)
def test_hangs(slow_cleanup):
    daemon = "setsid env -i sleep 1000 & echo $! >pids"
    subprocess.run(daemon, shell=True)
    with subprocess.Popen("echo $$ >>pids; exec sleep 1000", shell=True) as process:
        process.wait()

def test_next():
    pass
"""


def run_pytest(folder, source, *options, ci=""):
    (folder / "test_inner.py").write_text(source)
    shutil.copy(REPOSITORY / "tests" / "conftest.py", folder)
    settings = ["-c", REPOSITORY / "pyproject.toml", "--confcutdir=.", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", *settings, *options, "test_inner.py"]
    environment = os.environ | {"CI": ci}
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    return done.stdout


def has_ended(pid):
    try:
        return process_state(pid) == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_time_limit_ends_the_test_its_processes_and_its_cleanup(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated:
        output = run_pytest(tmp_path, HANGS)
        assert unrelated.poll() is None
    assert "1 failed, 1 passed, 1 error" in output
    assert "Processes killed: sleep, sleep" in output
    pids = Path(tmp_path, "pids").read_text().split()
    wait_until(lambda: all(map(has_ended, pids)))


def test_skips_fail_in_ci_and_full_tests_need_the_option(tmp_path):
    source = (
        "import pytest\n"
        "def test_skips(): pytest.importorskip('no_such_module')\n"
        "@pytest.mark.full\n"
        "def test_long(): pass\n"
    )
    assert "1 skipped, 1 deselected" in run_pytest(tmp_path, source)
    assert "1 failed, 1 passed" in run_pytest(tmp_path, source, "--full", ci="true")
