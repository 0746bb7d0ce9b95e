"""The perf_event_open system call."""

import fcntl
import os
import sys
import time
from ctypes import addressof
from enum import IntFlag
from struct import pack

from ebpfprof.arch import host_arch
from ebpfprof.syscalls import buffer, syscall

HARDWARE = 0
SOFTWARE = 1
READ_LOST = 1 << 4  # from Linux 6.0

_ATTRIBUTES = "=IIQQQQQI40xi16x"  # struct perf_event_attr, as of Linux 4.1
_UPROBE_ATTRIBUTES = "=II8xQ32xQQ40x"
_ATTRIBUTES_BYTES = 112
_SAMPLE_TIME = 1 << 2
_ALL_PROCESSES = -1
_ANY_CPU = -1
_NO_GROUP = -1
_CLOSE_ON_EXEC = 8

_IOC_ENABLE = 0x2400
_IOC_DISABLE = 0x2401
_IOC_PERIOD = 0x40082404
_IOC_SET_OUTPUT = 0x2405
_IOC_SET_BPF = 0x40042408


class Flag(IntFlag):
    DISABLED = 1 << 0
    EXCLUDE_IDLE = 1 << 7
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQUENCY = 1 << 10
    TASK = 1 << 13
    WATERMARK = 1 << 14
    SAMPLE_ID_ALL = 1 << 18
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    USE_CLOCKID = 1 << 25
    KSYMBOL = 1 << 29


def open_event(
    kind: int,
    config: int,
    cpu: int,
    flags: Flag,
    *,
    rate: int = 0,
    wakeup_bytes: int = 0,
    read_format: int = 0,
) -> int:
    """`rate` is a period, or with Flag.FREQUENCY a frequency.

    Every record ends with its time, on the clock that BPF reads.
    """
    flags |= Flag.SAMPLE_ID_ALL | Flag.USE_CLOCKID
    fields = (kind, _ATTRIBUTES_BYTES, config, rate, _SAMPLE_TIME, read_format, flags, wakeup_bytes)
    attributes = buffer(pack(_ATTRIBUTES, *fields, time.CLOCK_MONOTONIC))
    number = host_arch().kernel.perf_event_open_syscall
    return syscall(number, attributes, _ALL_PROCESSES, cpu, _NO_GROUP, _CLOSE_ON_EXEC)


def open_uprobe(kind: int, path: str, offset: int, pid: int) -> int:
    """`inherit` is off, since it would make the target's forks fail. All threads still hit it."""
    name = buffer(os.fsencode(path))
    attributes = buffer(
        pack(_UPROBE_ATTRIBUTES, kind, _ATTRIBUTES_BYTES, 1, addressof(name), offset)
    )
    number = host_arch().kernel.perf_event_open_syscall
    return syscall(number, attributes, pid, _ANY_CPU, _NO_GROUP, _CLOSE_ON_EXEC)


def lost_records(event: int) -> int:
    """Returns 0 unless the event was opened with READ_LOST."""
    return int.from_bytes(os.read(event, 16)[8:], sys.byteorder)


def set_enabled(event: int, enabled: bool) -> None:
    fcntl.ioctl(event, _IOC_ENABLE if enabled else _IOC_DISABLE)


def set_rate(event: int, rate: int) -> None:
    """`rate` is as in `open_event`. The current period starts again."""
    fcntl.ioctl(event, _IOC_PERIOD, pack("=Q", rate))


def set_program(event: int, program: int) -> None:
    fcntl.ioctl(event, _IOC_SET_BPF, program)


def share_ring(event: int, owner: int) -> None:
    fcntl.ioctl(event, _IOC_SET_OUTPUT, owner)


def cpus(which: str) -> list[int]:
    """Lists the "online" or the "possible" CPUs."""
    with open(f"/sys/devices/system/cpu/{which}") as file:
        spans = [span.split("-") for span in file.read().split(",")]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]
