""".NET programs, in a runtime with no flags."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workloads import SERVICE_WARM_UP_THOUSANDS, TEST_PROGRAMS, await_lines, running

VERSION = "10"
CSC_WARM_UP_ROUNDS = 20


def sdk() -> Any:
    sys.path.append(str(TEST_PROGRAMS.parent))
    from support.dotnet import Dotnet  # noqa: PLC0415 - it imports pytest

    return Dotnet(VERSION)


@contextmanager
def dotnet_service(folder: Path) -> Iterator[int]:
    """ASP.NET Core with JSON, LINQ and a compiled regular expression, once it is warm."""
    command = sdk().service(folder)
    with running(*command, stdout=subprocess.PIPE) as server:
        assert server.stdout
        address = server.stdout.readline().decode().strip()
        with running(*command, address, stdout=subprocess.PIPE) as client:
            await_lines(client, SERVICE_WARM_UP_THOUSANDS)
            yield server.pid


@contextmanager
def csc(folder: Path) -> Iterator[int]:
    """The C# compiler, again and again in one process. Its JIT is still busy after the warm-up."""
    dotnet, driver = sdk(), folder / "Chain.dll"
    sources = sorted((TEST_PROGRAMS / "dotnet").glob("*.cs"))
    subprocess.run(dotnet.compiler(driver, *sources), check=True)
    dotnet.configure(driver)
    _, *compiler = dotnet.compiler(folder / "out.dll", *sources)
    with running(dotnet.program, driver, "again", *compiler, stdout=subprocess.PIPE) as process:
        await_lines(process, CSC_WARM_UP_ROUNDS)
        yield process.pid
