"""The Erlang compiler compiles part of the standard library."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workloads import await_lines, conda, running

MODULES = ("lists", "maps", "sofs", "string")


@contextmanager
def erlang_compiler(folder: Path) -> Iterator[int]:
    home = conda("erlang=29")
    [library] = home.glob("lib/erlang/lib/stdlib-*")
    sources = ", ".join(f'"{library}/src/{name}"' for name in MODULES)
    options = f'[binary, {{i, "{library}/include"}}]'
    once = f"[{{ok, _, _}} = compile:file(Source, {options}) || Source <- [{sources}]]"
    script = f'(fun Loop() -> {once}, io:format("done~n"), Loop() end)().'
    command = (home / "bin" / "erl", "+S", "1", "-noshell", "-eval", script)
    with running(*command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        await_lines(process, 1)
        yield process.pid
