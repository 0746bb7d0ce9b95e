"""Runs the host's programs, and reports their failures."""

import shutil
import subprocess
from pathlib import Path
from typing import Any


class GuestError(Exception):
    """A failure of vagrant/run, not of the command. Any further lines are a program's output."""


def tail(output: bytes, lines: int = 40) -> str:
    return "\n".join(output.decode(errors="backslashreplace").splitlines()[-lines:])


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise GuestError(f"{program} is missing; install Debian's {package}")


def call(*command: str | Path, **options: Any) -> str:
    """Returns the output. Our own streams carry only the guest's output."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=False, **options
    )
    if done.returncode:
        raise GuestError(f"{Path(command[0]).name} failed:\n{tail(done.stdout + done.stderr)}")
    return str(done.stdout.decode())
