"""Registers and stacks that are half right, so that a walk gets somewhere before it goes wrong."""

from ebpfprof.arch import ARCHES
from ebpfprof.events import SECTION_HIDDEN_RETURNS, MemoryChunk, Sample, Section, Thread
from fuzz.damage import number, word

from support.synthetic import BASE, SP

STACK_WORDS = 96
TIME = 10**12


class Memory:
    """Of a process that has nothing but this."""

    def __init__(self, start, data):
        self._start, self._data = start, data

    def read(self, pid, address, size):
        offset = address - self._start
        return self._data[offset : offset + size] if 0 <= offset <= len(self._data) - size else b""


def sample(dice, arch, code_addresses, sections=()):
    size, wildness = arch.word_size, dice.choice((0, 0.05, 0.3))

    def value():
        if dice.random() < wildness:
            return number(dice)
        in_stack = SP + size * dice.randrange(STACK_WORDS)
        return in_stack if dice.random() < 0.35 else dice.choice(code_addresses)

    # The kernel holds a 32-bit thread's registers in 64 bits, and the thread may have set them all.
    registers = [value() for _ in range(33)]
    if dice.random() >= wildness:
        registers[arch.sp] = SP + size * dice.randrange(8)
    if dice.random() >= wildness:
        registers[arch.pc] = dice.choice(code_addresses) & ~arch.instruction_set_mask
    stack = b"".join([word(value(), size) for _ in range(STACK_WORDS)])
    if dice.random() < 0.005:  # a recursion, to about the most frames that a walk takes
        stack = word(dice.choice(code_addresses), size) * dice.choice((16_000, 40_000)) + stack
    hole = dice.choice((len(stack), len(stack), dice.randrange(len(stack))))
    windows = [MemoryChunk(SP, stack[:hole]), MemoryChunk(SP + hole + 16, stack[hole + 16 :])]
    hidden_returns = [Section(SECTION_HIDDEN_RETURNS, word(value()) + word(value()))] * (
        dice.random() < 0.1
    )
    return Sample(
        time=TIME + dice.randrange(10**9),
        weight=dice.randrange(1, 10**7),
        thread=Thread(1, 1, "process", "thread"),
        kernel_stack=word(number(dice)) * (dice.random() < 0.1),
        machine=arch.elf_machine,
        registers=b"".join(map(word, registers)),
        stack=[each for each in windows if each.data],
        sections=[*hidden_returns, *sections],
        initial_sp=dice.choice((0, SP + len(stack), SP + size * dice.randrange(STACK_WORDS))),
        cut_at=dice.choice((0, SP + len(stack))),
    )


def addresses_in(dice, program, count=12):
    pickers = dice.choices((program.place, program.return_address), k=count)
    return [BASE + pick(dice) for pick in pickers]


def samples_in(dice, program, count=8):
    """A process can map a file for any CPU, and run it."""
    arch = program.arch if dice.random() < 0.85 else dice.choice(ARCHES)
    addresses = addresses_in(dice, program, dice.choice((2, 12, 12)))
    return [sample(dice, arch, addresses) for _ in range(count)]
