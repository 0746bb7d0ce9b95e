"""Finds the offsets of the kernel's fields that BPF reads.

They come from BTF. Many 32-bit kernels have none, and there they are found by calibration: by
searching our own task_struct for values that we know. The place of a task's saved registers is
found that way on every kernel, since BTF does not give it.
"""

import ctypes
import mmap
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from struct import Struct, calcsize, pack
from typing import NamedTuple

from ebpfprof.arch import host_arch
from ebpfprof.errors import ProfilerError
from ebpfprof.linux import bpf, procfs
from ebpfprof.linux.btf import Btf
from ebpfprof.linux.procfs import ARG_START, END_CODE, FLAGS, START_CODE, START_STACK
from ebpfprof.syscalls import buffer, libc

KERNEL_BTF = "/sys/kernel/btf/vmlinux"
_PEEK_BYTES = 512
STATE = Struct(f"=24xQII{_PEEK_BYTES}s")  # of struct state, the fields that peek() writes

_WORD = calcsize("P")
# How much of each kernel structure is searched.
_TASK_BYTES = 16 << 10
_MM_BYTES = 2 << 10
_PID_BYTES = 1 << 10
_PID_HEAD_BYTES = 256
_NAMESPACE_BYTES = 256

_PID_LEVEL = 4  # in struct pid, it has always followed the reference count
_KERNEL_STACK_SIZES = (16 << 10, 8 << 10, 32 << 10, 64 << 10)
_MARKER = 0x5EB9F9F5
_PR_GET_NAME = 16
_PR_GET_TID_ADDRESS = 40
_ALTERNATE_STACK_BYTES = 1 << 17


class KernelLayout(NamedTuple):
    """Offsets in bytes, in the order of `struct settings` in bpf/records.h. 0 means unknown."""

    task_flags: int = 0
    task_stack: int = 0
    task_mm: int = 0
    task_pid: int = 0
    task_tgid: int = 0
    task_comm: int = 0
    task_leader: int = 0
    task_pid_struct: int = 0
    task_thread_pointer: int = 0
    task_tid_address: int = 0
    task_alternate_stack: int = 0
    task_iowait_bit: int = 0  # in bits
    mm_end_code: int = 0
    mm_start_stack: int = 0
    mm_auxv: int = 0
    mm_exe_file: int = 0
    file_inode: int = 0
    pid_level: int = 0
    pid_numbers: int = 0
    task_uprobes: int = 0
    uprobes_returns: int = 0
    return_sp: int = 0
    return_address: int = 0
    return_next: int = 0


def layout_from_btf(path: str = KERNEL_BTF) -> KernelLayout | None:
    """None if the kernel has no BTF, or if that is damaged or lacks a required field."""
    try:
        with open(path, "rb") as file:
            btf = Btf(file.read())
        layout = KernelLayout(
            task_flags=btf.offset("task_struct.flags"),
            task_stack=btf.offset("task_struct.stack"),
            task_mm=btf.offset("task_struct.mm"),
            task_pid=btf.offset("task_struct.pid"),
            task_tgid=btf.offset("task_struct.tgid"),
            task_comm=btf.offset("task_struct.comm"),
            task_leader=btf.offset("task_struct.group_leader"),
            task_pid_struct=btf.offset("task_struct.thread_pid"),
            task_tid_address=btf.offset("task_struct.clear_child_tid"),
            task_alternate_stack=btf.offset("task_struct.sas_ss_sp"),
            task_iowait_bit=btf.bit_offset("task_struct.in_iowait"),
            mm_end_code=btf.offset("mm_struct.end_code"),
            mm_start_stack=btf.offset("mm_struct.start_stack"),
            mm_auxv=btf.offset("mm_struct.saved_auxv"),
            mm_exe_file=btf.offset("mm_struct.exe_file"),
            file_inode=btf.offset("file.f_inode"),
            pid_level=btf.offset("pid.level"),
            pid_numbers=btf.offset("pid.numbers"),
        )
        if member := host_arch().kernel.thread_pointer_member:
            with suppress(LookupError):
                layout = layout._replace(task_thread_pointer=btf.offset(f"task_struct.{member}"))
        with suppress(LookupError):  # a kernel without uprobes
            layout = layout._replace(
                task_uprobes=btf.offset("task_struct.utask"),
                uprobes_returns=btf.offset("uprobe_task.return_instances"),
                return_sp=btf.offset("return_instance.stack"),
                return_address=btf.offset("return_instance.orig_ret_vaddr"),
                return_next=btf.offset("return_instance.next"),
            )
    except (OSError, LookupError, struct.error):
        return None
    return layout


