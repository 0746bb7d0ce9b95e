"""CFI instructions that system libraries rarely use, with results from the DWARF standard."""

import pytest

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.frame_table import CfiReader
from ebpfprof.unwind import cfi
from ebpfprof.unwind.outcome import Outcome, UnwindError

from support.synthetic import fde

RBX, RBP, RSP, RIP = 3, 6, 7, 16
CFA_OFFSET_16 = (0x0E, 16)


@pytest.mark.parametrize(
    ("instructions", "register", "expected"),
    [
        pytest.param([0x83, 2], RBX, (cfi.AT_OFFSET, -16), id="offset"),
        pytest.param([0x05, 3, 0x80, 1], RBX, (cfi.AT_OFFSET, -1024), id="offset_extended"),
        pytest.param([0x11, 3, 0x7E], RBX, (cfi.AT_OFFSET, 16), id="offset_extended_sf"),
        pytest.param([0x2F, 3, 2], RBX, (cfi.AT_OFFSET, 16), id="negative_offset_extended"),
        pytest.param([0x14, 3, 2], RBX, (cfi.IS_OFFSET, -16), id="val_offset"),
        pytest.param([0x15, 3, 0x7E], RBX, (cfi.IS_OFFSET, 16), id="val_offset_sf"),
        pytest.param([0x09, 16, 5], RIP, (cfi.IN_REGISTER, 5), id="register"),
        pytest.param([0x10, 3, 1, 0x30], RBX, (cfi.AT_EXPRESSION, b"\x30"), id="expression"),
        pytest.param([0x16, 3, 1, 0x30], RBX, (cfi.IS_EXPRESSION, b"\x30"), id="val_expression"),
        pytest.param([0x07, 16], RIP, (cfi.UNDEFINED, 0), id="undefined"),
        pytest.param([0x83, 2, 0x08, 3], RBX, None, id="same_value"),
        pytest.param([0x83, 2, 0xC3], RBX, None, id="restore"),
        pytest.param([0x90, 5, 0xD0], RIP, (cfi.AT_OFFSET, -8), id="restore to the CIE's"),
        pytest.param([0x90, 5, 0x06, 16], RIP, (cfi.AT_OFFSET, -8), id="restore_extended"),
        pytest.param([0x83, 2, 0x0A, 0xC3, 0x0B], RBX, (cfi.AT_OFFSET, -16), id="restore_state"),
        pytest.param([0x2E, 0x83, 2, 0x00], RBX, None, id="args_size and nop"),
        pytest.param([0x2C, 0x2D, 0x83, 2], RBX, (cfi.AT_OFFSET, -16), id="negate_ra_state"),
        pytest.param([0x2B, 2, 0x7F, 0x83, 2], RBX, (cfi.AT_OFFSET, -16), id="set_ra_state"),
    ],
)
def test_register_instruction(instructions, register, expected):
    rule = cfi.row_at(fde(instructions), 0x1000).rules.get(register)
    assert (rule and (rule.kind, rule.expression or rule.operand)) == expected


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        pytest.param([0x0C, 6, 16], (RBP, 16), id="def_cfa"),
        pytest.param([0x12, 6, 0x7E], (RBP, 16), id="def_cfa_sf"),
        pytest.param([0x0D, 6], (RBP, 8), id="def_cfa_register"),
        pytest.param([0x0E, 0x80, 0x80, 8], (RSP, 128 << 10), id="def_cfa_offset"),
        pytest.param([0x13, 0x7C], (RSP, 32), id="def_cfa_offset_sf"),
        pytest.param([0x0F, 1, 0x30], b"\x30", id="def_cfa_expression"),
        pytest.param([0x0F, 1, 0x30, 0x0D, 6], (RBP, 8), id="back from an expression"),
        pytest.param([0x0A, 0x0C, 6, 16, 0x0B], (RSP, 8), id="restore_state"),
    ],
)
def test_cfa_instruction(instructions, expected):
    row = cfi.row_at(fde(instructions), 0x1000)
    assert (row.cfa_expression or (row.cfa_register, row.cfa_offset)) == expected


@pytest.mark.parametrize(
    ("advance", "boundary"),
    [
        pytest.param([0x45], 0x1014, id="advance_loc"),
        pytest.param([0x02, 0x80], 0x1200, id="advance_loc1"),
        pytest.param([0x03, 0, 1], 0x1400, id="advance_loc2"),
        pytest.param([0x04, 0, 0, 1, 0], 0x41000, id="advance_loc4"),
        pytest.param([0x01, 0x34, 0x12, 0, 0, 0, 0, 0, 0], 0x1234, id="set_loc"),
    ],
)
def test_a_row_starts_at_its_address(advance, boundary):
    entry = fde([*advance, *CFA_OFFSET_16], code_alignment=4)
    assert [cfi.row_at(entry, pc).cfa_offset for pc in (boundary - 1, boundary)] == [8, 16]


@pytest.mark.parametrize(("word_size", "encoding"), [(4, 0x10), (4, 0x13), (4, 0x1B), (8, 0x10)])
def test_a_relative_pointer_leads_backwards_signed_or_not(word_size, encoding):
    distance = (-0x100).to_bytes(word_size, "little", signed=True)
    assert CfiReader(distance, 0x2000, word_size).pointer(encoding) == 0x1F00


def test_rows_before_an_unknown_opcode_are_usable():
    entry = fde([*CFA_OFFSET_16, 0x41, 0x3F])
    assert cfi.row_at(entry, 0x1000).cfa_offset == 16
    with pytest.raises(UnwindError) as raised:
        cfi.row_at(entry, 0x1001)
    assert raised.value.outcome is Outcome.UNSUPPORTED_OPCODE


@pytest.mark.parametrize("instructions", [[0x0E], [0x0E, *[0x80] * 11, 0], [0x0B], [0x0A] * 1000])
def test_damaged_instructions(instructions):
    with pytest.raises(BadFileError):
        cfi.row_at(fde(instructions), 0x1000)
