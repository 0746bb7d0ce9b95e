"""RDoc writes HTML for part of Ruby's standard library, with YJIT."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workloads import TEST_PROGRAMS, await_lines, conda, running


@contextmanager
def rdoc(folder: Path) -> Iterator[int]:
    ruby = conda("ruby=4.0") / "bin" / "ruby"
    command = (ruby, "--yjit", TEST_PROGRAMS / "rbdoc.rb", folder / "html", "1000000")
    with running(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process.pid
