"""The only file that touches ebpfprof: it hands a step to the unwinder as BPF would."""

from elftools.elf.elffile import ELFFile

from ebpfprof.events import MemoryChunk, Sample, Thread
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.unwind.unwinder import Unwinder
from oracle.linux import PAGE
from oracle.program import segments_of

from support.synthetic import FilesByPath, mapped

_THREAD = Thread(1, 1, "program", "program")


class Walker:
    def __init__(self, path, methods, machine, initial_sp):
        self._machine = machine
        self._initial_sp = initial_sp
        self._unwinder = Unwinder(methods=methods)
        self._images = Images(FilesByPath())
        self._space = AddressSpace(_THREAD.pid, self._images)
        with path.open("rb") as file:
            code = [segment for segment in segments_of(ELFFile(file)) if segment.is_code]
        for address, size, offset, *_ in code:
            end = address + size + PAGE - 1 & -PAGE
            self._space.add(mapped(address & -PAGE, end, path, offset & -PAGE))

    def walk(self, step):
        """The PC followed by the return addresses, and the name of the outcome."""
        sample = Sample(
            time=0,
            weight=1,
            thread=_THREAD,
            kernel_stack=b"",
            machine=self._machine,
            registers=step.registers,
            stack=[MemoryChunk(step.stack_address, step.stack)],
            initial_sp=self._initial_sp,
        )
        walk = self._unwinder.walk(sample, self._space)
        sites = self._unwinder.table.sites
        found = [sites[number].address + 1 for number in memoryview(walk.sites).cast("i")]
        if found:
            found[0] -= 1  # only callers lie a byte before their addresses
        return tuple(found), str(walk.outcome)

    def close(self):
        self._images.close()
