"""Every row of the system's libraries, as we decode it and as pyelftools does."""

import pytest
from elftools.dwarf.callframe import FDE
from elftools.elf.elffile import ELFFile

from ebpfprof.binary.elf import Elf
from ebpfprof.binary.frame_table import eh_frame
from ebpfprof.unwind import cfi

from support.tools import system_library

pytestmark = pytest.mark.reference

GNU_ARGS_SIZE = 0x2E
KINDS = {
    "UNDEFINED": cfi.UNDEFINED,
    "OFFSET": cfi.AT_OFFSET,
    "VAL_OFFSET": cfi.IS_OFFSET,
    "REGISTER": cfi.IN_REGISTER,
    "EXPRESSION": cfi.AT_EXPRESSION,
    "VAL_EXPRESSION": cfi.IS_EXPRESSION,
}


def theirs(row):
    cfa = row["cfa"]
    rules = {
        register: (
            KINDS[rule.type],
            bytes(rule.arg) if isinstance(rule.arg, list) else rule.arg or 0,
        )
        for register, rule in row.items()
        if isinstance(register, int) and rule.type != "SAME_VALUE"
    }
    return bytes(cfa.expr) if cfa.expr else (cfa.reg, cfa.offset), rules


def ours(row):
    rules = {n: (r.kind, r.expression or r.operand) for n, r in row.rules.items()}
    return row.cfa_expression or (row.cfa_register, row.cfa_offset), rules


def spans(path):
    """The first and last address of each row, the row, and its entry."""
    with path.open("rb") as file:
        entries = ELFFile(file).get_dwarf_info(follow_links=False).EH_CFI_entries()
    for entry in (entry for entry in entries if isinstance(entry, FDE)):
        # pyelftools reads this one but will not run it. It changes no row.
        entry.instructions[:] = [i for i in entry.instructions if i.opcode != GNU_ARGS_SIZE]
        rows = entry.get_decoded().table
        end = entry["initial_location"] + entry["address_range"]
        for row, next_start in zip(rows, [*(row["pc"] for row in rows[1:]), end], strict=True):
            if row["pc"] < min(next_start, end):
                yield row["pc"], min(next_start, end) - 1, row, entry


@pytest.mark.parametrize(
    "library", ["libc.so.6", pytest.param("libstdc++.so.6", marks=pytest.mark.full)]
)
def test_every_row(library):
    path = system_library(library)
    compared = 0
    with path.open("rb") as file:
        table = eh_frame(Elf(file.fileno()))
        for first, last, row, entry in spans(path):
            for address in (first, last):
                fde = table.find(address)
                assert fde.start == entry["initial_location"]
                assert fde.end - fde.start == entry["address_range"]
                assert fde.cie.is_signal_frame == (b"S" in entry.cie["augmentation"])
                decoded = cfi.row_at(fde, address)
                assert ours(decoded) == theirs(row), hex(address)
                assert decoded.end == last + 1
            compared += 1
    assert compared > 20_000
