"""The TypeScript compiler and an HTTP service, in a Node with no flags."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workloads import PROGRAMS, TEST_PROGRAMS, await_lines, conda, installed, running

NODE = "nodejs=26"
TYPECHECK_WARM_UP_ROUNDS = 5
SERVICE_WARM_UP_THOUSANDS = 10  # of requests


@contextmanager
def tsc(_folder: Path) -> Iterator[int]:
    typescript = installed("usr/share/nodejs/typescript", "node-typescript")
    command = (conda(NODE) / "bin" / "node", TEST_PROGRAMS / "node" / "typecheck.js", typescript)
    with running(*command, stdout=subprocess.PIPE) as process:
        await_lines(process, 1 + TYPECHECK_WARM_UP_ROUNDS)
        yield process.pid


@contextmanager
def node_service(_folder: Path) -> Iterator[int]:
    command = (conda(NODE) / "bin" / "node", TEST_PROGRAMS / "node" / "shop.js")
    with running(*command, stdout=subprocess.PIPE) as server:
        assert server.stdout
        load = (sys.executable, "-I", PROGRAMS / "shop_client.py", server.stdout.readline().strip())
        with running(*load, stdout=subprocess.PIPE) as client:
            await_lines(client, SERVICE_WARM_UP_THOUSANDS)
            yield server.pid
