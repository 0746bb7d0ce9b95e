"""Where a task has the scheduler's counts, which repair missed switches (bpf/missed_switches.h)."""

import struct
from contextlib import suppress
from pathlib import Path

from ebpfprof.capture.kernel.layout import KERNEL_BTF
from ebpfprof.linux.btf import Btf


def offsets() -> list[int]:
    """Of the switch counts, the run time and the run delay, as far as the kernel tells them."""
    found: list[int] = []
    with suppress(OSError, LookupError, struct.error):
        btf = Btf(Path(KERNEL_BTF).read_bytes())
        switches = btf.offset("task_struct.nvcsw")
        if btf.offset("task_struct.nivcsw") - switches in (4, 8):
            found += [switches, btf.offset("task_struct.se.sum_exec_runtime")]
            found.append(btf.offset("task_struct.sched_info.run_delay"))  # CONFIG_SCHED_INFO
    return found
