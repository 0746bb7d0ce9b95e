"""Where the running kernel keeps what BPF reads, according to its BTF."""

import struct
from contextlib import suppress
from typing import NamedTuple

from ebpfprof.arch import host_arch
from ebpfprof.linux.btf import Btf

KERNEL_BTF = "/sys/kernel/btf/vmlinux"


class KernelLayout(NamedTuple):
    """Offsets, in the order of `struct settings` in bpf/records.h."""

    task_flags: int = 0
    task_stack: int = 0
    task_mm: int = 0
    task_pid: int = 0
    task_tgid: int = 0
    task_comm: int = 0
    task_leader: int = 0
    task_pid_struct: int = 0
    task_thread_pointer: int = 0  # stays 0 if it is not known
    task_tid_address: int = 0
    task_alternate_stack: int = 0
    task_iowait_bit: int = 0  # in bits; stays 0 if it is not known
    mm_end_code: int = 0
    mm_start_stack: int = 0
    mm_exe_file: int = 0  # stays 0 if it is not known
    file_inode: int = 0
    pid_level: int = 0
    pid_numbers: int = 0
    task_uprobes: int = 0  # stays 0 if it is not known
    uprobes_returns: int = 0
    return_sp: int = 0
    return_address: int = 0
    return_next: int = 0


def layout_from_btf(path: str = KERNEL_BTF) -> KernelLayout | None:
    """None if the kernel has no BTF, or one that we cannot follow."""
    try:
        with open(path, "rb") as file:
            btf = Btf(file.read())
        return KernelLayout(
            task_flags=btf.offset("task_struct.flags"),
            task_stack=btf.offset("task_struct.stack"),
            task_mm=btf.offset("task_struct.mm"),
            task_pid=btf.offset("task_struct.pid"),
            task_tgid=btf.offset("task_struct.tgid"),
            task_comm=btf.offset("task_struct.comm"),
            task_leader=btf.offset("task_struct.group_leader"),
            task_pid_struct=btf.offset("task_struct.thread_pid"),
            task_thread_pointer=_thread_pointer(btf),
            task_tid_address=btf.offset("task_struct.clear_child_tid"),
            task_alternate_stack=btf.offset("task_struct.sas_ss_sp"),
            task_iowait_bit=btf.bit_offset("task_struct.in_iowait"),
            mm_end_code=btf.offset("mm_struct.end_code"),
            mm_start_stack=btf.offset("mm_struct.start_stack"),
            mm_exe_file=btf.offset("mm_struct.exe_file"),
            file_inode=btf.offset("file.f_inode"),
            pid_level=btf.offset("pid.level"),
            pid_numbers=btf.offset("pid.numbers"),
            **_pending_returns(btf),
        )
    except (OSError, LookupError, struct.error):
        return None


def _thread_pointer(btf: Btf) -> int:
    if member := host_arch().kernel.thread_pointer_member:
        with suppress(LookupError):
            return btf.offset(f"task_struct.{member}")
    return 0


def _pending_returns(btf: Btf) -> dict[str, int]:
    try:
        return {
            "task_uprobes": btf.offset("task_struct.utask"),
            "uprobes_returns": btf.offset("uprobe_task.return_instances"),
            "return_sp": btf.offset("return_instance.stack"),
            "return_address": btf.offset("return_instance.orig_ret_vaddr"),
            "return_next": btf.offset("return_instance.next"),
        }
    except LookupError:  # a kernel without uprobes
        return {}
