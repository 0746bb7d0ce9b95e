"""One regular expression that matches any x86 instruction, so that C does the splitting.

What no compiler emits for a user's program is left out: port I/O, far transfers, 16-bit
addresses, decimal arithmetic. Data among the code then soon fails to match.
"""

import re
from collections.abc import Iterable
from functools import cache

_NO_SIB = (0, 1, 2, 3, 5, 6, 7)
_ARITHMETIC = range(0, 0x40, 8)


def _any_of(values: Iterable[int]) -> bytes:
    return b"[%s]" % b"".join(b"\\x%02x" % value for value in values)


def _modrm(mod: int, *rms: int) -> bytes:
    return _any_of(byte for byte in range(256) if byte >> 6 == mod and byte & 7 in rms)


def extension(*numbers: int) -> bytes:
    """Looks ahead at a ModRM byte whose middle field completes the opcode."""
    return b"(?=%s)" % _any_of(byte for byte in range(256) if byte >> 3 & 7 in numbers)


def _either(*patterns: bytes) -> bytes:
    return b"(?:%s)" % b"|".join(patterns)


_OPERAND = b"(?>%s)" % _either(
    rb"[\xc0-\xff]",
    _modrm(1, *_NO_SIB) + b".",
    _modrm(1, 4) + b"..",
    _modrm(0, 0, 1, 2, 3, 6, 7),
    _modrm(0, 5) + b"....",
    _modrm(2, *_NO_SIB) + b"....",
    _modrm(2, 4) + b".....",
    _modrm(0, 4)
    + _either(
        _any_of(range(5, 256, 8)) + b"....", _any_of(byte for byte in range(256) if byte & 7 != 5)
    ),
)

_AFTER_0F = _either(
    rb"[\x80-\x8f]....",
    rb"[\x01\x0d\x10-\x1f\x28-\x2f\x40-\x6f\x74-\x76\x7c-\x7f\x90-\x9f\xa3\xa5\xab\xad-\xb1\xb3"
    rb"\xb6-\xb9\xbb-\xc1\xc3\xc7\xd0-\xfe]" + _OPERAND,
    rb"[\x05\x0b\x0e\x31\x33\x34\x77\xa2\xc8-\xcf]",
    rb"[\x70-\x73\xa4\xac\xba\xc2\xc4-\xc6]" + _OPERAND + b".",
    rb"\x38." + _OPERAND,
    rb"\x3a." + _OPERAND + b".",
)
_FIXED_SIZE = (
    _any_of([*(row + column for row in _ARITHMETIC for column in range(4)), 0x63])[:-1]
    + rb"\x84-\x8e\xd0-\xd3\xd8-\xdf]"
    + _OPERAND,
    rb"[\xe8\xe9]....",
    rb"[\x50-\x5f\x90-\x99\x9b-\x9f\xa4-\xa7\xaa-\xaf\xc3\xc9\xcc\xf4\xf5\xf8\xf9\xfc\xfd]",
    rb"[\x70-\x7f\xeb\x6a\xa8\xb0-\xb7\xcd\xe0-\xe3\x04\x0c\x14\x1c\x24\x2c\x34\x3c].",
    rb"\x0f" + _AFTER_0F,
    rb"[\x6b\x80\x83\xc0\xc1]" + _OPERAND + b".",
    rb"\xff" + extension(0, 1, 2, 4, 6) + _OPERAND,
    rb"[\xc6\xf6]" + extension(0) + _OPERAND + b".",
    rb"[\xf6\xf7]" + extension(2, 3, 4, 5, 6, 7) + _OPERAND,
    rb"\xfe" + extension(0, 1) + _OPERAND,
    rb"\x8f" + extension(0) + _OPERAND,
    rb"\xc2..|\xc8...|\xc6\xf8.|\xc7\xf8....",  # ret, enter, xabort, xbegin
)
_BEFORE_IMMEDIATE = _either(
    rb"[\xb8-\xbf\x68\xa9\x05\x0d\x15\x1d\x25\x2d\x35\x3d]",
    rb"[\x69\x81]" + _OPERAND,
    rb"[\xc7\xf7]" + extension(0) + _OPERAND,
)


def _vector(first: bytes) -> bytes:
    """VEX and EVEX. `first` is what the byte after the escape may be."""

    def in_maps(mask: int, *maps: int) -> bytes:
        return b"(?=%s)" % first + _any_of(byte for byte in range(256) if byte & mask in maps)

    def in_both(*maps: int) -> bytes:
        vex, evex = in_maps(31, *maps) + b".", in_maps(15, *maps) + b".."
        return _either(rb"\xc4" + vex, rb"\x62" + evex)

    with_immediate = rb"[\x70-\x73\xc2\xc4-\xc6]"
    in_first_map = _either(
        rb"\x77", with_immediate + _OPERAND + b".", rb"(?!\x77|%s)." % with_immediate + _OPERAND
    )
    return _either(
        _either(rb"\xc5" + first, in_both(1)) + in_first_map,
        in_both(2, 5, 6) + b"." + _OPERAND,
        in_both(3) + b"." + _OPERAND + b".",
    )


@cache
def instruction_pattern(word_size: int) -> re.Pattern[bytes]:
    prefixes = rb"\x26\x2e\x36\x3e\x64\x65\xf0\xf2\xf3" + rb"\x67" * (word_size == 8)
    any_prefixes, wide_prefixes = rb"[%s\x66]{0,12}+" % prefixes, rb"[%s]{0,12}+" % prefixes
    if word_size == 8:
        rex, wide = rb"[\x40-\x4f]?+", rb"[\x48-\x4f]"
        own = [rb"(?<!\x67)(?<!\x67[\x40-\x4f])[\xa0-\xa3].{8}", _vector(b".")]
        widened = [wide + _either(rb"[\xb8-\xbf].{8}", _BEFORE_IMMEDIATE + b"....")]
    else:
        rex, widened = b"", []
        own = [rb"[\x40-\x4f\x60\x61]|[\xa0-\xa3]....|\x67\xe8....", _vector(rb"[\xc0-\xff]")]
    return re.compile(
        _either(
            # A 16-bit branch has two lengths, depending on who made the CPU.
            rb"(?!\x66(?:[\xe8\xe9]|\x0f[\x80-\x8f]))"
            + any_prefixes
            + _either(rex + _either(*_FIXED_SIZE, *own), *widened),
            wide_prefixes + rex + _BEFORE_IMMEDIATE + b"....",
            any_prefixes + rex + _BEFORE_IMMEDIATE + b"..",
        ),
        re.DOTALL,
    )
