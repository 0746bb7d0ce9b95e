"""x86_64 and i386. What Linux can probe follows arch/x86/kernel/uprobes.c."""

import re
from collections.abc import Iterator
from itertools import accumulate

from ebpfprof.arch.descriptor import PltStub, ReadCode
from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.arch.patterns import signed_number
from ebpfprof.arch.scanning.scanner import (
    Instructions,
    InstructionScanner,
    JumpOperand,
    LinkInfo,
    Transfer,
)
from ebpfprof.arch.scanning.x86_lengths import extension, instruction_pattern
from ebpfprof.arch.x86_64 import BY_ENCODING

_CARRY, _PARITY, _ZERO, _SIGN, _OVERFLOW = 0, 2, 6, 7, 11

_VECTOR = rb"\xc4|\xc5|\x62"
_UNPROBEABLE = (
    # Linux refuses lock and the old segment prefixes, which also serve as notrack and hints.
    rb"[\x64-\x67\xf2\xf3]*[\x26\x2e\x36\x3e\xf0]"
    # It refuses a 16-bit branch, and counts nop among the branches.
    rb"|[\x64-\x67\xf2\xf3]*\x66[\x64-\x67\xf2\xf3]*%(rex)s([\x70-\x7f\x90\xe8\xe9\xeb]|\x0f[\x80-\x8f])"
    # It takes a jump through thread-local memory, but the probe could not work out the target.
    rb"|[\x64\x65\x67]+%(rex)s\xff[\x20-\x27\x60-\x67\xa0-\xa7]"
    # A repeated string instruction is stepped a round at a time, and fires the probe on each.
    rb"|[\x64-\x67]*[\xf2\xf3][\x64-\x67\xf2\xf3]*%(rex)s[\xa4-\xa7\xaa-\xaf]"
    # Linux looks only at the opcode byte, so it mistakes vector instructions for branches and
    # pushes, and xchg with r8 for a nop. Traps, system calls and pushf cannot be stepped.
    rb"|[\x64-\x67\xf2\xf3]*(%(r8)s%(rex)s(" + _VECTOR + rb"|[\x8e\x9c\x9d\xcc\xcd\xf4]|\xc7\xf8"
    rb"|\x0f[\x01\x05\x0b\x34\xb9]))"
)
_UNPROBEABLE_BY_WORD_SIZE = {
    4: re.compile(_UNPROBEABLE % {b"rex": b"", b"r8": b""}),
    8: re.compile(_UNPROBEABLE % {b"rex": rb"[\x40-\x4f]?", b"r8": rb"[\x41\x49]\x90|"}),
}
# Linux 6.18 turns these into calls of a trampoline, which a forked child at first lacked.
_NOP_OF_FIVE_BYTES = re.compile(rb"(?=.{5}\Z)[\x40-\x4f\x64-\x67]*\x0f\x1f", re.DOTALL)
# Those that write to vector registers or to memory, and to no general register.
_HARMLESS = re.compile(
    rb"(\xc5.|\xc4..|\x62...)[\x10-\x13\x18\x19\x28\x29\x51-\x5f\x6e\x6f\x74-\x7c\x7f\xd6\xdb\xeb\xef]"
    rb"|\x66?\xf0\x66?[\x40-\x4f]?([\x01\x09\x21\x29\x31\x80\x81\x83\xfe\xff]|\x0f[\xab\xba])",
    re.DOTALL,
)

_LOCK = b"\xf0"
_NOTRACK = 0x3E
_THREAD_SEGMENTS = frozenset(b"\x64\x65")
_RELATIVE_MODRM = rb"[\x05\x0d\x15\x1d\x25\x2d\x35\x3d]"

