"""DWARF expressions, with results from the standard."""

import pytest
from elftools.dwarf.dwarf_expr import DW_OP_name2opcode

from ebpfprof.unwind.expression import evaluate
from ebpfprof.unwind.frame import Registers, StackMemory
from ebpfprof.unwind.outcome import Outcome, UnwindError

from support.synthetic import sample, words


def value_of(text, cfa=None, rip=0, sp=0x7000, word_size=8):
    """Opcodes by their names in pyelftools, operand bytes in decimal."""
    code = bytes(int(w) if w.isdigit() else DW_OP_name2opcode[f"DW_OP_{w}"] for w in text.split())
    captured = sample({7: sp, 3: 33, 16: rip}, sp, words(0x1122334455667788, -2))
    registers = Registers(17)
    registers.load(captured.registers)
    stack = StackMemory(word_size)
    stack.start(captured)
    return evaluate(code, registers, stack, 0x550000, cfa)


MINUS_7 = "const1s 249"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lit31", 31),
        ("const1u 249", 249),
        (MINUS_7, -7),
        ("const2u 0 128", 0x8000),
        ("const2s 0 128", -0x8000),
        ("const4u 0 0 0 128", 1 << 31),
        ("const4s 0 0 0 128", -1 << 31),
        ("const8u 1 0 0 0 0 0 0 1", (1 << 56) + 1),
        ("const8s" + " 255" * 8, -1),
        ("constu 185 100", 12857),
        ("consts 128 127", -128),
        ("addr 16" + " 0" * 7, 0x550010),
        ("breg7 120", 0x7000 - 8),
        ("bregx 3 1", 34),
        ("reg3", 33),
        ("regx 3", 33),
        ("breg7 8 deref", -2),
        ("breg7 1 deref_size 2", 0x6677),
        ("lit3 dup mul", 9),
        ("lit1 lit2 drop", 1),
        ("lit1 lit2 over", 1),
        ("lit1 lit2 lit3 pick 2", 1),
        ("lit1 lit5 swap minus", 4),
        ("lit1 lit2 lit3 rot", 2),
        ("lit1 lit2 lit3 rot drop drop", 3),
        (f"{MINUS_7} abs", 7),
        ("lit7 neg", -7),
        ("lit0 not", -1),
        ("lit12 lit10 and", 8),
        ("lit12 lit10 or", 14),
        ("lit12 lit10 xor", 6),
        (f"{MINUS_7} lit2 div", -3),
        (f"{MINUS_7} lit10 mod", (2**64 - 7) % 10),
        ("lit1 plus_uconst 128 1 nop", 129),
        ("lit9 plus_uconst 248" + " 255" * 8 + " 1", 1),
        ("lit1 const1u 63 shl", -(2**63)),
        ("lit1 const1u 63 shl dup plus", 0),
        (f"{MINUS_7} const1u 60 shr", 15),
        (f"{MINUS_7} lit1 shra", -4),
        (f"{MINUS_7} lit1 lt", 1),
        (f"{MINUS_7} lit1 gt", 0),
        ("lit1 lit1 le lit1 lit1 ge plus", 2),
        ("lit1 lit2 eq", 0),
        ("lit1 lit2 ne", 1),
        ("lit1 skip 1 0 lit2", 1),
        ("lit5 lit1 bra 1 0 lit2", 5),
        ("lit5 lit0 bra 1 0 lit2", 2),
        ("lit3 lit1 minus dup bra 250 255", 0),
    ],
)
def test_operation(text, expected):
    assert value_of(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("breg7 8 const4u 248 255 255 255 plus deref", 0x55667788),
        ("breg7 8 deref lit0 lt", 1),
        ("breg7 0 lit4 shra", 0xFF000700),
        (f"{MINUS_7} lit28 shr", 15),
        (f"{MINUS_7} lit10 mod", (2**32 - 7) % 10),
        ("lit1 lit31 shl dup plus lit0 eq", 1),
    ],
)
def test_operation_on_32_bits(text, expected):
    assert value_of(text, sp=0xF0007000, word_size=4) == expected


def test_a_registers_expression_starts_from_the_cfa():
    assert value_of("lit8 minus", cfa=0x7010) == 0x7008


def test_the_expression_of_a_plt():
    text = "breg7 8 breg16 0 lit15 and lit11 ge lit3 shl plus"
    assert [value_of(text, rip=0x1030 + n) for n in (0, 6, 11)] == [0x7008, 0x7008, 0x7010]


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("", Outcome.CORRUPT_TABLE),
        ("plus", Outcome.CORRUPT_TABLE),
        ("const4u 1", Outcome.CORRUPT_TABLE),
        ("lit1 lit0 div", Outcome.CORRUPT_TABLE),
        ("skip 253 255", Outcome.CORRUPT_TABLE),
        ("skip 0 128", Outcome.CORRUPT_TABLE),
        ("breg7 9 deref", Outcome.STACK_UNREADABLE),
        ("breg20 0", Outcome.UNKNOWN_REGISTER),
        ("call_frame_cfa", Outcome.UNSUPPORTED_OPCODE),
    ],
)
def test_failure(text, outcome):
    with pytest.raises(UnwindError) as raised:
        value_of(text)
    assert raised.value.outcome is outcome
