"""The true stack of each case in cases.c, with the frames that libc and the kernel add."""

from support.profiles import MAIN

# Stands for a function that has no name, or no size, in its file's symbols.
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


def true_chain(build, case):
    """Root first. For `vdso` it ends in libc, since what lies below depends on the moment."""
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
