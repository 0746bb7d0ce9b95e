"""A damaged or crafted file affects only its own frames."""

import lzma
import os
import struct
import time
import zlib
from importlib import import_module

import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.binary import compression
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.symbolize.demangle import demangle_all

from support.debug_forms import FORMS, TRUTH, compiled, embed_symbols
from support.naming import frames_in
from support.tools import assemble, symbols_of


def symbolized(path, addresses):
    """Returns the frames and the warnings."""
    warnings = []
    frames = frames_in(path, addresses, DebugSearch([], warnings.append))
    assert len(frames) == len(addresses)
    assert all(chain and all(frame[0] for frame in chain) for chain in frames)
    assert not any("internal error" in warning for warning in warnings), warnings
    return frames, " ".join(warnings)


def code_of(program, *functions):
    symbols = symbols_of(program)
    return [symbols[f][0] + n for f in functions for n in range(0, symbols[f][1], 3)]


def test_a_damaged_unit_does_not_affect_the_others(tmp_path):
    program = compiled(tmp_path)
    with program.open("r+b") as file:
        file.seek(ELFFile(file).get_section_by_name(".debug_info")["sh_offset"] + 4)
        file.write(b"\x63")  # the first unit's version
    frames, warnings = symbolized(program, code_of(program, "neighbour", "leaf"))
    assert frames[0] == [("neighbour", "", 0, 0)]
    assert list(reversed(TRUTH[-3:])) in frames
    assert "some source lines are missing: it has DWARF 99" in warnings


@pytest.mark.parametrize("truncated_file", ["program", ".debug/program.debug"])
def test_a_file_is_truncated_while_it_is_read(tmp_path, monkeypatch, truncated_file):
    addresses = code_of(compiled(tmp_path), "leaf")
    FORMS["debuglink"](tmp_path, None)
    truncated_file = tmp_path / truncated_file
    intact, outcomes = truncated_file.read_bytes(), set()
    real_pread = os.pread
    for reads in range(60):
        truncated_file.write_bytes(intact)
        countdown = iter(range(reads, -1000, -1))

        def pread(*arguments, countdown=countdown):
            if next(countdown) == 0:
                os.truncate(truncated_file, 100)
            return real_pread(*arguments)

        monkeypatch.setattr(os, "pread", pread)
        frames, _ = symbolized(tmp_path / "program", addresses)
        outcomes.add(frames[-1][-1][0].partition("+")[0])
    assert outcomes == {"program", "leaf"}


def with_section(program, name, content, is_compressed=False):
    """Points a section at new content, at the end of the file."""
    with program.open("r+b") as file:
        elf = ELFFile(file)
        header = elf["e_shoff"] + 64 * elf.get_section_index(name)
        end = file.seek(0, os.SEEK_END)
        file.write(content)
        file.seek(header + 8)
        file.write(struct.pack("<QQQQ", 0x800 * is_compressed, 0, end, len(content)))


@pytest.mark.parametrize(
    ("claimed", "problem"), [(1 << 30, "too large"), (1000, "beyond its limit")]
)
def test_a_section_that_inflates_without_end(tmp_path, claimed, problem):
    program = compiled(tmp_path)
    addresses = code_of(program, "leaf")
    bomb = struct.pack("<QQQ", 1, claimed, 1) + zlib.compress(bytes(1 << 22))
    with_section(program, ".debug_info", bomb, is_compressed=True)
    frames, warnings = symbolized(program, addresses)
    assert frames[0] == [("leaf", "inlined.c", 0, 0)]
    assert problem in warnings


def test_mini_debug_info_that_inflates_without_end(tmp_path):
    program = compiled(tmp_path)
    addresses = code_of(program, "leaf")
    embed_symbols(program)
    with_section(
        program,
        ".gnu_debugdata",
        lzma.compress(bytes(compression.RATIO_EXEMPT_BYTES + 1), preset=0),
    )
    frames, warnings = symbolized(program, addresses)
    assert frames[0][0][0] == f"program+{addresses[0]:#x}"
    assert "MiniDebugInfo was not used" in warnings


