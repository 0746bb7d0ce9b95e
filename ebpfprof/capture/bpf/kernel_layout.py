"""Where the running kernel keeps what BPF reads, according to its BTF."""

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


# MERGED: Finds the kernel's layout by looking in our own task for values that we know.
#
# That stands in for BTF, which 32-bit kernels often lack. The distance to a task's saved
# registers is found this way on every kernel, since BTF does not tell it.


PEEK_BYTES = 512
STATE = Struct(f"=24xQII{PEEK_BYTES}s")  # struct state; it ends with what peek() found

_WORD = calcsize("P")
_TASK_BYTES = 16 << 10
_MM_BYTES = 2 << 10
_PID_BYTES = 1 << 10
_PID_HEAD_BYTES = 256
_NAMESPACE_BYTES = 256
_PID_LEVEL = 4  # behind the reference count, ever since there were namespaces
_KERNEL_STACK_SIZES = (16 << 10, 8 << 10, 32 << 10, 64 << 10)
_MARKER = 0x5EB9F9F5
_PR_GET_NAME = 16
_PR_GET_TID_ADDRESS = 40
_ALTERNATE_STACK_BYTES = 1 << 17


def locate_registers(calibrate: int, stack_offsets: Iterable[int]) -> int:
    """Makes BPF note where registers are saved. Returns the offset that led to the stack."""
    for offset in stack_offsets:
        for stack_size in _KERNEL_STACK_SIZES:
            for distance in range(stack_size - 64, stack_size - 512, -_WORD):
                if bpf.run_program(calibrate, (offset, distance, _MARKER), _MARKER):
                    return offset
    raise _not_found("saved registers")


def find_task_lookup_offsets(finder: int) -> tuple[int, int]:
    """The two offsets by which find_task() of bpf/sleepers.h gets from our id to our task."""
    for root in range(0, _NAMESPACE_BYTES, _WORD):
        for link in range(0, _PID_HEAD_BYTES, _WORD):
            if bpf.run_program(finder, (threading.get_native_id(), root, link)):
                return root, link
    raise ProfilerError(
        f"cannot find threads by their ids in Linux {os.uname().release}: it needs a newer ebpfprof"
    )


class Calibration:
    def __init__(self, programs: dict[str, int], state: mmap.mmap) -> None:
        self._programs = programs
        self._state = state

    def layout(self) -> KernelLayout:
        self._peek(0, 1)
        address, tid, pid, _ = STATE.unpack_from(self._state)
        with _alternate_stack() as alternate_stack:
            task = self._peek(address, _TASK_BYTES)
        known = procfs.stat_fields(threading.get_native_id())

        aligned = (at for at, word in _words(task).items() if word and word % mmap.PAGESIZE == 0)
        task_stack = locate_registers(self._programs["calibrate"], aligned)
        # Before that, arm saves our registers, which may hold copies of the values that we seek.
        task = bytes(task_stack) + task[task_stack:]
        words = _words(task)
        task_pid = _find(task, pack("II", tid, pid), "pid")
        task_mm, mm = self._find_mm(words, pack("LL", *_numbers(known, START_STACK, ARG_START)))
        later = {at: word for at, word in words.items() if at > task_pid and word}
        task_pid_struct, pid_numbers = self._find_pid_struct(later, address, tid)
        return KernelLayout(
            task_flags=_find(task, pack("I", *_numbers(known, FLAGS)), "flags", task_stack),
            task_stack=task_stack,
            task_mm=task_mm,
            task_pid=task_pid,
            task_tgid=task_pid + 4,
            task_comm=_find(task, _prctl(_PR_GET_NAME, 16).partition(b"\0")[0] + b"\0", "name"),
            task_leader=self._find_leader(later, task_pid, pid),
            task_pid_struct=task_pid_struct,
            task_tid_address=_find_tid_address(task),
            task_alternate_stack=_find(task, alternate_stack, "signal stack"),
            mm_end_code=_find(mm, pack("LL", *_numbers(known, START_CODE, END_CODE)), "code")
            + _WORD,
            mm_start_stack=_find(mm, pack("LL", *_numbers(known, START_STACK, ARG_START)), "stack"),
            pid_level=_PID_LEVEL,
            pid_numbers=pid_numbers,
        )

    def _find_mm(self, words: dict[int, int], content: bytes) -> tuple[int, bytes]:
        """A running process's `mm` and `active_mm` are equal neighbours."""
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
        """It links back to the word behind our pointer to it, which a small id's chance look-alike
        does not. It ends with our id in each namespace, from the host's down to ours.
        """
        ours = pack("I", threading.get_native_id())
        for offset, word in words.items():
            content = self._peek(word, _PID_BYTES)
            link = content.find(pack("L", task + offset + _WORD), 0, _PID_HEAD_BYTES)
            level = int.from_bytes(content[_PID_LEVEL : _PID_LEVEL + 4], "little")
            for numbers in range(link, _PID_HEAD_BYTES, _WORD) if link > 0 else ():
                is_first = content.startswith(pack("I", global_tid), numbers)
                if is_first and content.startswith(ours, numbers + level * 2 * _WORD):
                    return offset, numbers
        raise _not_found("pid namespaces")

    def _peek(self, address: int, size: int) -> bytes:
        """Kernel memory, with zeros for what cannot be read."""
        pieces = []
        for start in range(address, address + size, PEEK_BYTES):
            bpf.run_program(self._programs["peek"], (start % (1 << 64),))
            pieces.append(STATE.unpack_from(self._state)[-1])
        return b"".join(pieces)[:size]


def _words(data: bytes) -> dict[int, int]:
    return {_WORD * index: word for index, word in enumerate(memoryview(data).cast("L"))}


def _numbers(fields: list[bytes], *indexes: int) -> list[int]:
    return [int(fields[index]) for index in indexes]


def _find(data: bytes, value: bytes, what: str, start: int = 0) -> int:
    offset = data.find(value, start)
    if offset < 0:
        raise _not_found(what)
    return offset


def _find_tid_address(task: bytes) -> int:
    """`set_child_tid` comes first, and may be the same. 0 if the kernel will not tell it."""
    address = _prctl(_PR_GET_TID_ADDRESS, _WORD)
    offset = task.find(address) if any(address) else 0
    return max(offset, 0) + _WORD * (offset > 0 and task.startswith(address, offset + _WORD))


def _prctl(option: int, size: int) -> bytes:
    answer = buffer(bytes(size))
    libc.prctl(option, answer)
    return answer.raw[:size]


@contextmanager
def _alternate_stack() -> Iterator[bytes]:
    """Gives this thread a signal stack for a moment. Yields its address and size."""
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

route_to_tasks = find_task_lookup_offsets  # FORWARD  # noqa  # fmt: skip
