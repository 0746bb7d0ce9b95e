"""Lines and inlined frames, for programs whose source marks the expected results."""

import os
import shutil

import pytest

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.events import OpenFile
from ebpfprof.fs import Origin, Root

from support import debug_forms
from support.debug_forms import FORMS, TRUTH, compiled
from support.naming import frames_in
from support.synthetic import FilesByPath
from support.tools import CROSS_GCC, PROGRAMS, run, symbols_of

IN_LEAF = TRUTH[-3:]


def chains(program, function, *arguments, named=None, **options):
    """The distinct chains of frames at a function's bytes, outermost first."""
    start, size = symbols_of(named or program)[function]
    start -= start % 2 * ("ARM" in run("readelf", "-h", named or program))
    found = frames_in(program, range(start, start + size), *arguments, **options)
    return {tuple(reversed(frames)) for frames in found}


def names(found):
    return {tuple(frame[0] for frame in chain) for chain in found}


FLAVOURS = [
    *(("gcc", f"-gdwarf-{version}") for version in (2, 3, 4, 5)),
    *(("clang", f"-gdwarf-{version}") for version in (4, 5)),
    ("gcc", "-gdwarf64"),
    ("clang", "-gdwarf64"),
    ("gcc", "-gdwarf64 -gsplit-dwarf"),
    ("clang", "-gdwarf-4 -gsplit-dwarf -ffunction-sections"),
    ("gcc", "-flto"),
    ("clang", "-flto -fuse-ld=lld"),
    (CROSS_GCC["i386"], "-gz"),
    *(
        ("gcc", f"-gdwarf-{version} -ffunction-sections -Wl,--gc-sections -fuse-ld={linker}")
        for version, linker in ((4, "bfd"), (5, "bfd"), (5, "gold"), (4, "lld"), (5, "mold"))
    ),
    *((compiler, "") for compiler in CROSS_GCC.values()),
    (CROSS_GCC["arm"], "-marm"),
]


@pytest.mark.parametrize(("compiler", "flags"), FLAVOURS)
def test_flavours(tmp_path, compiler, flags):
    program = compiled(tmp_path, *flags.split(), compiler=compiler)
    found = chains(program, "leaf")
    assert IN_LEAF in found
    assert {chain[0][::3] for chain in found} == {IN_LEAF[0][::3]}
    assert TRUTH[1:3] in chains(program, "outer")


def test_units_that_the_index_leaves_out(tmp_path):
    """clang writes no .debug_aranges, and gcc does."""
    run("gcc", "-g", "-O2", "-c", PROGRAMS / "neighbour.c", cwd=tmp_path)
    run("clang", "-g", "-O2", "neighbour.o", PROGRAMS / "inlined.c", cwd=tmp_path)
    assert IN_LEAF in chains(tmp_path / "a.out", "leaf")
    assert ("neighbour", "exit_after_ms") in names(chains(tmp_path / "a.out", "neighbour"))


def test_functions_that_the_linker_has_folded_into_one(tmp_path):
    twins = [f"int twin{n}(int x) {{ return x * 7 + 1; }}" for n in range(20)]
    (tmp_path / "twins.c").write_text("\n".join(["int main(void) { return 0; }", *twins]))
    folding = ("-ffunction-sections", "-fuse-ld=gold", "-Wl,--icf=all")
    run("gcc", "-g", "-O1", *folding, "twins.c", cwd=tmp_path)
    symbols = symbols_of(tmp_path / "a.out")
    assert symbols["twin0"] == symbols["twin15"]
    [[main], [twin]] = frames_in(tmp_path / "a.out", [symbols["main"][0], symbols["twin0"][0]])
    assert (main[0], main[2]) == ("main", 1)
    assert twin[0].startswith("twin")
    assert 2 <= twin[2] <= 21


def test_dwarf_names_a_function_that_has_no_symbol(tmp_path):
    program = compiled(tmp_path)
    run("objcopy", "--strip-symbol=leaf", program, tmp_path / "less")
    assert IN_LEAF in chains(tmp_path / "less", "leaf", named=program)


