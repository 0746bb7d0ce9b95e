"""The checkout, the host's programs, and how their failures are told."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]


class GuestError(Exception):
    """Our failure, not the command's. The first line says what; any others are the evidence."""


def tail(output: bytes, lines: int = 40) -> str:
    return "\n".join(output.decode(errors="replace").splitlines()[-lines:])


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise GuestError(f"{program} is missing; install Debian's {package}")


def call(*command: str | Path, **options: Any) -> str:
    """Returns the output. Nothing is let through, since our streams belong to the guest."""
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=False, **options
    )
    if done.returncode:
        raise GuestError(f"{Path(command[0]).name} failed:\n{tail(done.stdout + done.stderr)}")
    return str(done.stdout.decode())
