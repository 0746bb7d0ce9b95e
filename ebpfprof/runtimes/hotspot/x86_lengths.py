"""The lengths of x86_64 instructions."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64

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
