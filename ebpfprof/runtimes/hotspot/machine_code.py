"""Decodes x86_64 code to find a frame's size where the JVM's records do not give it."""

# Compiled with mypyc.

import re
from typing import Final

from ebpfprof.native import i64
from ebpfprof.runtimes.hotspot.memory import signed, unsigned

PROLOGUE_BYTES: Final = 160
AHEAD_BYTES: Final = 768  # a barrier's slow path saves and restores every live register
LONGEST_CALL: Final = 13

# push %rbp; maybe mov %rsp, %rbp; sub $N, %rsp
# Or sub $N, %rsp, whose start a jump may have replaced; mov %rbp, N-8(%rsp)
_PROLOGUE: Final = re.compile(
    rb"(?P<push>\x55)(?:\x48\x8b\xec)?(?P<rest>\x48\x83\xec.|\x48\x81\xec..\0\0)"
    rb"|(?P<all>(?:\x48\x81\xec..|\xe9....)\0\0)(?P<save>\x48\x89(?:\x6c\x24.|\xac\x24..\0\0))"
    rb"|(?P<only>\x55)\x48\x8b\xec",
    re.DOTALL,
)

# `instruction_end` runs at every new PC, so it does not use `arch.scanning.x86_lengths`. That
# regular expression takes 19 ms to compile, and 380 ns for an instruction instead of 170 ns when
# both are called from Python. A test checks that they agree.
#
# What follows each opcode, in rows of 16:
#   .  nothing             1 to 8  so many bytes      z  4 bytes, or 2 after 0x66
#   q  z, or 8 after REX.W      m  an operand         b  an operand and a byte
#   d  an operand and z         t  m, but b or d for `test`
#   p  an opcode                e  the rest of one    x  no program has it
_FIRST_MAP: Final = (
    b"mmmm1zxxmmmm1zxe" b"mmmm1zxxmmmm1zxx" b"mmmm1zpxmmmm1zpx" b"mmmm1zpxmmmm1zpx"
    b"pppppppppppppppp" b"................" b"xxemppppzd1bxxxx" b"1111111111111111"
    b"bdxbmmmmmmmmmmmm" b"..........x....." b"8888....1z......" b"11111111qqqqqqqq"
    b"bb2.eebd3.xx.1xx" b"mmmmxxxxmmmmmmmm" b"1111xxxx44x1xxxx" b"pxpp..tt..xx..mm"
)  # fmt: skip
_AFTER_0F: Final = (
    b"xmxxx.xxxxx.xm.x" b"mmmmmmmmmmmmmmmm" b"xxxxxxxxmmmmmmmm" b"x.x..xxxexexxxxx"
    b"mmmmmmmmmmmmmmmm" b"mmmmmmmmmmmmmmmm" b"mmmmmmmmmmmmmmmm" b"bbbbmmm.mmmmmmmm"
    b"4444444444444444" b"mmmmmmmmmmmmmmmm" b"xx.mbmxxxxxmbmmm" b"mmxmxxmmmmbmmmmm"
    b"mmbmbbbm........" b"mmmmmmmmmmmmmmmm" b"mmmmmmmmmmmmmmmm" b"mmmmmmmmmmmmmmmx"
)  # fmt: skip

# The bytes between SP and the return address, and whether the caller's RBP is among them.
FrameDepth = tuple[int, bool]


class Prologue:
    """Where the code at an entry begins to build the frame, and where it has done so."""

    def __init__(self, entry: int, code: bytes) -> None:
        self.entry = entry
        self._start = self._end = 0
        self._saves_rbp_last = False
        if match := _PROLOGUE.search(code):
            self._saves_rbp_last = match["all"] is not None
            self._start = match.end("all") if self._saves_rbp_last else match.start() + 1
            self._end = match.end()

    def depth_at(self, offset: int, frame_bytes: int) -> FrameDepth | None:
        """None once the frame is built."""
        if offset < self._start:
            return (0, False)
        if offset >= self._end:
            return None
        return (frame_bytes - 8, False) if self._saves_rbp_last else (8, True)


def depth_from_code_ahead(code: bytes, frame_bytes: int) -> FrameDepth:
    """Follows `code` without branching, through an epilogue or the pops of extra words.

    The JVM gives the frame's size, so only the difference is needed. `unwind.analysis` works
    out the whole size, by searching the function's paths with capstone.
    """
    popped: i64 = 0
    at: i64 = 0
    while end := instruction_end(code, at):
        if code[at] == 0x5D:  # pop %rbp
            return (popped + 8, True)
        if code[at] == 0xC3:  # ret
            return (popped, False)
        rex: i64 = 0
        if code[at] & 0xF0 == 0x40:
            rex, at = code[at], at + 1
        opcode, modrm = code[at], code[at + 1] if at + 1 < end else 0
        if _stops_scan(rex, opcode, modrm):
            break
        if rex == 0x48 and opcode in (0x81, 0x83) and modrm in (0xC4, 0xEC):  # add, sub $N, %rsp
            size = signed(code, at + 2, end - at - 2)
            popped += size if modrm == 0xC4 else -size
        else:
            popped += 8 * _words_popped(opcode, modrm)
        at = end
    # `popped` is negative after the arguments of a call that does not return here.
    return (frame_bytes - 8 + max(popped, 0), True)