@pytest.mark.parametrize(
    ("compiler", "flags", "closure"),
    [
        ("g++", (), "shapes::measure::'lambda'"),
        ("g++", ("-flto",), "shapes::measure::'lambda'"),
        ("g++", ("-gsplit-dwarf", "-fdebug-types-section"), "shapes::measure::'lambda'"),
        ("clang++", (), "shapes::measure(int)::$_0"),
    ],
)
def test_cxx_names_are_qualified(tmp_path, compiler, flags, closure):
    run(compiler, "-g", "-O2", *flags, PROGRAMS / "inlined.cc", cwd=tmp_path)
    assert (
        "shapes::measure",
        f"{closure}::operator()",
        "shapes::(anonymous namespace)::Private<unsigned long>::turn",
        "shapes::Box<unsigned long>::turn",
        "innermost",
    ) in names(chains(tmp_path / "a.out", "_ZN6shapes7measureEi"))


def test_rust_names_are_qualified(tmp_path):
    run("rustc", "-O", "-g", PROGRAMS / "names.rs", "-o", tmp_path / "names")
    [spin] = [name for name in symbols_of(tmp_path / "names") if "6shapes4spin" in name]
    found = names(chains(tmp_path / "names", spin))
    assert any(
        chain[0] == "names::shapes::spin" and chain[-1].startswith("core::ptr::read_volatile")
        for chain in found
    ), found


def test_go(tmp_path):
    source = "package main|var n int|func add() {|n ^= n*n >> 3|}|//go:noinline|func f() {|add()|}"
    (tmp_path / "a.go").write_text(source.replace("|", "\n") + "\nfunc main() { f() }\n")
    run("go", "build", "a.go", cwd=tmp_path)
    found = {tuple((f[0], f[2]) for f in chain) for chain in chains(tmp_path / "a", "main.f")}
    assert (("main.f", 8), ("main.add", 4)) in found


@pytest.mark.parametrize(("form", "lost"), [("dwz_5", "shared/all.sup"), ("dwo", "inlined.dwo")])
def test_a_stale_dwo_or_supplement_loses_only_the_inlined_frames(tmp_path, form, lost):
    FORMS[form](tmp_path, None)
    shutil.copy(tmp_path / ("neighbour.dwo" if form == "dwo" else "twin"), tmp_path / lost)
    warnings = []
    found = chains(tmp_path / "program", "leaf", DebugSearch([], warnings.append))
    assert names(found) == {("leaf",)}
    assert all(line for [(_, _, line, _)] in found)
    [warning] = warnings
    assert "inlined frames are missing: give --debug-dir" in warning


class FilesInRoot(FilesByPath):
    def __init__(self, root):
        self._root = root

    def open_mapped(self, mapped, pid):
        inside = "/" + os.path.relpath(mapped.path, self._root)
        return OpenFile(os.open(mapped.path, os.O_RDONLY), Origin(Root(str(self._root)), inside))


@pytest.mark.parametrize("form", ["debuglink", "dwz_5", "dwo", "dwp"])
def test_no_path_or_link_leads_out_of_the_root(tmp_path, form):
    """The same links are followed for a process whose root is ours."""
    outside, root = tmp_path / "outside", tmp_path / "root"
    named = compiled(tmp_path / "named") if form == "debuglink" else None
    FORMS[form](outside, None)
    root.mkdir()
    program = shutil.copy(outside / "program", root)
    for n, path in enumerate(sorted(outside.iterdir())):
        if path.name != "program":
            (root / path.name).symlink_to(path if n % 2 else f"../outside/{path.name}")
    assert IN_LEAF in chains(program, "leaf", named=named)
    confined = chains(program, "leaf", DebugSearch([root]), named=named, files=FilesInRoot(root))
    assert {len(chain) for chain in confined} == {1}


def test_a_pipe_in_place_of_a_debug_file_is_not_opened(tmp_path):
    program = compiled(tmp_path)
    named = shutil.copy(program, tmp_path / "named")
    debug_forms.link(program, tmp_path / "program.debug")
    (tmp_path / "program.debug").unlink()
    os.mkfifo(tmp_path / "program.debug")
    start, _ = symbols_of(named)["leaf"]
    assert names(chains(program, "leaf", named=named)) == {(f"program+{start:#x}",)}
