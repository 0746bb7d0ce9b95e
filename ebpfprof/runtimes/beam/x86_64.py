"""The code of BEAM's JIT for x86_64. SP is on Erlang's stack, except during a call of C."""

# Compiled with mypyc.

import re
from typing import Final

from ebpfprof.arch.scanning.x86_lengths import instruction_pattern
from ebpfprof.arch.x86_64 import RBP, RBX, X86_64
from ebpfprof.runtimes.beam.machine import FrameSizes, Machine, ProcessMain
from ebpfprof.runtimes.beam.processes import SAVED_SP

# sub $SIZE, %rsp; and $-64, %rsp; mov %rsp, (%rdi); lea OFFSET(%rsp), %rbx
_PROCESS_MAIN: Final = (
    rb"(?s)\x48\x81\xec(....)\x48\x83\xe4\xc0\x48\x89\x27\x48\x8d(?:\x5c\x24(.)|\x9c\x24(....))"
)
_TO_SCHEDULER_STACK: Final = b"\x48\x8d\x63"  # lea OFFSET(%rbx), %rsp
_KEEP_SP: Final = b"\x48\x89\xe5"  # mov %rsp, %rbp
_SAVE_SP: Final = b"\x49\x89\x65" + bytes([SAVED_SP])  # mov %rsp, SAVED_SP(%r13)
_LONGEST_SWITCH: Final = 16
_PUSH_RBP: Final = 0x55
_LEAVE: Final = 0xC9
_RETURN: Final = 0xC3
_WIDE: Final = 0x48
_SUB_RSP: Final = 0xEC
_ADD_RSP: Final = 0xC4


def _find_process_main(code: bytes, address: int) -> ProcessMain | None:
    match = re.search(_PROCESS_MAIN, code)
    end = code.find(_TO_SCHEDULER_STACK, match.end()) if match else -1
    if match is None or end < 0:
        return None
    top = int.from_bytes(match[1], "little") - int.from_bytes(match[2] or match[3], "little")
    return ProcessMain(address + match.start(), address + end, top)


def _keeps_sp_in_register(code_before: bytes) -> bool:
    end = code_before.rfind(_TO_SCHEDULER_STACK)
    switch = code_before[max(0, end - _LONGEST_SWITCH) : max(0, end)]
    return _KEEP_SP in switch.replace(bytes([_PUSH_RBP]) + _KEEP_SP, b"") and _SAVE_SP not in switch


def _frame_sizes(code: bytes) -> FrameSizes:
    offsets, sizes = [0], [0]
    at = size = size_in_switch = 0
    at_labels: dict[int, int] = {}
    match = instruction_pattern(8).match
    while at < len(code):
        size = at_labels.get(at, size)
        if size != sizes[-1]:
            offsets.append(at)
            sizes.append(size)
        found = match(code, at)
        end = found.end() if found else at + 1
        first = code[at]
        second = code[at + 1] if end > at + 1 else 0
        if first == _WIDE and second in (0x81, 0x83) and code[at + 2] in (_SUB_RSP, _ADD_RSP):
            size += _number(code[at + 3 : end]) * (1 if code[at + 2] == _SUB_RSP else -1)
        elif first >> 4 == 7 or first in (0xE9, 0xEB):  # a jump
            at_labels.setdefault(end + _number(code[at + 1 : end]), size)
            size = size if first >> 4 == 7 else size_in_switch
        elif first == 0x0F and second >> 4 == 8:
            at_labels.setdefault(end + _number(code[at + 2 : end]), size)
        elif first in (_PUSH_RBP, _LEAVE):  # only with frame pointers
            size = 8 if first == _PUSH_RBP else 0
        elif first == 0xFF and second == 0x24:  # a jump through a table, to labels that are unknown
            size_in_switch = size
        elif first == _RETURN:
            size = size_in_switch
        at = end
    return offsets, sizes


def _number(operand: bytes) -> int:
    return int.from_bytes(operand, "little", signed=True)


MACHINE: Final = Machine(
    X86_64,
    scheduler_register=RBX,
    process_register=13,
    stack_register=RBP,
    first_key=0x318,
    keys=16,
    find_process_main=_find_process_main,
    frame_sizes=_frame_sizes,
    keeps_sp_in_register=_keeps_sp_in_register,
)
