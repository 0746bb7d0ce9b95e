"""Decoding of a JVM's generated code: instruction lengths, frame depths and loops."""

import random

import pytest

from ebpfprof.arch.scanning.x86_lengths import instruction_pattern
from ebpfprof.runtimes.hotspot.arm64 import Arm64Cpu
from ebpfprof.runtimes.hotspot.loops import PolledLoops
from ebpfprof.runtimes.hotspot.x86_64 import X86Cpu
from ebpfprof.runtimes.hotspot.x86_lengths import instruction_end

from support.tools import run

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


def arm64(folder, text):
    (folder / "code.s").write_text(text)
    run("aarch64-linux-gnu-as", folder / "code.s", "-o", folder / "code.o")
    run("aarch64-linux-gnu-objcopy", "-O", "binary", folder / "code.o", folder / "code")
    return (folder / "code").read_bytes()


@pytest.mark.parametrize(
    ("text", "size", "has_record"),
    [
        ("ldp x29, x30, [sp, #48]; add sp, sp, #64; ret", 56, True),
        ("add sp, sp, #64; ldr x8, [x28]; cmp sp, x8; b.hi .; ret", 56, False),
        ("add sp, sp, #64; b .", 56, False),
        ("cmp sp, x8; b.hi .; ret", -8, False),
        ("add sp, sp, #48; ldp x29, x30, [sp], #16; ret", 56, True),
        ("ldp q0, q1, [sp], #32; ldp x0, x1, [sp], #16; ldr x2, [sp], #16; b .", 120, True),
        ("ld1 {v0.1d-v3.1d}, [sp], #32; ld1 {v4.2d, v5.2d}, [sp], #32; br x8", 120, True),
        ("stp xzr, x9, [sp, #-16]!; blr x8; add sp, sp, #16; brk #0", 56, True),
        ("mov sp, x29; ldp x29, x30, [sp], #16; ret", 56, True),
    ],
)
def test_the_depth_in_an_arm64_frame_of_64_bytes(tmp_path, text, size, has_record):
    assert Arm64Cpu().depth_from_code_ahead(arm64(tmp_path, text), 64) == (size, has_record)


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("nop; nop; nop; nop; bl .-0x100", 0x5000 - 0x104),
        ("nop; nop; .inst 0xb0000008; add x8, x8, #0x20; blr x8", 0x5020),  # adrp of the next page
        (
            "mov x8, #1; movk x8, #2, lsl 16; movk x8, #3, lsl 32; stp x8, x9, [sp, #-16]!; blr x8",
            0x3_0002_0001,
        ),
        ("mov x8, #1; nop; nop; ldr x8, [x12]; blr x8", 0),
        ("nop; nop; nop; nop; br x8", -1),
    ],
)
def test_the_target_of_an_arm64_call(tmp_path, text, target):
    assert Arm64Cpu().call_target(arm64(tmp_path, text), 0x5000) == target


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
