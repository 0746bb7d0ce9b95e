"""What the runtime needs to know about the JIT's code for one CPU.

    the scheduler's own stack              an Erlang process's heap
    | sched_thread_func  |                 | return address |  the end of the heap
    | return address     |                 | variables      |
    | (alignment)        |                 | return address |
    | Erlang's registers |                 | variables      | <- the Erlang stack pointer
    +--------------------+                 | (free)         |
    | C's frames         |

The generated function process_main makes the left frame, and never returns.
"""

from collections.abc import Callable
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch

RETURN_ADDRESS_IN_REGISTER = -8  # in place of a frame's size
BYTES_BEFORE_CALL = 256  # in which code switches to the scheduler's stack
BYTES_OF_VENEER = 24

_ALIGNMENT = 64

FrameSizes = tuple[list[int], list[int]]


class ProcessMain(NamedTuple):
    start: int
    end: int  # of the part that calls the scheduler, while no Erlang process runs
    frame_bytes: int  # from the scheduler register, before alignment

    def return_slots(self) -> range:
        """Where its return address may be, from the scheduler register."""
        return range(self.frame_bytes | 8, self.frame_bytes + _ALIGNMENT + 16, 16)


class Machine(NamedTuple):
    arch: Arch
    scheduler_register: int  # points at Erlang's registers
    process_register: int
    stack_register: int  # has the Erlang stack pointer, at least during most calls of C
    first_key: int  # where glibc keeps the values of pthread keys, from the thread pointer
    keys: int

    find_process_main: Callable[[bytes, int], ProcessMain | None]
    """In some code, which starts at the given address."""
    frame_sizes: Callable[[bytes], FrameSizes]
    """The offsets in a function at which the size of its frame changes, and the new sizes."""
    keeps_sp_in_register: Callable[[bytes], bool] | None = None
    """From the code before a call of C. Otherwise the process has it. None if it always does."""
    is_veneer: Callable[[bytes], bool] | None = None
    """Whether the code only jumps to a distant target. It may lie in any function."""
