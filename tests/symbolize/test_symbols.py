"""Names from ELF symbols, PLT stubs and kallsyms, compared with binutils."""

import random
import re

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, strategies

from ebpfprof.binary.elf import Elf
from ebpfprof.events import OpenFile
from ebpfprof.process.images import Images
from ebpfprof.symbolize import kernel
from ebpfprof.symbolize.demangle import demangle
from ebpfprof.symbolize.symbol_names import name_in_file

from support.synthetic import FilesByPath, mapped
from support.tools import CROSS_GCC, assemble, run, symbols_of, system_library


class FilesWithoutRoot(FilesByPath):
    """So that no debug file is found, whatever is installed."""

    def open_mapped(self, mapped, pid):
        return OpenFile(super().open_mapped(mapped, pid).fd)


def names_in(path, addresses):
    images = Images(FilesWithoutRoot())
    functions = name_in_file(
        str(path), images.image_for(mapped(0, 1, path), 1).tables, list(addresses)
    )
    images.close()
    return [functions[address].name for address in addresses]


@pytest.mark.parametrize("flags", [("-m64",), ("-m32",)], ids=str)
def test_headers_agree_with_pyelftools(tmp_path, flags):
    with assemble("f: ret\n.data\n.long 1", tmp_path / "f.so", *flags).open("rb") as file:
        ours, theirs = Elf(file.fileno()), ELFFile(file)
        assert [(s.offset, s.address, s.size, s.alignment, s.is_code) for s in ours.segments] == [
            (s["p_offset"], s["p_vaddr"], s["p_filesz"], s["p_align"], bool(s["p_flags"] & 1))
            for s in theirs.iter_segments()
        ]
        assert [(s.name, s.address, s.offset, s.size, s.link) for s in ours.sections] == [
            (s.name, s["sh_addr"], s["sh_offset"], s["sh_size"], s["sh_link"])
            for s in theirs.iter_sections()
        ]
        [note] = theirs.get_section_by_name(".note.gnu.build-id").iter_notes()
        assert ours.build_id == note["n_desc"]
    assert names_in(tmp_path / "f.so", [symbols_of(tmp_path / "f.so")["f"][0]]) == ["f"]


def test_names_in_libc_are_those_of_covering_symbols():
    libc = system_library("libc.so.6")
    rows = [line.split() for line in run("nm", "-DS", "--defined-only", libc).splitlines()]
    functions = [
        (int(row[0], 16), int(row[1], 16), row[3].partition("@")[0])
        for row in rows
        if len(row) == 4 and row[2] in "TWi"
    ]
    addresses = random.Random(1).sample(range(min(functions)[0], max(functions)[0]), 1000)
    covered = 0
    for address, name in zip(addresses, names_in(libc, addresses), strict=True):
        aliases = {alias for start, size, alias in functions if start <= address < start + size}
        assert name in aliases if aliases else re.fullmatch(r"libc\.so\.6\+0x\w+|\w+@plt", name)
        covered += bool(aliases)
    assert 200 < covered < 800


def test_aliases_labels_and_gaps(tmp_path):
    source = """
        .globl __read, read; .type __read, @function; .type read, @function
        __read: read: rd: nop; nop; .size __read, 2; .size read, 2; .size rd, 2
        nop
        .globl label; label: nop; nop
    """
    library = assemble(source, tmp_path / "a.so")
    start = symbols_of(library)["read"][0]
    assert names_in(library, range(start, start + 5)) == [
        "read",
        "read",
        f"a.so+{start + 2:#x}",
        "label",
        "label",
    ]
    run("strip", library)
    assert names_in(library, [start + 3, start + 4]) == ["label", f"a.so+{start + 4:#x}"]


@pytest.mark.parametrize(
    "flags", [(), ("-Wl,-z,ibtplt",), ("-fuse-ld=lld",), ("-fuse-ld=gold",)], ids=str
)
def test_plt_stubs_agree_with_objdump(build, flags):
    program = build("family.c", *flags)
    stubs = re.findall(r"^(\w+) <(\w+@plt)>:$", run("objdump", "-d", program), re.MULTILINE)
    assert len(stubs) > 15
    assert names_in(program, [int(address, 16) for address, _ in stubs]) == [n for _, n in stubs]


