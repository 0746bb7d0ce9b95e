"""Which x86 instructions Linux can probe (arch/x86/kernel/uprobes.c), and how jumps decide."""

import re

_CARRY, _PARITY, _ZERO, _SIGN, _OVERFLOW = 0, 2, 6, 7, 11

_VECTOR = rb"\xc4|\xc5|\x62"
_UNFIT = (
    # It refuses lock and the old segment prefixes, which also serve as notrack and as hints.
    rb"[\x64-\x67\xf2\xf3]*[\x26\x2e\x36\x3e\xf0]"
    # It refuses a 16-bit branch, and counts nop among the branches.
    rb"|[\x64-\x67\xf2\xf3]*\x66[\x64-\x67\xf2\xf3]*%(rex)s([\x70-\x7f\x90\xe8\xe9\xeb]|\x0f[\x80-\x8f])"
    # It takes a jump through thread-local memory, but the probe could not work out the target.
    rb"|[\x64\x65\x67]+%(rex)s\xff[\x20-\x27\x60-\x67\xa0-\xa7]"
    # A repeated string instruction is stepped a round at a time, and fires the probe on each.
    rb"|[\x64-\x67]*[\xf2\xf3][\x64-\x67\xf2\xf3]*%(rex)s[\xa4-\xa7\xaa-\xaf]"
    # It goes by the opcode byte alone, and so takes vector instructions for branches and pushes,
    # and an exchange with r8 for a nop. Traps, system calls and the flags do not mix with stepping.
    rb"|[\x64-\x67\xf2\xf3]*(%(r8)s%(rex)s(" + _VECTOR + rb"|[\x8e\x9c\x9d\xcc\xcd\xf4]|\xc7\xf8"
    rb"|\x0f[\x01\x05\x0b\x34\xb9]))"
)
_UNFIT_BY_WORD_SIZE = {
    4: re.compile(_UNFIT % {b"rex": b"", b"r8": b""}),
    8: re.compile(_UNFIT % {b"rex": rb"[\x40-\x4f]?", b"r8": rb"[\x41\x49]\x90|"}),
}
# From 6.18 it turns these into calls of a trampoline, which at first a forked child lacked.
_NOP_OF_FIVE_BYTES = re.compile(rb"(?=.{5}\Z)[\x40-\x4f\x64-\x67]*\x0f\x1f", re.DOTALL)
# Those that write to vector registers or to memory, and to no general register.
_HARMLESS = re.compile(
    rb"(\xc5.|\xc4..|\x62...)[\x10-\x13\x18\x19\x28\x29\x51-\x5f\x6e\x6f\x74-\x7c\x7f\xd6\xdb\xeb\xef]"
    rb"|\x66?\xf0\x66?[\x40-\x4f]?([\x01\x09\x21\x29\x31\x80\x81\x83\xfe\xff]|\x0f[\xab\xba])",
    re.DOTALL,
)


def can_probe(instruction: bytes, word_size: int) -> bool:
    if word_size == 8 and _NOP_OF_FIVE_BYTES.match(instruction):
        return False
    return _UNFIT_BY_WORD_SIZE[word_size].match(instruction) is None


def spares_arguments(instruction: bytes) -> bool:
    return _HARMLESS.match(instruction) is not None


def is_taken(condition: int, flags: int) -> bool:
    """Whether the conditional jump with this code jumps. An odd code negates the one below."""
    carry, parity, zero, sign, overflow = (
        flags >> bit & 1 for bit in (_CARRY, _PARITY, _ZERO, _SIGN, _OVERFLOW)
    )
    less = sign ^ overflow
    holds = (overflow, carry, zero, carry | zero, sign, parity, less, less | zero)[condition >> 1]
    return holds != condition & 1
