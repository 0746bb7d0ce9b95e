"""Crafted unwind tables that are small or locally valid, but would be very costly to use."""

import os
from struct import pack

import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.arch.i386 import I386
from ebpfprof.arch.x86_64 import RIP, RSP
from ebpfprof.binary import frame_table
from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.exidx import exidx
from ebpfprof.binary.frame_table import DebugFrame, eh_frame
from ebpfprof.unwind import dwarf
from ebpfprof.unwind.outcome import Outcome

from support.synthetic import BASE, SP, Process
from support.tools import CROSS_GCC, assemble, symbols_of

GIB = 1 << 30
ARM_FUNCTION = "f: .fnstart; .save {r4-r11, lr}; nop; nop; .fnend; __aeabi_unwind_cpp_pr0: nop"


def walks(tmp_path, body, *offsets):
    """Unwinds from offsets in one function. The stack is full of returns to its second byte."""
    library = assemble(f"f: .cfi_startproc; {body}; .fill 9, 1, 0; .cfi_endproc", tmp_path / "a.so")
    start, process = BASE + symbols_of(library)["f"][0], Process(library, methods=["dwarf"])
    return [process.unwind({RIP: start + at, RSP: SP}, *[start + 1] * 999) for at in offsets]


def test_a_walks_expressions_share_one_limit(tmp_path):
    endless_loop = ".cfi_escape 0x16, 3, 3, 0x2f, 0xfd, 0xff"  # for a register that nobody needs
    [(frames, _)] = walks(tmp_path, f"{endless_loop}; .cfi_escape 0x0f, 2, 0x77, 8", 0)
    assert len(frames) == (1 << 17) // 1001 + 2


def test_a_row_of_more_registers_than_any_cpu_has(tmp_path):
    saves = ".set n, 20; .rept 300; .cfi_offset n, -8; .set n, n + 1; .endr"
    assert walks(tmp_path, saves, 0)[0][1] is Outcome.CORRUPT_TABLE


def test_long_entries_share_one_limit(tmp_path):
    """Each row costs the length of the whole entry, which is a little over `padding`."""
    padding = 1_000_000
    allowed = dwarf.MAX_LONG_ENTRY_WORK // padding
    rows = f".rept {allowed + 1}; .cfi_escape 0; nop; .endr"
    rows += f"; .rept {padding // 100}; .cfi_escape {','.join('0' * 100)}; .endr"
    rows += "; nop; .cfi_escape 0"  # the linker drops padding that no row follows
    outcomes = [outcome for _, outcome in walks(tmp_path, rows, *range(allowed + 1), 0)]
    assert [outcome is Outcome.CORRUPT_TABLE for outcome in outcomes] == [0] * allowed + [1, 0]


def debug_frame(functions, cie_padding=0, padding=0):
    cie = b"\xff\xff\xff\xff\1\0\1\x78\x10" + bytes(cie_padding)
    fdes = [pack("<IQQ", 0, start, 1) + bytes(padding) for start in range(1, functions + 1)]
    return DebugFrame(b"".join(pack("<I", len(entry)) + entry for entry in [cie, *fdes]), 8, 0)


def test_scanning_a_table_without_an_index_is_limited():
    limit = frame_table.MAX_SCANNED_ENTRIES
    table = debug_frame(limit + 10)
    assert table.find(limit - 1).start == limit - 1
    with pytest.raises(BadFileError):
        table.find(limit)


def test_entries_cannot_fill_the_memory():
    with pytest.raises(BadFileError):
        debug_frame(1, cie_padding=2000).find(1)
    table = debug_frame(66, padding=(1 << 20) - 100)
    assert all(table.find(address) for address in range(1, 66))
    with pytest.raises(BadFileError, match="too much memory"):
        table.find(66)


def test_arms_table_is_not_applied_to_another_cpu(tmp_path):
    library = assemble(ARM_FUNCTION, tmp_path / "a.so", compiler=CROSS_GCC["arm"])
    pc, process = BASE + symbols_of(library)["f"][0], Process(library, I386, ["ehabi"])
    assert process.unwind({I386.pc: pc, I386.sp: SP}, *[pc] * 20) == ([pc], Outcome.NO_TABLE)


def with_huge_segments(path, size=GIB):
    """Makes every segment huge, and extends the file with a hole to match."""
    with path.open("r+b") as file:
        elf = ELFFile(file)
        for index in range(elf["e_phnum"]):
            file.seek(elf["e_phoff"] + index * elf["e_phentsize"] + elf.elfclass // 2)
            file.write(pack("<I", GIB))
    os.truncate(path, size)
    return path.open("rb")


def test_tables_that_lie_in_a_hole(tmp_path):
    arm = assemble(ARM_FUNCTION, tmp_path / "arm.so", compiler=CROSS_GCC["arm"])
    with with_huge_segments(arm) as file:
        assert exidx(Elf(file.fileno())) is None

    library = assemble(".cfi_startproc; ret; .cfi_endproc", tmp_path / "a.so")
    with library.open("r+b") as file:
        elf = ELFFile(file)
        index, dynamic = (elf.get_section_by_name(name) for name in (".eh_frame_hdr", ".dynamic"))
        tags = [tag["d_tag"] for tag in dynamic.iter_tags()]
        for place in (
            index["sh_offset"] + 8,
            dynamic["sh_offset"] + 16 * tags.index("DT_STRSZ") + 8,
        ):
            file.seek(place)
            file.write(pack("<I", GIB // 16))
    for size, limit in ((GIB, 32 << 20), (99_999, 99_999)):
        with with_huge_segments(library, size) as file:
            elf = Elf(file.fileno())
            rows = eh_frame(elf).index().rows
            assert limit // 2 < len(rows) <= limit
            assert len(rows) % 8 == 0
            assert limit // 2 < len(dynamic_strings(elf)) <= limit
