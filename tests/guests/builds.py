"""The ways in which cases.c is compiled, and which guest runs which."""

from pathlib import Path
from typing import NamedTuple

from guests.machines import settings_of

from support.tools import CFLAGS, run

PROGRAMS = Path(__file__).parent / "programs"

SIGNALS = [
    f"{thread}signal{siginfo}{altstack}"
    for thread in ("", "thread-")
    for siginfo in ("", "-siginfo")
    for altstack in ("", "-altstack")
]
CALLS = ["chain", "thread-chain", "qsort", "system-call", "vdso"]
# Signal frames are the kernel's and libc's work, so most builds need only one of each layout.
BRIEF = [*CALLS, "signal", "thread-signal-siginfo-altstack"]
FULL = [*CALLS, *SIGNALS]

TABLES = "-fasynchronous-unwind-tables"
NO_TABLES = "-fno-asynchronous-unwind-tables -fno-unwind-tables"


class Build(NamedTuple):
    name: str
    cpu: str
    flags: str
    cases: list[str]
    compiler: str = "gcc"

    @property
    def is_static(self):
        return "-static" in self.flags

    def compile(self, folder):
        triple = settings_of(self.cpu)["triple"]
        clang = ["clang", f"--target={triple}", "-fuse-ld=lld", "-Dnoipa=noinline"]
        compiler = clang if self.compiler == "clang" else [f"{triple}-gcc"]
        # Without the header, a guest takes seconds to index a static program's .eh_frame.
        output = ["-o", folder / self.name, "-Wl,--build-id,--eh-frame-hdr"]
        run(*compiler, *CFLAGS, *self.flags.split(), PROGRAMS / "cases.c", *output)


def _static(cpu):
    return Build(f"{cpu}-static", cpu, f"-static {TABLES}", FULL)


def _pie(cpu):
    """It runs with the guest's own libc, which is stripped."""
    return Build(f"{cpu}-pie", cpu, "-fpie -pie", BRIEF)


def _plt(cpu):
    return Build(f"{cpu}-plt", cpu, "-fno-pie -no-pie -Wl,-z,lazy -DWITH_PLT", ["plt"])


def _arm(mode, tables, flags, cases, compiler="gcc"):
    flags = f"-static -m{mode} {flags}"
    return Build(f"{mode}-{tables}", "arm", flags, [*cases, "interworking"], compiler)


def _usual(cpu):
    return {"libbpf": [_static(cpu)], "raw": [_pie(cpu), _plt(cpu)]}


_ARM_EHABI = _arm("arm", "ehabi", "-funwind-tables", FULL)
_THUMB_EHABI = _arm("thumb", "ehabi", "-funwind-tables", FULL)
_FEW = ["chain", "qsort", "signal"]
_PAC = "-static -mbranch-protection=pac-ret"

# By guest and recording. The guest unwinds `libbpf` and `bcc` itself. It only captures `raw`,
# which the host unwinds: under emulation each new program costs Python several seconds.
BUILDS = {
    "x86_64": _usual("x86_64") | {"libbpf": [_static("x86_64"), _static("i386")]},
    "x86_64-5.10": {
        "libbpf": [_static("x86_64")],
        "raw": [_static("i386"), _pie("x86_64"), _plt("x86_64")],
    },
    "i386": _usual("i386"),
    "arm64": {
        "libbpf": [Build("arm64-pac", "arm64", _PAC, FULL), _THUMB_EHABI],
        "bcc": [_static("arm64")],
        "raw": [
            _ARM_EHABI,
            Build("arm64-pac-bare", "arm64", f"{_PAC} {NO_TABLES}", _FEW),
            _pie("arm64"),
            _plt("arm64"),
        ],
    },
    "arm": {
        "libbpf": [_THUMB_EHABI, _pie("arm")],
        "raw": [
            _ARM_EHABI,
            _arm("arm", "debug-frame", f"-g {NO_TABLES}", _FEW),
            _arm("thumb", "debug-frame", f"-g {NO_TABLES}", _FEW),
            _arm("arm", "bare", NO_TABLES, _FEW),
            _arm("thumb", "bare", NO_TABLES, _FEW),
            _arm("thumb", "clang", "-funwind-tables", _FEW, compiler="clang"),
            _plt("arm"),
        ],
    },
    "riscv64": _usual("riscv64"),
}
