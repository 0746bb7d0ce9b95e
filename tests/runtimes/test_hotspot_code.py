"""What is read off the instructions that a JVM has generated."""

import random

import pytest

from ebpfprof.arch.scanning.x86_lengths import instruction_pattern
from ebpfprof.runtimes.hotspot.machine_code import depth_by_way_out, end_of

# Prefixes, and the escapes to each map of opcodes.
OPENINGS = ("", "48", "41", "66", "6648", "0f", "f30f", "660f38", "660f3a", "c5f8", "c4", "62")


@pytest.mark.parametrize("opening", OPENINGS)
def test_lengths_are_those_that_the_scanner_finds(opening):
    pattern, dice, compared = instruction_pattern(8), random.Random(opening), 0
    for opcode in 8 * list(range(256)):
        code = bytes.fromhex(opening) + bytes([opcode]) + dice.randbytes(16)
        if match := pattern.match(code):
            compared += 1
            assert end_of(code, 0) == match.end(), code.hex()
            assert end_of(match[0][:-1], 0) == 0, code.hex()
    assert compared >= 200


@pytest.mark.parametrize(
    ("code", "size", "has_saved_rbp"),
    [
        ("4883c430 5d c3", 56, True),  # add $48, %rsp; pop %rbp; ret
        ("493b6728 0f8700000000 c3", 0, False),  # the poll before a return
        ("b85dc35dc3 415a 58 e900000000 5d", 72, True),  # mov; pop %r10; pop %rax; jmp
        ("4881ec00010000 4881c408010000 ffe0", 64, True),  # sub $256; add $264; jmp *%rax
        ("50 6a01 ff7008 e800000000 f4", 56, True),  # three arguments of a call; hlt
        ("488be5 5d c3", 56, True),  # mov %rbp, %rsp hides how much is popped
    ],
)
def test_the_way_out_of_a_frame_of_64_bytes(code, size, has_saved_rbp):
    depth = depth_by_way_out(bytes.fromhex(code), 64)
    assert (depth.size, depth.has_saved_rbp) == (size, has_saved_rbp)
