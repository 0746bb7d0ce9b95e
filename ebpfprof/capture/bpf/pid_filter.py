"""The byte per pid by which BPF knows the targets (bpf/targets.h)."""

# Compiled with mypyc.

import mmap
from typing import Final

SAMPLE: Final = 1
CHILDREN: Final = 2
AFTER_EXEC: Final = 4
FAMILY: Final = SAMPLE | CHILDREN

SCOPE_MARKED: Final = 0
SCOPE_CGROUP: Final = 1
SCOPE_ALL: Final = 2

PIDS_PER_BLOCK: Final = 4096
PID_LIMIT: Final = 1 << 22  # no kernel setting allows more


class PidFilter:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory

    def of(self, pid: int) -> int:
        return self._memory[pid] if 0 < pid < PID_LIMIT else 0

    def set(self, pid: int, pid_filter: int) -> None:
        self._memory[pid] = pid_filter
