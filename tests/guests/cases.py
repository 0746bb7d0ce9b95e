"""The builds of programs/cases.c that each guest runs, and the stack that each case must have."""

from typing import NamedTuple

from guests.machines import PROGRAMS, triple_of

from support.profiles import MAIN
from support.tools import CFLAGS, run

ENOUGH_SAMPLES = 8  # a case gives about 30

SIGNALS = [
    f"{thread}signal{siginfo}{altstack}"
    for thread in ("", "thread-")
    for siginfo in ("", "-siginfo")
    for altstack in ("", "-altstack")
]
CALLS = ["chain", "thread-chain", "qsort", "system-call", "vdso"]
# Signal frames are the kernel's and libc's work, so most builds need only one of each layout.
_SHORT_LIST = [*CALLS, "signal", "thread-signal-siginfo-altstack"]
_ALL_CASES = [*CALLS, *SIGNALS]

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
        triple = triple_of(self.cpu)
        clang = ["clang", f"--target={triple}", "-fuse-ld=lld", "-Dnoipa=noinline"]
        compiler = clang if self.compiler == "clang" else [f"{triple}-gcc"]
        # Without the header, a guest takes seconds to index a static program's .eh_frame.
        output = ["-o", folder / self.name, "-Wl,--build-id,--eh-frame-hdr"]
        run(*compiler, *CFLAGS, *self.flags.split(), PROGRAMS / "cases.c", *output)


def _static(cpu):
    return Build(f"{cpu}-static", cpu, f"-static {TABLES}", _ALL_CASES)


def _pie(cpu):
    """Runs with the guest's own libc, which is stripped."""
    return Build(f"{cpu}-pie", cpu, "-fpie -pie", _SHORT_LIST)


def _plt(cpu):
    return Build(f"{cpu}-plt", cpu, "-fno-pie -no-pie -Wl,-z,lazy -DWITH_PLT", ["plt"])


def _arm(mode, tables, flags, cases, compiler="gcc"):
    flags = f"-static -m{mode} {flags}"
    return Build(f"{mode}-{tables}", "arm", flags, [*cases, "interworking"], compiler)


def _usual(cpu):
    return {"libbpf": [_static(cpu)], "raw": [_pie(cpu), _plt(cpu)]}


_ARM_EHABI = _arm("arm", "ehabi", "-funwind-tables", _ALL_CASES)
_THUMB_EHABI = _arm("thumb", "ehabi", "-funwind-tables", _ALL_CASES)
_FEW = ["chain", "qsort", "signal"]
_PAC = "-static -mbranch-protection=pac-ret"

# By guest and job. The guest unwinds `libbpf` and `bcc` itself. It only captures `raw`,
# which the host unwinds: under emulation each new program costs Python several seconds.
BUILDS = {
    "x86_64": _usual("x86_64") | {"libbpf": [_static("x86_64"), _static("i386")]},
    "x86_64-5.10": {
        "libbpf": [_static("x86_64")],
        "raw": [_static("i386"), _pie("x86_64"), _plt("x86_64")],
    },
    "i386": _usual("i386"),
    "arm64": {
        "libbpf": [Build("arm64-pac", "arm64", _PAC, _ALL_CASES), _THUMB_EHABI],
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

# A function that has no name, or no size, in its file's symbols.
UNNAMED = "?"

_CLONE = {
    "x86_64": "clone3",
    "i386": "clone3",
    "arm64": "thread_start",
    "arm": UNNAMED,
    "riscv64": "__thread_start",
}
_BELOW_READ = {"i386": ("__kernel_vsyscall",), "arm": ("__libc_do_syscall",)}
# Without SA_SIGINFO, and with it.
_TRAMPOLINES = {
    "x86_64": ("__restore_rt", "__restore_rt"),
    "i386": ("__kernel_sigreturn", "__kernel_rt_sigreturn"),
    "arm64": ("__kernel_rt_sigreturn", "__kernel_rt_sigreturn"),
    "arm": ("__default_sa_restorer", "__default_rt_sa_restorer"),
    "riscv64": ("__vdso_rt_sigreturn", "__vdso_rt_sigreturn"),
}
# Elsewhere qsort is a jump to qsort_r.
_QSORT_HAS_A_FRAME = {"i386", "arm"}
_LIBC_INTERNALS = {
    *_CLONE.values(),
    *("__libc_start_call_main", "start_thread", "msort_with_tmp.part.0", "__libc_do_syscall"),
    *_TRAMPOLINES["x86_64"],
}


def expected_chain(build, case):
    """Root first. For `vdso` it ends in libc, since the frames below that vary."""
    root = (_CLONE[build.cpu], "start_thread") if case.startswith("thread-") else MAIN
    chain = (*root, "run", *_below_run(build.cpu, case.removeprefix("thread-")))
    if build.is_static:
        return chain
    if (build.cpu, case) == ("riscv64", "system-call"):
        # In Debian 13's libc, read jumps to __syscall_cancel, which calls its inner half.
        chain = (*chain[:-1], UNNAMED, UNNAMED)
    return tuple(UNNAMED if name in _LIBC_INTERNALS else name for name in chain)


def _below_run(cpu, case):
    if case.startswith("signal"):
        return ("faults", "interrupted", _TRAMPOLINES[cpu]["siginfo" in case], "handler", "leaf")
    qsort = ("qsort", "qsort_r") if cpu in _QSORT_HAS_A_FRAME else ("qsort_r",)
    return {
        "chain": ("outer", "middle", "leaf"),
        "qsort": ("sorts", *qsort, "msort_with_tmp.part.0", "compare", "leaf"),
        "system-call": ("reads_zeros", "read", *_BELOW_READ.get(cpu, ())),
        "vdso": ("reads_clock", "clock_gettime"),
        "interworking": ("arm_outer", "thumb_outer", "arm_inner", "thumb_inner", "leaf"),
        "plt": ("calls_stub", "getppid@plt"),
    }[case]


def found_chain(stack):
    return tuple(UNNAMED if "+0x" in name else name for name in stack.user)


def samples_in(stacks):
    return sum(stack.samples for stack in stacks)


def assert_chain(recorded, chain):
    """Every sample with the chain's leaf has exactly that chain, and there are enough."""
    stacks = [stack for stack in recorded.stacks if found_chain(stack)[-1:] == chain[-1:]]
    found = {(found_chain(stack), stack.labels["unwind"]) for stack in stacks}
    assert found == {(chain, "complete")}, recorded.chains().most_common(5)
    assert samples_in(stacks) >= ENOUGH_SAMPLES
    return stacks
