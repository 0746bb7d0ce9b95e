"""All that the profiler needs to know about a CPU. Registers go by their DWARF numbers."""

from collections.abc import Callable
from typing import NamedTuple

ReadCode = Callable[[int, int], bytes]
"""(link address, size) to the bytes there; fewer where the file has no more."""


class FrameLayout(NamedTuple):
    """A frame's CFA is register `base` plus `size`; registers are saved at offsets from it."""

    base: int
    size: int
    saved: tuple[tuple[int, int], ...]
    is_signal_frame: bool = False
    is_root: bool = False
    return_register: int = -1  # where the return address ends up, if not in the CPU's usual one
    root_if_zero: int = -1  # a register that is zero in a newborn thread, which has no caller


class PltStub(NamedTuple):
    """Says where a stub leads: by the slot it jumps through, or by its lazy relocation."""

    start: int
    got_slot: int | None = None
    relocation_index: int | None = None


class KernelAbi(NamedTuple):
    """What recording needs, when the kernel runs on this CPU."""

    bpf_syscall: int
    perf_event_open_syscall: int
    thread_pointer_member: str  # of task_struct


class Arch(NamedTuple):
    name: str
    unames: tuple[str, ...]
    elf_machine: int
    kernel: KernelAbi

    register_count: int
    sp: int
    pc: int
    frame_record: FrameLayout

    # Code that comes without unwind tables, known by its instructions.
    trampoline: Callable[[ReadCode, int], FrameLayout | None]
    """The frame at a return address that no call made: the kernel or makecontext planted it."""
    interrupted_frame: Callable[[ReadCode, int], FrameLayout | None]
    """The frame at an interrupted PC, where the instructions around it leave no doubt."""
    plt_frame: Callable[[ReadCode, int, int], FrameLayout | None]
    """The frame at (section start, PC) within a PLT."""
    plt_stub: Callable[[ReadCode, int, int], PltStub | None]
    """The stub that holds (section start, PC)."""
    follows_call: Callable[[ReadCode, int], bool]
    """Whether an address can be a return address."""
