"""Decoding of a JVM's generated code: instruction lengths, frame depths and loops."""

import random

import pytest

from ebpfprof.arch.scanning.x86_lengths import instruction_pattern
from ebpfprof.runtimes.hotspot.loops import PolledLoops
from ebpfprof.runtimes.hotspot.x86_64 import X86Cpu
from ebpfprof.runtimes.hotspot.x86_lengths import instruction_end

# Prefixes, and the escapes to each map of opcodes.
PREFIXES = ("", "48", "41", "66", "6648", "0f", "f30f", "660f38", "660f3a", "c5f8", "c4", "62")
WORK = b"\x48\xff\xc0"  # inc %rax
POLL = b"\x41\x85\x02"
RETURN = b"\xc3"
TRAP = 0x1000


@pytest.mark.parametrize("prefix", PREFIXES)
def test_lengths_agree_with_the_scanner(prefix):
    pattern, generator, compared = instruction_pattern(8), random.Random(prefix), 0
    for opcode in 8 * list(range(256)):
        code = bytes.fromhex(prefix) + bytes([opcode]) + generator.randbytes(16)
        if match := pattern.match(code):
            compared += 1
            assert instruction_end(code, 0) == match.end(), code.hex()
            assert instruction_end(match[0][:-1], 0) == 0, code.hex()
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
def test_the_depth_in_a_frame_of_64_bytes(code, size, has_saved_rbp):
    assert X86Cpu().depth_from_code_ahead(bytes.fromhex(code), 64) == (size, has_saved_rbp)


def branch(at, target, opcode=0x7C):
    return bytes([opcode, target - at - 2 & 0xFF])


def loops(code, records):
    return PolledLoops(X86Cpu(), code, 0, records, lambda target: target == TRAP)


def test_a_pc_gets_the_scopes_of_its_innermost_loop():
    inner = WORK + branch(6, 3)
    code = WORK + inner + POLL + branch(11, 0) + WORK + POLL + branch(19, 0) + RETURN
    found = loops(code, {8: 1, 16: 2})
    assert [found.scopes_around(at) for at in (3, 13, 21)] == [{1}, {1, 2}, set()]


def test_an_inner_loops_poll_does_not_apply_to_the_outer_loop():
    code = WORK + WORK + POLL + branch(9, 3) + branch(11, 0) + RETURN
    found = loops(code, {6: 1})
    assert [found.scopes_around(at) for at in (0, 3, 11)] == [set(), {1}, set()]


def test_a_call_is_not_a_poll():
    code = WORK + b"\xe8\0\1\0\0" + branch(8, 0) + RETURN
    assert not loops(code, {8: 1}).scopes_around(0)


def test_a_cycle_with_two_entries_is_not_a_loop():
    code = branch(0, 5) + WORK + WORK + POLL + branch(11, 2) + RETURN
    assert not any(loops(code, {8: 1}).scopes_around(at) for at in range(len(code)))


def test_a_trap_does_not_fall_through():
    trap = b"\xbe\xf6\xff\xff\xff\xe8" + (TRAP - 20).to_bytes(4, "little")
    loop = branch(2, 20) + POLL + branch(7, 2) + RETURN
    code = branch(0, 10) + loop + trap + WORK + branch(23, 4, 0xEB)
    assert loops(code, {4: 1, 20: 2}).scopes_around(20) == {1}
