"""Hand-made events and tables, for the stages that need no kernel."""

from struct import pack

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.frame_table import Cie, Fde
from ebpfprof.events import Mapped, MemoryChunk, OpenFile, Sample, Thread
from ebpfprof.fs import Origin, Root, open_regular
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.unwind.outcome import METHODS
from ebpfprof.unwind.unwinder import Unwinder

BASE = 0x5000_0000
SP = 0x7000_0000


class FilesByPath:
    def open_mapped(self, mapped, pid):
        fd = open_regular(mapped.path)
        return None if fd is None else OpenFile(fd, Origin(Root("/"), mapped.path))

    def kernel_symbols(self, addresses):
        return []

    def kernel_build_id(self):
        return ""


def mapped(start, end, path="[anonymous]", offset=0, pid=1):
    return Mapped(0, pid, start, end, offset, int(path != "[anonymous]"), str(path))


def words(*values):
    return b"".join(pack("<Q", value % 2**64) for value in values)


def sample(registers, stack_at=0, stack=b"", arch=X86_64, **fields):
    """`registers` maps DWARF numbers to values; the others are zero."""
    return Sample(
        time=0,
        weight=1,
        thread=Thread(1, 1, "process", "thread"),
        kernel_stack=fields.pop("kernel_stack", b""),
        machine=arch.elf_machine,
        registers=words(*(registers.get(number, 0) for number in range(33))),
        stack=[MemoryChunk(stack_at, stack)],
        **fields,
    )


def fde(instructions, code_alignment=1):
    """At 0x1000, under x86_64's usual CIE: CFA = rsp + 8, and the return address below it."""
    cie = Cie(code_alignment, -8, 16)
    cie.instructions = bytes([0x0C, 7, 8, 0x90, 1])
    return Fde(0x1000, 0x100000, cie, bytes(instructions), 0)


class Process:
    """Has one library at BASE, whose file offsets equal its link addresses, and a stack at SP."""

    def __init__(self, path, arch=X86_64, methods=METHODS, debug_dirs=()):
        self.arch = arch
        self.images = Images(FilesByPath(), DebugSearch(debug_dirs), read_runtime_table)
        self.space = AddressSpace(1, self.images)
        self.space.add(mapped(BASE, BASE + (1 << 24), path))
        self.unwinder = Unwinder(frozenset(methods))
        self.sites = self.unwinder.table.sites

    def unwind(self, registers, *stack, **fields):
        """The frames' addresses, and the outcome."""
        size = self.arch.word_size
        data = b"".join((value % 256**size).to_bytes(size, "little") for value in stack)
        walk = self.unwinder.walk(sample(registers, SP, data, self.arch, **fields), self.space)
        self.walked = [self.sites[number] for number in memoryview(walk.sites).cast("i")]
        return [site.address + BASE * bool(site.image) for site in self.walked], walk.outcome

    def methods_used(self):
        return [site.rule.method for site in self.walked[:-1]]


def weights_by_details(mode):
    """Takes a mode's counts, as ((kernel stack, outcome, state), weight)."""
    table = mode.stack_counts.take([])
    details = list(table.details)
    return [
        (details[table.groups.second(table.rows.first(row))], table.count.select(row).weight)
        for row in range(table.rows.count)
    ]
