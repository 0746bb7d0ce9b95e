import os
import signal
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.manual.page import Page  # noqa: E402
from support.tools import PROGRAMS, compile_program, run  # noqa: E402

# Under nohup, or behind an &, these start out ignored, and would be so for all that we start.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

# An agent that is given no folder has to fail, and not write to the host's /var/lib/ebpfprof.
os.environ["EBPFPROF_STORE"] = "/dev/null/store"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _signal_mask():
    """A command that a test runs in this process blocks signals, which targets would inherit."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    yield
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """build(SOURCE, *FLAGS) compiles a file of tests/programs, once."""

    @cache
    def compiled(source, *flags, compiler=None):
        output = tmp_path_factory.mktemp("program") / Path(source).stem
        return compile_program(source, output, *flags, compiler=compiler)

    return compiled


@pytest.fixture
def follow(request, tmp_path, build):
    """follow(PAGE) gives a host on which to run that page's examples. All have to be run."""
    pages, failures = [], request.session.testsfailed
    with ExitStack() as stack:

        def opened(name):
            pages.append(stack.enter_context(Page(name, tmp_path / "host", build)))
            pages[-1].open()
            return pages[-1]

        yield opened
    if request.session.testsfailed == failures:
        assert not [example for page in pages for example in page.left], "these were not run"


@pytest.fixture(scope="session")
def go_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("go")
    environment = {"GOCACHE": str(folder / "cache"), "GOPATH": str(folder), "CGO_ENABLED": "0"}
    run("go", "build", "-o", folder / "chain", PROGRAMS / "chain.go", env=environment)
    return folder / "chain"
