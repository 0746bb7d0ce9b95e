"""Runs external programs: compilers, and the tools that tests compare with."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PROGRAMS = REPOSITORY / "tests" / "programs"
DEBIAN_GO = "/usr/lib/go-1.19/bin"
CROSS_GCC = {
    "i386": "i686-linux-gnu-gcc",
    "arm64": "aarch64-linux-gnu-gcc",
    "arm": "arm-linux-gnueabihf-gcc",
    "riscv64": "riscv64-linux-gnu-gcc",
}
CFLAGS = ["-O2", "-fomit-frame-pointer", "-fno-optimize-sibling-calls", "-pthread"]


def skip_without(what):
    """In CI, conftest.py turns the skip into a failure."""
    pytest.skip(f"needs {what}")


def tool(name):
    folders = f"{DEBIAN_GO}:{os.environ['PATH']}:/usr/sbin"
    return shutil.which(name, path=folders) or skip_without(name)


def run(name, *arguments, **options):
    """Returns the standard output. The program must succeed."""
    command = [tool(str(name)), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_program(source, output, *flags, compiler=None):
    compiler = compiler or ("g++" if source.endswith(".cc") else "gcc")
    run(compiler, *CFLAGS, PROGRAMS / source, "-o", output, *flags)
    return output


def assemble(text, output, *flags, compiler="gcc"):
    source = ("-x", "assembler", "-")
    run(compiler, "-shared", "-nostdlib", *source, "-o", output, *flags, input=text + "\n")
    return output


def system_library(name, compiler="gcc"):
    path = Path(run(compiler, f"-print-file-name={name}").strip()).resolve()
    return path if path.exists() else skip_without(f"{name} for {compiler}")


def symbols_of(path):
    """Maps each name to (link address, size), according to nm."""
    rows = [line.split() for line in run("nm", "--defined-only", "-S", path).splitlines()]
    return {row[-1]: (int(row[0], 16), int(row[1], 16) if len(row) == 4 else 0) for row in rows}


def go_pprof(*arguments, **options):
    return run("go", "tool", "pprof", *arguments, **options)
