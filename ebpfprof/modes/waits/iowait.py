"""Finds where a task says that it waits for I/O, on a kernel without BTF (bpf/iowait.h)."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress

from ebpfprof.linux import bpf
from ebpfprof.modes.waits import records
from ebpfprof.syscalls import libc


def calibrate(programs: dict[str, int]) -> None:
    usual = libc.personality(records.PERSONALITY_MARKER)
    if usual < 0:  # seccomp forbids it
        return
    with suppress(OSError), ExitStack() as cleanup:
        cleanup.callback(libc.personality, usual)
        if bpf.run_program(programs["find_flags"], (0,)):
            link = bpf.attach_raw_tracepoint("sched_process_exec", programs["find_iowait"])
            cleanup.callback(os.close, link)
            subprocess.run([sys.executable, "--version"], capture_output=True, check=False)
