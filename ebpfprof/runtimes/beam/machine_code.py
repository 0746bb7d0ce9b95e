"""What the instructions of BEAM's JIT for x86_64 say about its two stacks.

    the scheduler's own stack              an Erlang process's heap
    | sched_thread_func  |                 | return address |  the end of the heap
    | return address     |                 | variables      |
    | (alignment)        |                 | return address |
    | Erlang's registers | <- rbx          | variables      | <- SP, in Erlang's code
    +--------------------+ <- SP, in C     | (free)         |

The generated function process_main makes the left frame, and never returns.
"""

import re
from typing import NamedTuple

from ebpfprof.arch.scanning.x86_lengths import instruction_pattern
from ebpfprof.arch.x86_64 import RBP, RBX, RSP
from ebpfprof.runtimes.beam.processes import SAVED_SP, Registers

REGISTERS = Registers(process=13, stack=RBP, sp=RSP, first_key=0x318, keys=16)
SCHEDULER_REGISTER = RBX
BYTES_BEFORE_CALL = 256  # in which code switches to the scheduler's stack

_ALIGNMENT = 64
# sub $SIZE, %rsp; and $-64, %rsp; mov %rsp, (%rdi); lea OFFSET(%rsp), %rbx
_PROCESS_MAIN = (
    rb"(?s)\x48\x81\xec(....)\x48\x83\xe4\xc0\x48\x89\x27\x48\x8d(?:\x5c\x24(.)|\x9c\x24(....))"
)
_TO_SCHEDULER_STACK = b"\x48\x8d\x63"  # lea OFFSET(%rbx), %rsp
_KEEP_SP = b"\x48\x89\xe5"  # mov %rsp, %rbp
_SAVE_SP = b"\x49\x89\x65" + bytes([SAVED_SP])  # mov %rsp, SAVED_SP(%r13)
_LONGEST_SWITCH = 16
_PUSH_RBP, _LEAVE = 0x55, 0xC9


class ProcessMain(NamedTuple):
    start: int
    end: int  # of the part that calls the scheduler, while no Erlang process runs
    return_slots: range  # where its return address may be, from SCHEDULER_REGISTER


def find_process_main(code: bytes, address: int) -> ProcessMain | None:
    match = re.search(_PROCESS_MAIN, code)
    end = code.find(_TO_SCHEDULER_STACK, match.end()) if match else -1
    if match is None or end < 0:
        return None
    top = int.from_bytes(match[1], "little") - int.from_bytes(match[2] or match[3], "little")
    slots = range(top | 8, top + _ALIGNMENT + 16, 16)
    return ProcessMain(address + match.start(), address + end, slots)


def keeps_sp_in_register(code_before: bytes) -> bool:
    """For code on the scheduler's stack. Otherwise the process has the Erlang stack pointer."""
    end = code_before.rfind(_TO_SCHEDULER_STACK)
    switch = code_before[max(0, end - _LONGEST_SWITCH) : max(0, end)]
    return _KEEP_SP in switch.replace(bytes([_PUSH_RBP]) + _KEEP_SP, b"") and _SAVE_SP not in switch


def frame_sizes(code: bytes) -> tuple[list[int], list[int]]:
    """The offsets in a function at which the size of its frame changes, and the new sizes.

    A new frame has old return addresses, until its variables are set.
    """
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
        instruction, first = code[at:end], code[at]
        if instruction.startswith((b"\x48\x83\xec", b"\x48\x81\xec")):
            size += int.from_bytes(instruction[3:], "little", signed=True)
        elif instruction.startswith((b"\x48\x83\xc4", b"\x48\x81\xc4")):
            size -= int.from_bytes(instruction[3:], "little", signed=True)
        elif first in (_PUSH_RBP, _LEAVE):  # only with frame pointers
            size = 8 if first == _PUSH_RBP else 0
        elif (distance := _jump_distance(instruction)) is not None:
            at_labels.setdefault(end + distance, size)
            size = size_in_switch if first in (0xE9, 0xEB) else size
        elif instruction.startswith(b"\xff\x24"):  # through a table, to labels that nothing names
            size_in_switch = size
        elif first == 0xC3:
            size = size_in_switch
        at = end
    return offsets, sizes


def _jump_distance(instruction: bytes) -> int | None:
    first = instruction[0]
    if first >> 4 == 7 or first in (0xE9, 0xEB):
        return int.from_bytes(instruction[1:], "little", signed=True)
    if first == 0x0F and len(instruction) == 6 and instruction[1] >> 4 == 8:
        return int.from_bytes(instruction[2:], "little", signed=True)
    return None
