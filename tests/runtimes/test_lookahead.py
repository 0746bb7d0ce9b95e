"""Finding the return address of interrupted JIT code from its instructions."""

from ebpfprof.arch.x86_64 import RIP, RSP
from ebpfprof.runtimes.jit.lookahead import FRAME_RECORD, NO_FRAME, Lookahead

POP_RAX, POP_TO_MEMORY, RET = b"\x58", b"\x8f\x00", b"\xc3"
ZERO_RCX, PUSH_RCX = b"\x31\xc9", b"\x51"


def lookahead_in(code):
    return Lookahead(lambda address, size: code.ljust(size, b"\xcc")[address:])


def layout_of(code):
    return lookahead_in(code).layout_at(0)


def test_a_pop_before_the_return():
    assert layout_of(POP_RAX + RET)[:3] == (RSP, 16, ((RIP, -8),))


def test_a_word_popped_to_memory_is_not_taken_for_the_return_address():
    assert layout_of(POP_TO_MEMORY + ZERO_RCX + PUSH_RCX + RET) is None


def test_a_frame_that_is_left_for_a_tail_call():
    code = bytes.fromhex("488b6d00 4883c420 ffe1")  # mov rbp, [rbp]; add rsp, 32; jmp rcx
    assert layout_of(code) == FRAME_RECORD


def test_a_path_that_moves_sp_by_a_register_leaves_the_answer_to_another():
    code = bytes.fromhex("7e05 4c29d4 ffe1 c3")  # jle 1f; sub rsp, r10; jmp rcx; 1: ret
    assert layout_of(code) == NO_FRAME


def test_earlier_answers_do_not_change_later_ones():
    # nop; push rbp; mov rbp, rsp; push rax; nop; call; mov rsp, rbp; pop rbp; nop; ret
    pieces = ["90", "55", "4889e5", "50", "90", "e800000000", "488be5", "5d", "90", "c3"]
    code = bytes.fromhex("".join(pieces))
    starts = [len("".join(pieces[:n])) // 2 for n in range(len(pieces))]
    expected = [lookahead_in(code).layout_at(pc) for pc in starts]
    expected[7] = FRAME_RECORD  # equivalent, since SP equals the frame pointer there
    assert expected[:2] == expected[-2:] == [NO_FRAME] * 2
    shared = lookahead_in(code)
    assert [shared.layout_at(pc) for pc in starts] == expected