_TRANSFER = (
    rb"[\x26\x2e\x36\x3e\x64-\x67\xf2\xf3]*+%s(?:(?P<call>\xe8)|(?P<if>[\x70-\x7f]|\x0f[\x80-\x8f])"
    rb"|(?P<jump>[\xe9\xeb])|(?P<return>[\xc2\xc3])|(?P<computed_call>\xff%s)|(?P<computed>\xff%s)"
    rb"|(?P<trap>[\xcc\xf4]|\xcd\x03|\x0f[\x0b\xb9])|(?P<other_if>[\xe0-\xe3]|\xc7\xf8))"
)
_FLOWS = {"return": Flow.RETURN, "trap": Flow.TRAP, "computed_call": Flow.CALL}
_NOPS = rb"[\x66\x2e]*(\x90|\x0f\x1f.*)|\xf3\x0f\x1e[\xfa\xfb]"
# i386 also pads with lea 0(%esi), %esi and similar.
_IDLE_MOVES = rb"|\x2e?\x8d(\x76|\x74\x26|\xb6|\xb4\x26|\xbf|\xbc\x27)\0+|\x89\xf6|\x8b\xff"
_RELATIVE = re.compile(
    rb"[\x66\xf2\xf3]?[\x40-\x4f]?(?:[\x03\x33\x63\x8a\x8b\x8d]|\x0f[\x10\x28\x6f\xb6\xb7]"
    rb"|(?:\xc5.|\xc4..|\x62...).)" + _RELATIVE_MODRM + b"(....)",
    re.DOTALL,
)
_ABSOLUTE = re.compile(rb"(?:\x41?[\xb8-\xbf]|[\x48\x49]\xc7[\xc0-\xc7])(....)", re.DOTALL)
_NEAR_OFFSET = rb"(?=(...[\x00-\x1f\xe0-\xff]))"
_DIRECT_BRANCHES = (  # each with its size; one pattern for all would be far slower
    (rb"\xe8" + _NEAR_OFFSET, 5),
    (rb"\xe9" + _NEAR_OFFSET, 5),
    (rb"\xeb(?=(.))", 2),
    (rb"\xff\x15" + _NEAR_OFFSET, 6),
)
_FROM_GOT = re.compile(rb"[\x8b\x8d][\x80-\xbf](....)", re.DOTALL)

# A table of offsets: movslq (B,I,4), R; add B, R. On i386: add TABLE(B,I,4), R, or in two.
_TABLE_OF_OFFSETS = {
    8: re.compile(rb"[\x48-\x4f]\x63.[\x80-\xbf]\0?[\x48-\x4d][\x01\x03][\xc0-\xff]\Z", re.DOTALL),
    4: re.compile(rb"(\x03.[\x80-\xbf]....|\x8b.[\x80-\xbf]....\x01[\xc0-\xff])\Z", re.DOTALL),
}
# A retpoline calls over a trap for speculation, and then replaces or drops the return address.
_RETPOLINE = re.compile(rb"\xe8(.)\0\0\0\xf3\x90\x0f\xae\xe8", re.DOTALL)
_RETPOLINE_END = re.compile(
    rb"(?:([\x48\x4c]?)\x89(.)\x24|\x48\x8d\x64\x24\x08|\x8d\x64\x24\x04)\xc3", re.DOTALL
)


def is_taken(condition: int, flags: int) -> bool:
    """Whether the conditional jump with this code jumps. An odd code negates the one below."""
    carry, parity, zero, sign, overflow = (
        flags >> bit & 1 for bit in (_CARRY, _PARITY, _ZERO, _SIGN, _OVERFLOW)
    )
    less = sign ^ overflow
    holds = (overflow, carry, zero, carry | zero, sign, parity, less, less | zero)[condition >> 1]
    return holds != condition & 1


