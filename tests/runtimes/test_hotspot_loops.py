"""Which of a compiled method's records speak for a PC in a loop."""

from ebpfprof.runtimes.hotspot.loops import PolledLoops

WORK = b"\x48\xff\xc0"  # inc %rax
POLL = b"\x41\x85\x02"
RETURN = b"\xc3"
TRAP = 0x1000


def branch(at, target, opcode=0x7C):
    return bytes([opcode, target - at - 2 & 0xFF])


def loops(code, records):
    return PolledLoops(code, 0, records, lambda target: target == TRAP)


def test_a_loop_without_a_poll_goes_by_the_loop_around_it():
    inner = WORK + branch(6, 3)
    code = WORK + inner + POLL + branch(11, 0) + WORK + POLL + branch(19, 0) + RETURN
    found = loops(code, {8: 1, 16: 2})
    assert [found.scopes_around(at) for at in (3, 13, 21)] == [{1}, {1, 2}, set()]


def test_an_inner_loops_poll_does_not_speak_for_the_outer_loop():
    code = WORK + WORK + POLL + branch(9, 3) + branch(11, 0) + RETURN
    found = loops(code, {6: 1})
    assert [found.scopes_around(at) for at in (0, 3, 11)] == [set(), {1}, set()]


def test_a_call_does_not_speak_for_its_loop():
    code = WORK + b"\xe8\0\1\0\0" + branch(8, 0) + RETURN
    assert not loops(code, {8: 1}).scopes_around(0)


def test_a_cycle_with_two_ways_in_is_no_loop():
    code = branch(0, 5) + WORK + WORK + POLL + branch(11, 2) + RETURN
    assert not any(loops(code, {8: 1}).scopes_around(at) for at in range(len(code)))


def test_a_trap_does_not_lead_into_the_block_after_it():
    trap = b"\xbe\xf6\xff\xff\xff\xe8" + (TRAP - 20).to_bytes(4, "little")
    loop = branch(2, 20) + POLL + branch(7, 2) + RETURN
    code = branch(0, 10) + loop + trap + WORK + branch(23, 4, 0xEB)
    assert loops(code, {4: 1, 20: 2}).scopes_around(20) == {1}