def locate_saved_registers(calibrate: int, stack_offsets: Iterable[int]) -> int:
    """Runs calibrate() until it finds and stores the place. Returns the offset of `task.stack`."""
    for offset in stack_offsets:
        for stack_size in _KERNEL_STACK_SIZES:
            for distance in range(stack_size - 64, stack_size - 512, -_WORD):
                if bpf.run_program(calibrate, (offset, distance, _MARKER), _MARKER):
                    return offset
    raise _not_found("saved registers")


def find_task_lookup_offsets(find_task: int) -> tuple[int, int]:
    """Returns the two offsets with which the BPF program gets from a thread's id to its task."""
    for root in range(0, _NAMESPACE_BYTES, _WORD):
        for link in range(0, _PID_HEAD_BYTES, _WORD):
            if bpf.run_program(find_task, (threading.get_native_id(), root, link)):
                return root, link
    raise ProfilerError(
        f"cannot find threads by their ids in Linux {os.uname().release}: it needs a newer ebpfprof"
    )


class LayoutCalibration:
    """Finds a `KernelLayout` without BTF, by reading kernel memory with peek()."""

    def __init__(self, programs: dict[str, int], state: mmap.mmap) -> None:
        self._programs = programs
        self._state = state

    def layout(self) -> KernelLayout:
        self._peek(0, 1)
        address, tid, pid, _ = STATE.unpack_from(self._state)
        with _alternate_stack() as alternate_stack:
            task = self._peek(address, _TASK_BYTES)
        stat = procfs.stat_fields(threading.get_native_id())
        flags = pack("I", int(stat[FLAGS]))
        code_bounds = pack("LL", int(stat[START_CODE]), int(stat[END_CODE]))
        stack_and_arguments = pack("LL", int(stat[START_STACK]), int(stat[ARG_START]))

        aligned = (at for at, word in _words(task).items() if word and word % mmap.PAGESIZE == 0)
        task_stack = locate_saved_registers(self._programs["calibrate"], aligned)
        # arm saves our registers before that field, and they may hold copies of the sought values.
        task = bytes(task_stack) + task[task_stack:]
        words = _words(task)
        task_pid = _find(task, pack("II", tid, pid), "pid")
        task_mm, mm = self._find_mm(words, stack_and_arguments)
        later = {at: word for at, word in words.items() if at > task_pid and word}
        task_pid_struct, pid_numbers = self._find_pid_struct(later, address, tid)
        return KernelLayout(
            task_flags=_find(task, flags, "flags", task_stack),
            task_stack=task_stack,
            task_mm=task_mm,
            task_pid=task_pid,
            task_tgid=task_pid + 4,
            task_comm=_find(task, _prctl(_PR_GET_NAME, 16).partition(b"\0")[0] + b"\0", "name"),
            task_leader=self._find_leader(later, task_pid, pid),
            task_pid_struct=task_pid_struct,
            task_tid_address=_find_clear_child_tid(task),
            task_alternate_stack=_find(task, alternate_stack, "signal stack"),
            mm_end_code=_find(mm, code_bounds, "code") + _WORD,
            mm_start_stack=_find(mm, stack_and_arguments, "stack"),
            mm_auxv=_find(mm, _auxiliary_vector(), "auxiliary vector"),
            pid_level=_PID_LEVEL,
            pid_numbers=pid_numbers,
        )

    def _find_mm(self, words: dict[int, int], content: bytes) -> tuple[int, bytes]:
        """In a running process, `mm` and `active_mm` are adjacent and equal."""
        for offset, word in words.items():
            if word and word == words.get(offset + _WORD):
                mm = self._peek(word, _MM_BYTES)
                if content in mm:
                    return offset, mm
        raise _not_found("address space")

    def _find_leader(self, words: dict[int, int], task_pid: int, pid: int) -> int:
        for offset, word in words.items():
            if self._peek(word + task_pid, 8) == pack("II", pid, pid):
                return offset
        raise _not_found("main thread")

    def _find_pid_struct(
        self, words: dict[int, int], task: int, global_tid: int
    ) -> tuple[int, int]:
        """Returns the offsets of `task.thread_pid` and `pid.numbers`.

        struct pid ends with our id in each namespace, from the host's down to ours. A small id can
        match by chance, so it must also link back to the word after the task's pointer to it.
        """
        our_tid = pack("I", threading.get_native_id())
        for offset, word in words.items():
            content = self._peek(word, _PID_BYTES)
            link = content.find(pack("L", task + offset + _WORD), 0, _PID_HEAD_BYTES)
            level = int.from_bytes(content[_PID_LEVEL : _PID_LEVEL + 4], "little")
            for numbers in range(link, _PID_HEAD_BYTES, _WORD) if link > 0 else ():
                is_first = content.startswith(pack("I", global_tid), numbers)
                if is_first and content.startswith(our_tid, numbers + level * 2 * _WORD):
                    return offset, numbers
        raise _not_found("pid namespaces")

    def _peek(self, address: int, size: int) -> bytes:
        """Reads kernel memory. What cannot be read gives zeros."""
        pieces = []
        for start in range(address, address + size, _PEEK_BYTES):
            bpf.run_program(self._programs["peek"], (start % (1 << 64),))
            pieces.append(STATE.unpack_from(self._state)[-1])
        return b"".join(pieces)[:size]


