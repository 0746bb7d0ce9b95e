"""Samples with partly valid registers and stacks, so that unwinding gets past the first frame."""

from ebpfprof.arch import ARCHES
from ebpfprof.events import SECTION_HIDDEN_RETURNS, MemoryChunk, Sample, Section, Thread
from fuzz.mutations import number, word

from support.synthetic import BASE, SP

STACK_WORDS = 96
TIME = 10**12


class SingleMappingMemory:
    """The memory of a process with one mapping."""

    def __init__(self, start, data):
        self._start, self._data = start, data

    def read(self, pid, address, size):
        offset = address - self._start
        return self._data[offset : offset + size] if 0 <= offset <= len(self._data) - size else b""


def sample(rng, arch, code_addresses, sections=()):
    size, error_rate = arch.word_size, rng.choice((0, 0.05, 0.3))

    def value():
        if rng.random() < error_rate:
            return number(rng)
        in_stack = SP + size * rng.randrange(STACK_WORDS)
        return in_stack if rng.random() < 0.35 else rng.choice(code_addresses)

    # The kernel holds a 32-bit thread's registers in 64 bits, and the thread may have set them all.
    registers = [value() for _ in range(33)]
    if rng.random() >= error_rate:
        registers[arch.sp] = SP + size * rng.randrange(8)
    if rng.random() >= error_rate:
        registers[arch.pc] = rng.choice(code_addresses) & ~arch.instruction_set_mask
    stack = b"".join([word(value(), size) for _ in range(STACK_WORDS)])
    if rng.random() < 0.005:  # a recursion, to about the unwinder's limit of frames
        stack = word(rng.choice(code_addresses), size) * rng.choice((16_000, 40_000)) + stack
    hole = rng.choice((len(stack), len(stack), rng.randrange(len(stack))))
    chunks = [MemoryChunk(SP, stack[:hole]), MemoryChunk(SP + hole + 16, stack[hole + 16 :])]
    hidden_returns = [Section(SECTION_HIDDEN_RETURNS, word(value()) + word(value()))] * (
        rng.random() < 0.1
    )
    return Sample(
        time=TIME + rng.randrange(10**9),
        weight=rng.randrange(1, 10**7),
        thread=Thread(1, 1, "process", "thread"),
        kernel_stack=word(number(rng)) * (rng.random() < 0.1),
        machine=arch.elf_machine,
        registers=b"".join(map(word, registers)),
        stack=[each for each in chunks if each.data],
        sections=[*hidden_returns, *sections],
        initial_sp=rng.choice((0, SP + len(stack), SP + size * rng.randrange(STACK_WORDS))),
        cut_at=rng.choice((0, SP + len(stack))),
    )


def addresses_in(rng, program, count=12):
    pickers = rng.choices((program.code_address, program.return_address), k=count)
    return [BASE + pick(rng) for pick in pickers]


def samples_in(rng, program, count=8):
    """A process can map a file for any CPU, and run it."""
    arch = program.arch if rng.random() < 0.85 else rng.choice(ARCHES)
    addresses = addresses_in(rng, program, rng.choice((2, 12, 12)))
    return [sample(rng, arch, addresses) for _ in range(count)]
