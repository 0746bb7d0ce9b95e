"""The matrix of targets, compilers and options, and how each is built."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

from oracle.cpus import ARM, ARM64, I386, RISCV64, X86_64
from oracle.program import Program

from support.tools import run

SOURCES = sorted((Path(__file__).parent / "programs").glob("*.c"))

TARGETS = {
    "x86_64": (X86_64, []),
    "i386": (I386, []),
    "arm64": (ARM64, []),
    "arm64-pac": (ARM64, ["-mbranch-protection=pac-ret"]),
    "arm": (ARM, ["-marm"]),
    "thumb": (ARM, ["-mthumb"]),
    "riscv64": (RISCV64, []),
}
COMPILERS = ["gcc", "clang"]
LEVELS = ["O0", "O2", "Os"]

# libc is the same code in every build, so each of a target's builds calls other parts of it.
_LIBC_PARTS = [
    ["regex"],
    ["sort", "parse"],
    ["strings", "floats"],
    ["time", "sort"],
    ["printf", "math"],
    ["malloc", "streams"],
]


class Build(NamedTuple):
    target: str
    compiler: str
    level: str
    keeps_frame_pointers: bool

    def __str__(self):
        return f"{self.target}-{self.compiler}-{self.level}" + "-fp" * self.keeps_frame_pointers

    @property
    def cpu(self):
        return TARGETS[self.target][0]

    @property
    def number(self):
        return COMPILERS.index(self.compiler) * len(LEVELS) + LEVELS.index(self.level)

    @property
    def libc_parts(self):
        # libc keeps no frame pointers, so those builds need little of it, and a callback from it.
        return ["sort"] if self.keeps_frame_pointers else _LIBC_PARTS[self.number]

    @property
    def includes_start_up(self):
        """What runs before main is the same in all of a target's builds, so it counts once."""
        return self.number == 0 and not self.keeps_frame_pointers


def matrix(targets=TARGETS, compilers=COMPILERS, levels=LEVELS):
    return [Build(*choice) for choice in product(targets, compilers, levels, [False, True])]


def compile_build(build, folder):
    cpu, target_flags = TARGETS[build.target]
    gcc = f"{cpu.triple}-gcc"
    compiler = [gcc] if build.compiler == "gcc" else ["clang", f"--target={cpu.triple}"]
    flags = [
        f"-{build.level}",
        "-fno-omit-frame-pointer" if build.keeps_frame_pointers else "-fomit-frame-pointer",
        *("-g1", "-funwind-tables", "-fasynchronous-unwind-tables"),
        "-fno-builtin",  # otherwise calls of libc are evaluated at compile time
        *target_flags,
    ]
    run(*compiler, *flags, "-c", *SOURCES, cwd=folder)
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    run(*compiler, "-static", *objects, "-lm", "-o", folder / "program")
    return Program(cpu, folder / "program", objects)
