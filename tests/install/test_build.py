"""The source distribution, the incremental build, and the progress that the scripts show."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from support.tools import REPOSITORY, run

HOT = '"""A module."""\n\n# Compiled with mypyc.\n\n'
POINT = """class Point:
    {}: int
    {}: int

    def __init__(self) -> None:
        self.x, self.y = 1, 2
"""
READER = "from ebpfprof.a import Point\n\ndef x_of(point: Point) -> int:\n    return point.x\n"
UNRELATED = "def word() -> str:\n    return 'unrelated'\n"
CHECK = """from ebpfprof import a, b, c
print(b.x_of(a.Point()), c.word(), c.__file__.endswith('.so'))"""


def shell(script, checkout=REPOSITORY, **variables):
    """Runs commands that use the functions of scripts/common.sh."""
    command = ["bash", "-c", f"source {checkout}/scripts/common.sh; {script}"]
    environment = os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.reference
def test_the_sdist_has_all_that_the_build_reads(checkout):
    python = shell("requirements tools").stdout.strip()
    run(python, "-c", "import setuptools.build_meta as m; m.build_sdist('dist')", cwd=checkout)
    with tarfile.open(next(checkout.glob("dist/*"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = shell('find "${SOURCES[@]}" -type f -not -name "*.pyc"', checkout).stdout.split()
    assert "bpf/profiler.c" in sources
    assert set(sources) <= packed


@pytest.mark.reference
def test_an_incremental_build_recompiles_only_the_modules_that_an_edit_affects(checkout, tmp_path):
    package = checkout / "ebpfprof"
    shutil.rmtree(package)
    (package / "bin").mkdir(parents=True)
    (package / "bin/ebpfprof").write_text("#!/bin/sh\n")
    (package / "__init__.py").write_text('__version__ = "1"\n')
    for source in checkout.glob("bpf/*.c"):
        source.unlink()
    # The time in each module keeps objects of earlier runs from being reused.
    unique = f"RUN = {tmp_path.stat().st_mtime_ns % 10**15}\n"
    (package / "b.py").write_text(HOT + READER + unique)
    (package / "c.py").write_text(HOT + UNRELATED + unique)

    def build(source_of_a):
        (package / "a.py").write_text(HOT + source_of_a + unique)
        (checkout / "cc.log").write_text("")
        done = shell("build_wheel .", checkout, **settings)
        assert done.returncode == 0, done.stdout + done.stderr
        with zipfile.ZipFile(next(checkout.glob("*.whl"))) as wheel:
            wheel.extractall(tmp_path / "installed")
        assert run(sys.executable, "-c", CHECK, cwd=tmp_path / "installed") == "1 unrelated True\n"
        return set(re.findall(r"ebpfprof___(\w)\.c ", (checkout / "cc.log").read_text()))

    compiler = checkout / "cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >>{checkout}/cc.log\nexec gcc "$@"\n')
    compiler.chmod(0o755)
    settings = {"CC": str(compiler), "EBPFPROF_INCREMENTAL": "1", "MYPYC_OPT_LEVEL": "0"}
    assert build(POINT.format("x", "y")) == {"a", "b", "c"}
    # The new literals renumber those of b and c. The order of the fields concerns only b.
    assert build(POINT.format("y", "x") + "NEW = ['new', b'literals']\n") == {"a", "b"}


def test_a_step_shows_its_output_only_if_it_fails():
    done = shell("step Working echo hidden; step Failing sh -c 'echo cause; exit 3'; echo on")
    assert (done.returncode, done.stdout) == (3, "")
    expected = r"Working...\nWorking: done in \d+ s\nFailing...\ncause\nFailing: failed\n"
    assert re.fullmatch(expected, done.stderr)


def test_a_long_step_shows_progress_on_a_terminal(tmp_path):
    terminal = tmp_path / "terminal"
    work = f"echo progress: half; until grep -q 'Work... half' {terminal}; do sleep 0.1; done"
    (tmp_path / "script").write_text(f'source scripts/common.sh; step Work sh -c "{work}"')
    command = f"bash {tmp_path}/script"
    run("script", "-qefc", command, terminal, cwd=REPOSITORY, stdin=subprocess.DEVNULL)
    assert "Work: done in" in terminal.read_text()
