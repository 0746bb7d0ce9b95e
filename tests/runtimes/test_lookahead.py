"""Finding the return address of interrupted JIT code from its instructions."""

from ebpfprof.arch.x86_64 import RIP, RSP
from ebpfprof.runtimes.jit.lookahead import Lookahead

POP_RAX, POP_TO_MEMORY, RET = b"\x58", b"\x8f\x00", b"\xc3"
ZERO_RCX, PUSH_RCX = b"\x31\xc9", b"\x51"


def layout_of(code):
    return Lookahead(lambda address, size: code.ljust(size, b"\xcc")[address:]).layout_at(0)


def test_a_pop_before_the_return():
    assert layout_of(POP_RAX + RET)[:3] == (RSP, 16, ((RIP, -8),))


def test_a_word_popped_to_memory_is_not_taken_for_the_return_address():
    assert layout_of(POP_TO_MEMORY + ZERO_RCX + PUSH_RCX + RET) is None