def _words(data: bytes) -> dict[int, int]:
    return {_WORD * index: word for index, word in enumerate(memoryview(data).cast("L"))}


def _find(data: bytes, value: bytes, what: str, start: int = 0) -> int:
    offset = data.find(value, start)
    if offset < 0:
        raise _not_found(what)
    return offset


def _find_clear_child_tid(task: bytes) -> int:
    """0 if prctl does not give its value."""
    address = _prctl(_PR_GET_TID_ADDRESS, _WORD)
    if not any(address) or (offset := task.find(address)) <= 0:
        return 0
    # `set_child_tid` comes just before it, and may have the same value.
    return offset + _WORD if task.startswith(address, offset + _WORD) else offset


def _auxiliary_vector() -> bytes:
    with open("/proc/self/auxv", "rb") as file:
        return file.read()


def _prctl(option: int, size: int) -> bytes:
    answer = buffer(bytes(size))
    libc.prctl(option, answer)
    return answer.raw[:size]


@contextmanager
def _alternate_stack() -> Iterator[bytes]:
    """Gives this thread a temporary signal stack. Yields its packed address and size."""
    memory, previous = buffer(bytes(_ALTERNATE_STACK_BYTES)), buffer(bytes(3 * _WORD))
    address = ctypes.addressof(memory)
    libc.sigaltstack(pack("LiL", address, 0, _ALTERNATE_STACK_BYTES), previous)
    try:
        yield pack("LL", address, _ALTERNATE_STACK_BYTES)
    finally:
        libc.sigaltstack(previous, None)


def _not_found(what: str) -> ProfilerError:
    return ProfilerError(
        f"cannot find a task's {what} in Linux {os.uname().release}: "
        "it needs a newer ebpfprof, or a kernel built with CONFIG_DEBUG_INFO_BTF"
    )
