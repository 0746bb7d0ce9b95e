"""The guests, and the command that boots them."""

import subprocess
import sys
import tomllib

from support.tools import REPOSITORY

# What uname says in each: the machine, and how the release starts.
MACHINES = {
    "x86_64": ("x86_64", "6.1."),
    "x86_64-5.10": ("x86_64", "5.10."),
    "i386": ("i686", "6.1."),
    "arm64": ("aarch64", "6.1."),
    "arm": ("armv7l", "6.1."),
    "riscv64": ("riscv64", "6.12."),
}


def settings_of(guest):
    cpu = guest.partition("-")[0]
    return tomllib.loads((REPOSITORY / "arch" / cpu / "guest.toml").read_text())[cpu]


def vagrant_run(*arguments, **options):
    command = [sys.executable, REPOSITORY / "vagrant" / "run", *arguments]
    return subprocess.run(command, capture_output=True, check=False, **options)
