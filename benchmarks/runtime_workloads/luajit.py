"""Luacheck checks its own source, in Debian's LuaJIT."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime_workloads.php import debian
from workloads import TEST_PROGRAMS, await_lines, running


@contextmanager
def luacheck(_folder: Path) -> Iterator[int]:
    command = ("luajit", TEST_PROGRAMS / "lua" / "linter.lua", debian("lua-check"), "1000000")
    with running(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process.pid
