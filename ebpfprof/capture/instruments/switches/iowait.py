"""Tells BPF where a task says that it waits for I/O (bpf/iowait.h)."""

import mmap
import os
import subprocess
import sys
from contextlib import ExitStack, suppress

from ebpfprof.capture import bpf, waits
from ebpfprof.capture.btf import Btf
from ebpfprof.capture.layout import KERNEL_BTF
from ebpfprof.capture.syscalls import libc


def locate(flag: mmap.mmap, programs: dict[str, int]) -> bool:
    """False if it cannot be found."""
    try:
        waits.IOWAIT_FLAG.pack_into(flag, 0, *_by_btf())
    except (OSError, LookupError):
        calibrate(programs)
    _, mask = waits.IOWAIT_FLAG.unpack_from(flag)
    return bool(mask)


def _by_btf() -> tuple[int, int]:
    with open(KERNEL_BTF, "rb") as file:
        word, bit = divmod(Btf(file.read()).bit_offset("task_struct.in_iowait"), 32)
    return 4 * word, 1 << bit


def calibrate(programs: dict[str, int]) -> None:
    usual = libc.personality(waits.PERSONALITY_MARKER)
    if usual < 0:  # seccomp forbids it
        return
    with suppress(OSError), ExitStack() as cleanup:
        cleanup.callback(libc.personality, usual)
        if bpf.run_program(programs["find_flags"], (0,)):
            link = bpf.attach_raw_tracepoint("sched_process_exec", programs["find_iowait"])
            cleanup.callback(os.close, link)
            subprocess.run([sys.executable, "--version"], capture_output=True, check=False)