def test_zstd_in_many_frames(tmp_path):
    zstd = import_module(compression.ZSTD_MODULE)
    program = compiled(tmp_path)
    addresses = code_of(program, "leaf")
    with program.open("rb") as file:
        info = ELFFile(file).get_section_by_name(".debug_info").data()
    pieces = [zstd.compress(info[n : n + 100]) for n in range(0, len(info), 100)]
    with_section(
        program, ".debug_info", struct.pack("<QQQ", 2, len(info), 1) + b"".join(pieces), True
    )
    assert list(reversed(TRUTH[-3:])) in symbolized(program, addresses)[0]


def with_entries(path, entries, size=1):
    """A function `f` of `size` bytes, in a unit with these children. Abbreviation 2 is a function,
    3 an inlined call with an origin, 4 a name, and 5 a function with a list of ranges."""
    source = f"""
        .type f, @function; f: .fill {size}, 1, 0xc3; .size f, {size}
        .section .debug_abbrev
        .byte 1, 0x11, 1, 0x11, 1, 0x12, 0x0b, 0, 0
        .byte 2, 0x2e, 1, 0x11, 1, 0x12, 0x0b, 0, 0
        .byte 3, 0x1d, 1, 0x11, 1, 0x12, 0x0b, 0x31, 0x13, 0, 0
        .byte 4, 0x2e, 0, 0x03, 0x08, 0, 0
        .byte 5, 0x2e, 0, 0x55, 0x17, 0, 0, 0
        .section .debug_ranges
        .rept 20000; .quad 8, 9; .endr; .quad 0, 0
        .section .debug_info
        .macro code kind; .byte \\kind; .quad f; .byte {size}; .endm
        unit: .long end - unit - 4; .short 4; .long 0; .byte 8
        code 1
        name: .byte 4; .asciz "g"
        {entries}
        end:
    """
    return assemble(source, path), [symbols_of(path)["f"][0] + n for n in range(size)]


def test_calls_nested_without_end(tmp_path):
    entries = "code 2; .rept 50000; code 3; .long name - unit; .endr"
    [frames], _ = symbolized(*with_entries(tmp_path / "a.so", entries))
    assert [frame[0] for frame in frames] == ["g"] * 256 + ["f"]


def test_an_entry_that_is_its_own_origin(tmp_path):
    frames, warnings = symbolized(
        *with_entries(tmp_path / "a.so", "code 2; me: code 3; .long me - unit")
    )
    assert frames == [[("f", "", 0, 0)]]
    assert "in a cycle" in warnings


def test_a_small_file_that_would_take_hours(tmp_path, monkeypatch):
    def fast_times():  # the budget includes the time of child processes
        return os.times_result((0, 0, 149 * time.process_time(), 0, 0))

    monkeypatch.setattr(os, "times", fast_times)
    entries = ".rept 200000; .byte 5; .long 0; .endr"  # each goes through the one long list
    frames, warnings = symbolized(*with_entries(tmp_path / "a.so", entries))
    assert frames == [[("f", "", 0, 0)]]
    assert "takes over 30 s" in warnings


def test_names_that_would_fill_the_memory(tmp_path):
    """Each of 40 addresses has 250 inlined calls, and each of those a name of 16 KiB."""
    entries = """
        code 2; .set n, 0
        .rept 40
        .rept 250; .byte 3; .quad f + n / 250; .byte 1; .long long - unit + n; .set n, n + 1; .endr
        .fill 250, 1, 0
        .endr
        .byte 0
        long: .fill 30000, 1, 4; .byte 0
    """
    frames, warnings = symbolized(*with_entries(tmp_path / "a.so", entries, size=40))
    assert [len(each) for each in frames] == [1] * 40
    assert "take over 128 MiB" in warnings


def test_a_symbol_that_doubles_with_every_few_bytes():
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"

    def doubling(levels):
        return "_Z1fI1AIiiE" + "".join(f"S0_IS{d}_S{d}_E" for d in digits[1 : levels + 1]) + "Evv"

    names = demangle_all([doubling(1), doubling(6), doubling(35), "_Z1gv"])
    assert names[doubling(1)] == "f<A<int, int>, A<A<int, int>, A<int, int>>>"
    assert names[doubling(6)].count("int") == 2**8 - 2
    assert (names[doubling(35)], names["_Z1gv"]) == (doubling(35), "g")


def test_warnings_are_few_and_printable():
    warnings = []
    search = DebugSearch([], warnings.append)
    for number in range(100):
        search.warn(f"\x1b[2J{number // 2}")
    assert warnings == [*(f"\\x1b[2J{n}" for n in range(10)), "More files have problems."]
