"""The guests, the jobs that each one runs, and the command that boots them."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.tools import REPOSITORY

PROGRAMS = Path(__file__).parent / "programs"

# From uname: the machine, and the start of the release.
MACHINES = {
    "x86_64": ("x86_64", "6.1."),
    "x86_64-5.10": ("x86_64", "5.10."),
    "i386": ("i686", "6.1."),
    "arm64": ("aarch64", "6.1."),
    "arm": ("armv7l", "6.1."),
    "riscv64": ("riscv64", "6.12."),
}

# For each job of jobs.py, in the order in which they run: the guests that run it by default, and
# those that run it only with --full. By default, the oldest kernel loads every BPF program.
JOBS = {
    "libbpf": (list(MACHINES), []),
    "bcc": ([], ["arm64"]),
    "raw": (["arm"], ["x86_64", "x86_64-5.10", "i386", "arm64", "riscv64"]),
    "trace": (["x86_64-5.10", "arm"], ["x86_64", "i386", "arm64", "riscv64"]),
    "heap": (["x86_64-5.10", "arm"], ["i386", "arm64", "riscv64"]),
    "32-bit": (["arm64"], []),
    "waits": (["x86_64-5.10"], ["x86_64", "i386", "arm64", "arm", "riscv64"]),
    "go": (["arm64"], []),
    "confined": (["x86_64-5.10"], ["i386"]),  # the oldest kernel, and one without BTF
    "doctor": (["x86_64"], []),  # last, since lockdown cannot be turned off again
}


def jobs_of(guest, is_full):
    return [job for job, (usual, rest) in JOBS.items() if guest in usual + rest * is_full]


def marks_of(guest, job):
    return () if guest in JOBS[job][0] else pytest.mark.full


def each_guest_with(job, but=()):
    guests = [guest for guest in MACHINES if job in jobs_of(guest, True) and guest not in but]
    return pytest.mark.parametrize(
        "guest", [pytest.param(guest, marks=marks_of(guest, job)) for guest in guests]
    )


def cpu_of(guest):
    return guest.partition("-")[0]


def settings_of(guest):
    cpu = cpu_of(guest)
    return tomllib.loads((REPOSITORY / "arch" / cpu / "guest.toml").read_text())[cpu]


def triple_of(guest):
    return settings_of(guest)["triple"]


def vagrant_run(*arguments, **options):
    command = [sys.executable, REPOSITORY / "vagrant" / "run", *arguments]
    return subprocess.run(command, capture_output=True, check=False, **options)