@pytest.mark.parametrize("cpu", CROSS_GCC)
@pytest.mark.parametrize("flags", [(), ("-no-pie", "-fno-pie")], ids=str)
def test_plt_stubs_of_other_cpus(build, cpu, flags):
    program = build("family.c", *flags, compiler=CROSS_GCC[cpu])
    listing = run(CROSS_GCC[cpu].replace("gcc", "objdump"), "-d", program)
    stubs = re.findall(r"^(\w+) <(\w+@plt)>:$", listing, re.MULTILINE)
    assert len(stubs) > 15
    for offset in (0, 4):
        addresses = [int(address, 16) + offset for address, _ in stubs]
        assert names_in(program, addresses) == [name for _, name in stubs]


def test_stubs_of_a_static_programs_ifuncs(build):
    program = build("chain.c", "-static")
    listing = run("objdump", "-d", "-j", ".plt", program)
    names = names_in(program, [int(a, 16) for a in re.findall(r"(\w+):.*\tjmp", listing)])
    assert {"memcpy@plt", "strlen@plt", "strcmp@plt"} <= set(names)
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("main", "main"),
        ("_Zinvalid", "_Zinvalid"),
        ("_ZN3foo3barEi.isra.0.cold", "foo::bar.isra.0.cold"),
        ("_ZN12_GLOBAL__N_13fooEv", "(anonymous namespace)::foo"),
        ("_ZZ4mainENKUlvE_clEv", "main::'lambda'()::operator()"),
        ("_Z3maxIiEPKT_S2_S2_", "max<int>"),
        (
            "_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_c",
            "std::operator<<<std::char_traits<char>>",
        ),
        ("_ZNK1AcvPKcEv", "A::operator char const*"),
        ("_ZThn16_N1A3runEv", "non-virtual thunk to A::run"),
        ("_ZN4core3ptr13drop_in_place17h0123456789abcdefE.llvm.123", "core::ptr::drop_in_place"),
        ("_ZN29_$LT$a..B$u20$as$u20$c..D$GT$3fmt17h0123456789abcdefE", "<a::B as c::D>::fmt"),
        ("_RNvNtCs1234_7mycrate5inner3foo", "mycrate::inner::foo"),
    ],
)
def test_demangle(symbol, name):
    assert demangle(symbol) == name


def test_libstdcxx_demangles_as_cxxfilt_does_it():
    listing = run("nm", "-D", "--defined-only", system_library("libstdc++.so.6"))
    symbols = re.findall(r" [TW] (_Z(?![TG])[^@\n]+)", listing)
    expected = run("c++filt", "--no-params", "--no-verbose", input="\n".join(symbols)).splitlines()

    def last_part(name):
        """The two differ in spacing, and in how they abbreviate the standard's classes."""
        while (shorter := re.sub(r"(?<!operator)(?<!operator<)<[^<>]*>", "", name)) != name:
            name = shorter
        return name.replace(" ", "").replace("basic_", "")

    pairs = [(last_part(demangle(s)), last_part(e)) for s, e in zip(symbols, expected, strict=True)]
    assert len(pairs) > 3000
    assert [pair for pair in pairs if pair[0] != pair[1]] == []


KERNEL = 0xFFFFFFFF81000000


@given(
    strategies.lists(strategies.integers(0, 200), min_size=1, unique=True),
    strategies.lists(strategies.integers(0, 220), min_size=1),
    strategies.integers(1, 10),
)
def test_kernel_address_takes_the_nearest_symbol_below(starts, offsets, block):
    lines = [b"%x t f%d\t[module]\n" % (KERNEL + start, start) for start in starts]
    blocks = [lines[n : n + block] for n in range(0, len(lines), block)]
    addresses = [KERNEL + offset for offset in offsets]
    symbols = kernel.symbols_of(kernel.lines_for(blocks, addresses), addresses)
    assert {address: symbol.name for address, symbol in symbols.items()} == {
        KERNEL + offset: f"f{max(start for start in starts if start <= offset)}"
        for offset in offsets
        if offset >= min(starts)
    }


def test_kernel_addresses_that_get_no_name():
    lines = [
        b"%x %s\n" % (KERNEL + 16 * n, s)
        for n, s in enumerate([b"T _stext", b"T _etext", b"D data"])
    ]
    addresses = [KERNEL + 1, KERNEL + 17, KERNEL + 33]
    assert kernel.symbols_of(lines, addresses) == {KERNEL + 1: (KERNEL, "_stext", "")}
    assert kernel.text_start(kernel.lines_for([lines], addresses[2:])) == KERNEL
    assert kernel.symbols_of([b"0000000000000000 T hidden\n"], addresses) == {}