class Scanner(InstructionScanner):
    longest_instruction = 15
    alignment = 1
    has_literal_pools = False

    def __init__(self, word_size: int) -> None:
        super().__init__(word_size)
        self.pushed_by_call = word_size
        self._is_64_bit = word_size == 8
        self._registers = BY_ENCODING if self._is_64_bit else range(8)
        self._instruction = instruction_pattern(word_size)
        rex = rb"[\x40-\x4f]?" * self._is_64_bit
        self._transfer = re.compile(_TRANSFER % (rex, extension(2), extension(4)))
        self._padding = re.compile(_NOPS + _IDLE_MOVES * (not self._is_64_bit), re.DOTALL)

    def split(self, code: bytes, start: int) -> Instructions:
        pieces = self._instruction.findall(code)
        if sum(map(len, pieces)) < len(code):  # the search has skipped something: stop there
            pieces, offset = [], 0
            while match := self._instruction.match(code, offset):
                pieces.append(match[0])
                offset = match.end()
        return dict(zip(accumulate(map(len, pieces), initial=start), pieces, strict=False))

    def transfers(self, instructions: Instructions) -> list[Transfer]:
        matches = zip(instructions, map(self._transfer.match, instructions.values()), strict=True)
        return [self._classify(address, match, instructions) for address, match in matches if match]

    def _classify(self, address: int, match: re.Match[bytes], others: Instructions) -> Transfer:
        code, kind, opcode_end = match.string, match.lastgroup, match.end()
        end = address + len(code)
        if kind in _FLOWS:
            return Transfer(address, end, _FLOWS[kind])
        if kind == "computed":
            return self._computed_jump(address, code[: opcode_end - 1], code[opcode_end:], others)
        target = end + signed_number(code[opcode_end:])
        if kind == "if":
            target -= others.get(target - 1, b"").startswith(_LOCK)  # glibc skips it for one thread
            return Transfer(address, end, Flow.JUMP, target, True, code[opcode_end - 1] & 15)
        flow = Flow.CALL if kind == "call" else Flow.JUMP
        return Transfer(address, end, flow, target, kind == "other_if")

    def _computed_jump(
        self, address: int, prefixes: bytes, operand: bytes, others: Instructions
    ) -> Transfer:
        end = address + len(prefixes) + 1 + len(operand)
        if operand[0] == 0x25 and _THREAD_SEGMENTS.isdisjoint(prefixes):
            slot = signed_number(operand[1:]) + end * self._is_64_bit
            return Transfer(address, end, Flow.TAIL_CALL, slot=PltStub(address, got_slot=slot))
        before = b"".join([others.get(at, b"") for at in range(address - 10, address)])
        is_switch = _NOTRACK in prefixes or (
            operand[0] >= 0xC0 and _TABLE_OF_OFFSETS[self._word_size].search(before)
        )
        rex = prefixes[-1] if prefixes and prefixes[-1] >> 4 == 4 else 0
        where = None if is_switch else self._operand(operand, rex)
        return Transfer(address, end, Flow.COMPUTED_JUMP, operand=where)

    def _operand(self, code: bytes, rex: int) -> JumpOperand:
        mod, base, high = code[0] >> 6, code[0] & 7, (rex & 1) << 3
        if mod == 3 or base != 4:
            return JumpOperand(
                self._registers[base | high], -1, 1, signed_number(code[1:]), mod != 3
            )
        base, index = code[1] & 7, code[1] >> 3 & 7 | (rex & 2) << 2
        return JumpOperand(
            base=-1 if (mod, base) == (0, 5) else self._registers[base | high],
            index=-1 if index == 4 else self._registers[index],
            scale=1 << (code[1] >> 6),
            displacement=signed_number(code[2:]),
            is_memory=True,
        )

    def direct_branches(self, code: bytes, start: int) -> Iterator[tuple[int, int]]:
        for pattern, size in _DIRECT_BRANCHES:
            for match in re.finditer(pattern, code, re.DOTALL):
                address = start + match.start()
                yield address, address + size + signed_number(match[1])

    def addresses(self, instructions: Instructions, file: LinkInfo) -> Iterator[int]:
        relative = _RELATIVE if self._is_64_bit else _FROM_GOT
        for address, code in instructions.items():
            if len(code) < 5:
                continue
            if match := relative.fullmatch(code):
                yield signed_number(match[1]) + (
                    address + len(code) if self._is_64_bit else file.got
                )
            elif file.is_absolute and (match := _ABSOLUTE.fullmatch(code)):
                yield signed_number(match[1])

    def is_padding(self, instruction: bytes) -> bool:
        return self._padding.fullmatch(instruction) is not None

    def can_probe(self, instruction: bytes) -> bool:
        if self._is_64_bit and _NOP_OF_FIVE_BYTES.match(instruction):
            return False
        return _UNPROBEABLE_BY_WORD_SIZE[self._word_size].match(instruction) is None

    def preserves_arguments(self, instruction: bytes) -> bool:
        return _HARMLESS.match(instruction) is not None

    def can_test_condition(self, jump: Transfer) -> bool:
        return jump.condition >= 0

    def resolve_thunk(self, jump: Transfer, read: ReadCode) -> Transfer | None:
        code = read(jump.target or 0, 48)
        call = _RETPOLINE.match(code)
        if not call or not (ending := _RETPOLINE_END.match(code, 5 + call[1][0])):
            return None
        if ending[2] is None:
            return jump._replace(flow=Flow.RETURN, target=None)
        register = self._registers[ending[2][0] >> 3 & 7 | 8 * (ending[1] == b"\x4c")]
        return jump._replace(flow=Flow.COMPUTED_JUMP, target=None, operand=JumpOperand(register))
