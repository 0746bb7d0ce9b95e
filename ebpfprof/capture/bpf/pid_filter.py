"""The flags by which BPF recognises target processes: one byte for each pid (bpf/targets.h)."""

# Compiled with mypyc.

import mmap
from typing import Final

SAMPLE: Final = 1
CHILDREN: Final = 2  # its children inherit its flags
AFTER_EXEC: Final = 4  # becomes SAMPLE at its next exec
NEEDED: Final = 8  # it has been sampled or read from /proc, so its sideband records matter
FAMILY: Final = SAMPLE | CHILDREN

# Which processes BPF samples.
SCOPE_MARKED: Final = 0  # those with SAMPLE
SCOPE_CGROUP: Final = 1
SCOPE_ALL: Final = 2

PIDS_PER_BLOCK: Final = 4096
PID_LIMIT: Final = 1 << 22  # no kernel setting allows more


class PidFilter:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def of(self, pid: int) -> int:
        return self._memory[pid] if 0 < pid < PID_LIMIT else 0

    def set(self, pid: int, flags: int) -> None:
        self._memory[pid] = flags
