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


class PltStub(NamedTuple):
    """Says where a stub leads, in one of three ways."""

    start: int
    got_slot: int | None = None  # the link address that it jumps through
    got_offset: int | None = None  # the same, counted from the start of the GOT
    relocation_index: int | None = None


class IdleProgram(NamedTuple):
    elf_machine: int
    elf_flags: int
    code: bytes  # a loop around the pause system call


class KernelAbi(NamedTuple):
    """What recording needs, when the kernel runs on this CPU."""

    bpf_syscall: int
    perf_event_open_syscall: int
    thread_pointer_member: str | None  # of task_struct, where one word holds it
    saved_registers: tuple[tuple[int, tuple[int, ...]], ...]
    """By the ELF machines whose code it can probe: the registers in pt_regs, -1 for others."""
    idle_32_bit_program: IdleProgram | None = None  # where the kernel runs 32-bit code too


class CallRegisters(NamedTuple):
    """Where integers and pointers are when a function is entered, and when it returns."""

    arguments: tuple[int, ...]
    result: int
    stack_arguments_at: int = 0  # from SP: those that the registers have no room for
    go_arguments: tuple[int, ...] = ()  # and Go's results; none where Go uses the stack
    goroutine: int = -1
    flags: int = -1  # where a jump to another function can have a condition


class Arch(NamedTuple):
    """Where a CPU has two instruction sets, bit 0 of the addresses below tells them apart."""

    name: str
    unames: tuple[str, ...]
    elf_machine: int
    word_size: int
    kernel: KernelAbi
    decoder_module: str  # in arch.instructions; it loads capstone, so it waits until needed

    register_count: int
    register_names: tuple[str, ...]  # each with its other names, if it has any
    sp: int
    pc: int
    return_register: int  # the link register, or the PC where calls push it
    syscall_result: int
    calling: CallRegisters

    frame_records: tuple[tuple[FrameLayout, ...], ...]
    """For each instruction set, the layouts that compilers use."""

    # Code that unwind tables miss or get wrong, known by its bytes.
    trampoline: Callable[[ReadCode, int], FrameLayout | None]
    """The frame at a return address that is no ordinary one: in a signal trampoline, or a root."""
    in_sigreturn: Callable[[ReadCode, int], FrameLayout | None]
    """The frame at an interrupted PC within a signal trampoline."""
    after_clone: Callable[[ReadCode, int], bool]
    """Whether a PC lies between the clone system call and the test of its result."""
    plt_frame: Callable[[ReadCode, int, int], FrameLayout | None]
    """The frame at (section start, PC) within a PLT."""
    plt_stub: Callable[[ReadCode, int, int], PltStub | None]
    """The stub that holds (section start, PC)."""
    follows_call: Callable[[ReadCode, int], bool]
    """Whether an address can be a return address."""

    frame_record_is_at_top: bool = True  # else it does not tell the caller's SP
    go_keeps_frame_pointers: bool = False
    signs_return_addresses: bool = False
    instruction_set_flag: tuple[int, int] | None = None  # the register and bit for bit 0 above

    @property
    def instruction_set_mask(self) -> int:
        """The bits of a code address that select the instruction set, and are no part of it."""
        return 1 if self.instruction_set_flag else 0
