import signal
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support.manual.page import following  # noqa: E402
from support.tools import compile_program  # noqa: E402

# Under nohup, or behind an &, these start out ignored, and would be so for all that we start.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """build(SOURCE, *FLAGS) compiles a file of tests/programs, once."""

    @cache
    def compiled(source, *flags, compiler=None):
        output = tmp_path_factory.mktemp("program") / Path(source).stem
        return compile_program(source, output, *flags, compiler=compiler)

    return compiled


@pytest.fixture
def follow(tmp_path, build):
    """follow(PAGE) gives a host on which to run that page's examples. All have to be run."""
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(following(name, tmp_path / "host", build))
