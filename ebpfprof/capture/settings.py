"""The constants with which the BPF programs are loaded: `struct settings` of bpf/records.h."""

from typing import NamedTuple

from ebpfprof.capture.btf import Btf
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.syscalls import host_arch
from ebpfprof.errors import ProfilerError

KERNEL_BTF = "/sys/kernel/btf/vmlinux"


class Settings(NamedTuple):
    stack_limit: int
    wakeup_bytes: int
    pace_ns: int
    task_flags: int
    task_stack: int
    task_mm: int
    task_pid: int
    task_tgid: int
    task_comm: int
    task_leader: int
    task_pid_struct: int
    task_thread_pointer: int
    task_in_execve_bit: int
    mm_start_stack: int
    pid_level: int
    pid_numbers: int


def make_settings(options: CaptureOptions, wakeup_bytes: int) -> Settings:
    try:
        with open(KERNEL_BTF, "rb") as file:
            btf = Btf(file.read())
        return Settings(
            stack_limit=options.stack_limit,
            wakeup_bytes=wakeup_bytes,
            pace_ns=options.interval_ns if options.trigger.is_paced else 0,
            task_flags=btf.offset("task_struct.flags"),
            task_stack=btf.offset("task_struct.stack"),
            task_mm=btf.offset("task_struct.mm"),
            task_pid=btf.offset("task_struct.pid"),
            task_tgid=btf.offset("task_struct.tgid"),
            task_comm=btf.offset("task_struct.comm"),
            task_leader=btf.offset("task_struct.group_leader"),
            task_pid_struct=btf.offset("task_struct.thread_pid"),
            task_thread_pointer=btf.offset(
                f"task_struct.{host_arch().kernel.thread_pointer_member}"
            ),
            task_in_execve_bit=btf.bit_offset("task_struct.in_execve"),
            mm_start_stack=btf.offset("mm_struct.start_stack"),
            pid_level=btf.offset("pid.level"),
            pid_numbers=btf.offset("pid.numbers"),
        )
    except OSError:
        raise ProfilerError(
            f"this kernel does not describe itself in {KERNEL_BTF}: "
            "mount /sys, or boot a kernel built with CONFIG_DEBUG_INFO_BTF"
        ) from None
    except LookupError as error:
        raise ProfilerError(
            f"this kernel's BTF is not as expected ({error}): it needs a newer ebpfprof"
        ) from None
