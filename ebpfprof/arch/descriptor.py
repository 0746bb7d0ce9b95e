"""What the profiler needs to know about a CPU. Registers are identified by their DWARF numbers.

To port to a little-endian CPU with up to 33 registers, start from riscv64's files:

1. Add ebpfprof/arch/NAME.py with an `Arch`, and NAME to `_NAMES` in ebpfprof/arch/__init__.py.
2. Add ebpfprof/arch/instructions/NAME.py with a `decoder` (see effects.py).
3. Add ebpfprof/arch/scanning/NAME.py with a `scanner`, for uprobes.
4. Add arch/NAME/registers.h, which copies the kernel's pt_regs in DWARF order.
5. Add arch/NAME/guest.toml, with Debian's names and QEMU's flags.
6. Run `ebpfprof check` on the CPU's libc. It compares the decoder with the compiler's tables.
7. Add the CPU to tests/oracle and tests/guests.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ebpfprof.arch.patterns import CodePatterns

ReadCode = Callable[[int, int], bytes]
"""Reads (link address, size). The result is shorter where the file ends."""


class FrameLayout(NamedTuple):
    """A frame's CFA is register `base` plus `size`; registers are saved at offsets from it."""

    base: int
    size: int
    saved: tuple[tuple[int, int], ...]
    is_signal_frame: bool = False
    is_root: bool = False
    return_register: int = -1  # the register with the return address, if not the usual one


ROOT = FrameLayout(0, 0, (), is_root=True)


def signal_frame(
    sp: int, pc: int, offset: int, order: Iterable[int], word_size: int
) -> FrameLayout:
    """The kernel has saved the registers in `order`, from `offset` bytes above SP."""
    saved = tuple((number, word_size * slot) for slot, number in enumerate(order) if number >= 0)
    return FrameLayout(sp, offset, saved, is_signal_frame=True, return_register=pc)


class PltStub(NamedTuple):
    """Where a PLT stub leads, given in one of three ways."""

    start: int
    got_slot: int | None = None  # the link address that it jumps through
    got_offset: int | None = None  # the same, as an offset in the GOT
    relocation_index: int | None = None


class IdleProgram(NamedTuple):
    """A tiny 32-bit program that is started to read the 32-bit vDSO."""

    elf_machine: int
    elf_flags: int
    code: bytes  # a loop around the pause system call


class KernelAbi(NamedTuple):
    """What recording needs, when the kernel runs on this CPU."""

    bpf_syscall: int
    perf_event_open_syscall: int
    thread_pointer_member: str | None  # of task_struct, if it is a single word
    saved_registers: tuple[tuple[int, tuple[int, ...]], ...]
    """For each ELF machine that the kernel can probe: the registers in pt_regs, -1 for others."""
    idle_32_bit_program: IdleProgram | None = None  # where the kernel runs 32-bit code too


class CallRegisters(NamedTuple):
    """Where integers and pointers are when a function is entered, and when it returns."""

    arguments: tuple[int, ...]
    result: int
    stack_arguments_at: int = 0  # offset from SP of the arguments that are not in registers
    go_arguments: tuple[int, ...] = ()  # also Go's results; empty if Go uses the stack
    goroutine: int = -1
    flags: int = -1  # the flags register, if a tail call can be conditional


class Arch(NamedTuple):
    """A CPU architecture. If it has two instruction sets, bit 0 of an address selects one."""

    name: str
    unames: tuple[str, ...]
    elf_machine: int
    word_size: int
    kernel: KernelAbi
    decoder_module: str  # in `instructions` and `scanning`; imported on first use

    register_count: int
    register_names: tuple[str, ...]  # each with its aliases, separated by spaces
    sp: int
    pc: int
    return_register: int  # the link register, or the PC where calls push it
    syscall_result: int
    calling: CallRegisters

    frame_records: tuple[tuple[FrameLayout, ...], ...]
    """For each instruction set, the layouts that compilers use."""

    patterns: CodePatterns
    plt_frame: Callable[[ReadCode, int, int], FrameLayout | None]
    """The frame at (section start, PC) within a PLT."""
    plt_stub: Callable[[ReadCode, int, int], PltStub | None]
    """The stub at (section start, PC)."""
    follows_call: Callable[[ReadCode, int], bool]
    """Whether an address can be a return address."""

    frame_record_is_at_top: bool = True  # otherwise it does not give the caller's SP
    go_keeps_frame_pointers: bool = False
    signs_return_addresses: bool = False
    instruction_set_flag: tuple[int, int] | None = None  # the status register, and its Thumb bit

    @property
    def instruction_set_mask(self) -> int:
        """The bits of a code address that only select the instruction set."""
        return 1 if self.instruction_set_flag else 0
