"""Events and tables made by hand, for the stages that need no kernel."""

import os
from struct import pack

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.frame_table import Cie, Fde
from ebpfprof.events import Mapped, Sample, Thread, Window


class FilesByPath:
    def open_mapped(self, mapped, pid):
        return os.open(mapped.path, os.O_RDONLY) if os.path.isfile(mapped.path) else None

    def kernel_symbols(self):
        return []

    def kernel_build_id(self):
        return ""


def mapped(start, end, path="[anonymous]", offset=0, pid=1):
    return Mapped(0, pid, start, end, offset, int(path != "[anonymous]"), str(path))


def words(*values):
    return b"".join(pack("<Q", value % 2**64) for value in values)


def sample(registers, stack_at=0, stack=b"", **fields):
    """`registers` maps DWARF numbers to values; the others are zero."""
    return Sample(
        time=0,
        weight=1,
        thread=Thread(1, 1, "process", "thread"),
        kernel_stack=b"",
        machine=X86_64.elf_machine,
        registers=words(*(registers.get(number, 0) for number in range(33))),
        windows=[Window(stack_at, stack)],
        **fields,
    )


def fde(instructions, code_alignment=1):
    """At 0x1000, under x86_64's usual CIE: CFA = rsp + 8, and the return address below it."""
    cie = Cie(code_alignment, -8, 16)
    cie.instructions = bytes([0x0C, 7, 8, 0x90, 1])
    return Fde(0x1000, 0x100000, cie, bytes(instructions), 0)
