"""Each way to install gives a command that works away from the checkout."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support.profiler import Profiler
from support.profiles import MAIN
from support.tools import REPOSITORY, run, skip_without, tool

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")


def only_tools(folder, *names):
    """An environment whose PATH has these and, above all, no clang."""
    folder.mkdir()
    for name in names:
        (folder / name).symlink_to(tool(name))
    return os.environ | {"PATH": str(folder), "PIP_COMPILE": "no"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is, with nothing that was built in it."""
    if os.geteuid():
        skip_without("root")
    folder = tmp_path_factory.mktemp("clone")
    listing = ("ls-files", "--cached", "--others", "--exclude-standard")
    for name in run("git", "-c", "safe.directory=*", *listing, cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--message=test"]):
        run("git", *identity, *step, cwd=folder)
    return folder


def built(kind, clone, folder):
    environment = only_tools(folder / "compiler", "gcc", "as", "ld")
    environment |= {"CC": "gcc", "MYPYC_OPT_LEVEL": "0"}
    dist = folder / "dist"
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", dist, clone, env=environment)
    return next(dist.iterdir())


def source_of(kind, clone, folder):
    if kind == "wheel":  # scripts/test leaves its own, which spares minutes of compiling
        return next(Path(sys.prefix).glob("*.whl"), None) or built(kind, clone, folder)
    if kind == "sdist":
        return built(kind, clone, folder)
    return f"git+file://{clone}" if kind == "git" else clone


def install(source, folder):
    """With no compiler at all."""
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", source, env=only_tools(folder / "bin", "git"))
    return folder / "venv/bin"


@pytest.mark.parametrize("source", ["wheel", "sdist", "clone", "git"])
def test_install(source, clone, build, tmp_path):
    scripts = install(source_of(source, clone, tmp_path), tmp_path)
    if source == "sdist":  # as on a CPU for which these two have no wheels
        run(scripts / "pip", "uninstall", "--yes", "librt", "pycxxfilt")
    for loader in ("libbpf", "bcc"):
        with Profiler(tmp_path, loader, scripts / "ebpfprof") as profiler:
            recorded = profiler.record("-o", tmp_path / "page.html", "--", build("chain.c"))
        assert "class Viewer" in (tmp_path / "page.html").read_text()
        recorded.assert_chain(*CHAIN)
        assert recorded.stats["compiled"] == (source == "wheel")
    (tmp_path / "link").symlink_to(scripts / "ebpfprof")  # as pipx makes
    launch = ("env", "--ignore-signal=PIPE", tmp_path / "link", "--")
    assert run(*launch, "sh", "-c", "kill -PIPE $$; echo on", cwd=tmp_path) == "on\n"
