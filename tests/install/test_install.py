"""Each way to install gives a command that works without the checkout."""

import os
import sys
from pathlib import Path

import pytest

from support.profiler import Profiler
from support.profiles import MAIN
from support.runtimes import matrix
from support.tools import run, tool

pytestmark = pytest.mark.live

CHAIN = (*MAIN, "outer", "middle", "leaf")


def only_tools(folder, *names):
    """An environment whose PATH has only these programs, and in particular no clang."""
    folder.mkdir()
    for name in names:
        (folder / name).symlink_to(tool(name))
    return os.environ | {"PATH": str(folder), "PIP_COMPILE": "no"}


@pytest.fixture
def clone(checkout):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--message=test"]):
        run("git", *identity, *step, cwd=checkout)
    return checkout


def built(kind, clone, folder):
    environment = only_tools(folder / "compiler", "gcc", "as", "ld")
    environment |= {"CC": "gcc", "MYPYC_OPT_LEVEL": "0"}
    dist = folder / "dist"
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", dist, clone, env=environment)
    return next(dist.iterdir())


def source_of(kind, clone, folder):
    if kind == "wheel":  # scripts/test leaves its wheel there, which saves compiling
        return next(Path(sys.prefix).glob("*.whl"), None) or built(kind, clone, folder)
    if kind == "sdist":
        return built(kind, clone, folder)
    return f"git+file://{clone}" if kind == "git" else clone


def install(source, folder):
    """Installs with no compiler on PATH."""
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", source, env=only_tools(folder / "bin", "git"))
    return folder / "venv/bin"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", matrix("wheel", "sdist", "clone", "git", default=["wheel"]))
def test_install(source, clone, build, tmp_path):
    scripts = install(source_of(source, clone, tmp_path), tmp_path)
    if source == "sdist":  # as on a CPU for which these have no wheels
        run(scripts / "pip", "uninstall", "--yes", "isal", "librt", "pycxxfilt")
    for loader in ("libbpf", "bcc"):
        with Profiler(tmp_path, loader, scripts / "ebpfprof") as profiler:
            recorded = profiler.record("-o", tmp_path / "page.html", "--", build("chain.c"))
        assert "class Viewer" in (tmp_path / "page.html").read_text()
        recorded.assert_chain(*CHAIN)
        assert recorded.stats["compiled"] == (source == "wheel")
    (tmp_path / "link").symlink_to(scripts / "ebpfprof")  # pipx makes such links
    launch = ("env", "--ignore-signal=PIPE", tmp_path / "link", "--")
    assert run(*launch, "sh", "-c", "kill -PIPE $$; echo on", cwd=tmp_path) == "on\n"


def test_a_checkout_refuses_stale_bpf_objects(checkout, build):
    program = checkout / "command"
    program.write_text(
        f'#!/bin/sh\nPYTHONPATH={checkout} exec {sys.executable} -P -m ebpfprof "$@"'
    )
    program.chmod(0o755)
    (checkout / "output").mkdir()
    profiler, rebuild = (
        Profiler(checkout / "output", "auto", program),
        checkout / "scripts/build-bpf",
    )
    run(rebuild)
    with profiler:
        for name in ("bpf/profiler.c", "arch/x86_64/registers.h"):
            original = (checkout / name).read_text()
            (checkout / name).write_text(original + "\n")
            assert profiler.refusal("--", "true").endswith(f"do not match {name}: run {rebuild}")
            if name.startswith("bpf"):  # rebuilding for all CPUs would take longer
                (checkout / name).write_text(original)
        run(rebuild)
        profiler.record("--", build("chain.c")).assert_chain(*CHAIN)
