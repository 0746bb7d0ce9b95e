"""Helpers for the tests of modes and uprobes."""

import os
from contextlib import contextmanager

import pytest

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import ElfTables
from ebpfprof.uprobes.planning.functions import FileFunctions

from support.tools import CROSS_GCC, REPOSITORY, run

COMPILERS = {"x86_64": "gcc", **CROSS_GCC}


@contextmanager
def functions_of(path, *debug_dirs):
    fd = os.open(path, os.O_RDONLY)
    try:
        yield FileFunctions(
            ElfTables(Elf(fd), DebugSearch([*map(str, debug_dirs)]), None), str(path)
        )
    finally:
        os.close(fd)


def full(*values):
    """A case of a parametrized test that runs only with --full."""
    return pytest.param(*values, marks=pytest.mark.full)


def release(target):
    """Lets a test program continue that waits for a byte on its standard input."""
    target.stdin.write(b"!")
    target.stdin.flush()


def run_step(target):
    release(target)
    assert target.stdout.readline() == b"ready\n"


def assert_c_values(header, values):
    """Checks C expressions over one of BPF's headers."""
    headers = ("stddef.h", "loader.h", "records.h", header)
    source = "".join(f'#include "{name}"\n' for name in headers)
    source += "".join(f'_Static_assert({c} == {value}, "{c}");\n' for c, value in values.items())
    assert run("gcc", "-fsyntax-only", f"-I{REPOSITORY}/bpf", "-xc", "-", input=source) == ""


def binutil(cpu, name):
    return COMPILERS[cpu].replace("gcc", name)
