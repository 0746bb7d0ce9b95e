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


def _dynamic(cpu):
    """These use the guest's own libc, which is stripped."""
    return [
        Build(f"{cpu}-pie", cpu, "-fpie -pie", BRIEF),
        Build(f"{cpu}-plt", cpu, "-fno-pie -no-pie -Wl,-z,lazy -DWITH_PLT", ["plt"]),
    ]


def _arm(mode, tables, flags, cases, compiler="gcc"):
    flags = f"-static -m{mode} {flags}"
    return Build(f"{mode}-{tables}", "arm", flags, [*cases, "interworking"], compiler)


def _usual(cpu):
    return [_static(cpu), *_dynamic(cpu)]


_ARM_EHABI = _arm("arm", "ehabi", "-funwind-tables", FULL)
_THUMB_EHABI = _arm("thumb", "ehabi", "-funwind-tables", FULL)
_FEW = ["chain", "qsort", "signal"]

BUILDS = {
    "x86_64": [*_usual("x86_64"), _static("i386")],
    "x86_64-5.10": [*_usual("x86_64"), _static("i386")],
    "i386": _usual("i386"),
    "arm64": [
        *_usual("arm64"),
        Build("arm64-pac", "arm64", "-static -mbranch-protection=pac-ret", BRIEF),
        Build("arm64-pac-bare", "arm64", f"-static -mbranch-protection=pac-ret {NO_TABLES}", _FEW),
        _ARM_EHABI,
        _THUMB_EHABI,
    ],
    "arm": [
        _ARM_EHABI,
        _THUMB_EHABI,
        _arm("arm", "debug-frame", f"-g {NO_TABLES}", _FEW),
        _arm("thumb", "debug-frame", f"-g {NO_TABLES}", _FEW),
        _arm("arm", "bare", NO_TABLES, _FEW),
        _arm("thumb", "bare", NO_TABLES, _FEW),
        _arm("thumb", "clang", "-funwind-tables", _FEW, compiler="clang"),
        *_dynamic("arm"),
    ],
    "riscv64": _usual("riscv64"),
}

# What is recorded once more, through the bcc loader.
BCC_BUILDS = {guest: _static(guest.partition("-")[0]) for guest in ("x86_64-5.10", "arm64")}