def _stops_scan(rex: i64, opcode: i64, modrm: i64) -> bool:
    if opcode == 0xFF:
        return rex in (0, 0x41) and modrm & 0xF8 == 0xE0  # jmp *REG
    if opcode == 0x8B:
        return rex in (0x48, 0x49) and modrm & 0x38 == 0x20  # mov to %rsp
    return not rex and opcode in (0xE9, 0xEB, 0xC9, 0xCC, 0xF4)  # jmp, leave, int3, hlt


def _words_popped(opcode: i64, modrm: i64) -> i64:
    if opcode & 0xF8 == 0x58 or opcode in (0x8F, 0x9D):
        return 1
    if opcode == 0xFF:
        return -1 if modrm & 0x38 == 0x30 and modrm < 0xC0 else 0
    return -1 if opcode & 0xF8 == 0x50 or opcode in (0x68, 0x6A, 0x9C) else 0


def call_target(before: bytes, return_address: int) -> int:
    """The target of the call that ends `before`: 0 if it is indirect, -1 if there is no call."""
    if len(before) < LONGEST_CALL:
        return -1
    if before.startswith(b"\x49\xba") and before.endswith(b"\x41\xff\xd2"):  # through %r10
        return unsigned(before, 2, 8)
    if before[-5] == 0xE8:
        return return_address + signed(before, LONGEST_CALL - 4, 4)
    is_indirect = (
        (before[-2] == 0xFF and before[-1] >> 3 in (0x02, 0x1A))
        or (before[-3] == 0xFF and before[-2] >> 3 == 0x0A)
        or (before[-6] == 0xFF and before[-5] >> 3 == 0x12)
    )
    return 0 if is_indirect else -1


def instruction_end(code: bytes, start: i64) -> i64:
    """The end of the instruction at `start`. 0 if it is invalid or incomplete."""
    try:
        end = _instruction_end(code, start)
    except IndexError:
        return 0
    return end if end <= len(code) else i64(0)


def _instruction_end(code: bytes, at: i64) -> i64:
    z: i64 = 4
    is_wide = False
    while _FIRST_MAP[code[at]] == ord("p"):
        z = i64(2) if code[at] == 0x66 else z
        is_wide = code[at] & 0xF8 == 0x48
        at += 1
    z = i64(4) if is_wide else z
    opcode = code[at]
    form = _FIRST_MAP[opcode]
    if form == ord("e"):
        return _end_of_escaped(code, at)
    if form == ord("t"):
        is_test = code[at + 1] & 0x38 == 0
        form = (ord("b") if opcode == 0xF6 else ord("d")) if is_test else ord("m")
    elif form == ord("q"):
        form = ord("8") if is_wide else ord("z")
    return _end_of_form(form, code, at + 1, z)


def _end_of_escaped(code: bytes, at: i64) -> i64:
    escape, second = code[at], code[at + 1]
    if escape == 0x0F:
        if _AFTER_0F[second] != ord("e"):
            return _end_of_form(_AFTER_0F[second], code, at + 2, 4)
        table, at = 2 if second == 0x38 else 3, at + 2
    elif escape == 0xC5:  # VEX
        table, at = 1, at + 2
    else:  # its longer form, or EVEX
        table, at = second & 7, at + (3 if escape == 0xC4 else 4)
    opcode = code[at]
    if table == 1 and opcode == 0x77:  # vzeroupper
        return at + 1
    has_byte = table == 3 or (table == 1 and opcode in b"\x70\x71\x72\x73\xc2\xc4\xc5\xc6")
    return _end_of_operand(code, at + 1) + (1 if has_byte else 0)


def _end_of_form(form: i64, code: bytes, at: i64, z: i64) -> i64:
    if form == ord("m"):
        return _end_of_operand(code, at)
    if form == ord("b"):
        return _end_of_operand(code, at) + 1
    if form == ord("d"):
        return _end_of_operand(code, at) + z
    if form == ord("z"):
        return at + z
    if form == ord("x"):
        return 0
    return at if form == ord(".") else at + form - ord("0")


def _end_of_operand(code: bytes, at: i64) -> i64:
    """A ModRM byte, with its index byte and displacement."""
    mode, base = code[at] >> 6, code[at] & 7
    if mode != 3 and base == 4:
        at += 1
        base = code[at] & 7
    if mode == 1:
        return at + 2
    return at + 5 if mode == 2 or (mode == 0 and base == 5) else at + 1
