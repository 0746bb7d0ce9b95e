"""Choosing files and functions by name."""

import os

import pytest

from ebpfprof.uprobes.planning import functions as functions_module
from ebpfprof.uprobes.planning.patterns import parse_pattern
from ebpfprof.uprobes.planning.sites import ExitKind, probe_sites_of

from support.probing import COMPILERS, binutil, functions_of
from support.tools import PROGRAMS, run, symbols_of

CXX = """
namespace shop {
struct Cart { int operator[](int); int total(); static void *operator new(unsigned long); };
int Cart::operator[](int i) { return i; }
int Cart::total() { return 1; }
void *Cart::operator new(unsigned long) { return (void *)8; }
}
extern "C" {
[[gnu::cold]] void complain();
int __read(int x) { if (x == 7) { complain(); complain(); } return x; }
int read(int) __attribute__((weak, alias("__read")));
[[gnu::used]] static int hidden(int x) { return x * 3; }
}
"""
IFUNC = """
extern int level;
static int plain(int x) { return x + 1; }
static int fancy(int x) { return x + 2; }
static void *choose(void) { return level ? fancy : plain; }
int work(int) __attribute__((ifunc("choose")));
"""


def build(source, path, *flags, compiler="gcc"):
    run(compiler, "-O2", "-shared", "-fPIC", "-nostdlib", *flags, "-", "-o", path, input=source)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(CXX, tmp_path_factory.mktemp("shop") / "libshop.so", "-g", "-xc++")


@pytest.mark.parametrize(
    ("text", "library", "glob"),
    [
        ("malloc", "", "malloc"),
        ("libc:str*", "libc", "str*"),
        ("ns::f", "", "ns::f"),
        ("libstdc++:std::*", "libstdc++", "std::*"),
        ("/opt/a/lib[xy].so:f", "/opt/a/lib[xy].so", "f"),
        ("name[abi:cxx11]", "", "name[abi:cxx11]"),
        ("type:.eq.main.T", "", "type:.eq.main.T"),
    ],
)
def test_pattern(text, library, glob):
    assert parse_pattern(text) == (text, library, glob)


@pytest.mark.parametrize("text", ["", "libc:", ":f"])
def test_pattern_with_a_half_missing(text):
    with pytest.raises(ValueError, match=r"no (function|library).*: "):
        parse_pattern(text)


@pytest.mark.parametrize(
    ("path", "admitting", "others"),
    [
        ("/lib/libc.so.6", "c libc libc.so libc.so.6 libc* /lib/libc.so.6 /lib/*", "lib libc.so.5"),
        ("/lib/libcrypto.so.3", "crypto libcrypto", "c libc /lib/libc"),
        ("/lib/libc-2.31.so", "c libc libc.so", "libc-2.3"),
        ("/lib/libssl.so.3 (deleted)", "libssl* ssl libssl.so.3", "ssh"),
        ("/lib/libstdc++.so.6.0.30", "stdc++ libstdc++.so.6", "libstdc"),
        ("/lib/ld-musl-x86_64.so.1", "libc ld-musl*", "libm"),
        ("/usr/bin/python3.11", "python3.11 python3 python*", "python2 bin"),
    ],
)
def test_library(path, admitting, others):
    names = [*admitting.split(), *others.split()]
    assert [name for name in names if parse_pattern(f"{name}:f").admits(path)] == admitting.split()
    assert parse_pattern("f").admits(path)


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("*read*", ["read"]),
        ("__read", ["__read"]),
        ("hid?e[mn]", ["hidden"]),
        ("shop::Cart::total", ["shop::Cart::total"]),
        ("_ZN4shop4Cart5totalEv", ["shop::Cart::total"]),
        ("shop::Cart::operator[]", ["shop::Cart::operator[]"]),
        ("*::operator[]", ["shop::Cart::operator[]"]),
        ("*operator new", ["shop::Cart::operator new"]),
        ("*.cold", []),
    ],
)
def test_matching(library, glob, names):
    assert "__read.cold" in symbols_of(library)
    with functions_of(library) as functions:
        assert [each.name for each in functions.matching([glob])] == names


def test_a_plain_name_demangles_nothing(library, monkeypatch):
    asked = []
    monkeypatch.setattr(functions_module, "demangle_all", lambda names: asked.extend(names) or {})
    with functions_of(library) as functions:
        [read] = functions.matching(["read"])
    start, size = symbols_of(library)["read"]
    assert read[:7] == ("read", ("read", "__read"), start, start + size, True, False, False)
    assert asked == []


def test_named_takes_whole_names(library):
    with functions_of(library) as functions:
        found = functions.named(["read", "_read", "hidden", "malloc", "_ZN4shop4CartnwEm"])
    starts = {name: [each.start for each in found[name]] for name in found}
    assert starts == {
        n: [symbols_of(library)[n][0]] for n in ("read", "hidden", "_ZN4shop4CartnwEm")
    }


@pytest.mark.parametrize(("glob", "name"), [("hiden", "hidden"), ("total", "shop::Cart::total")])
def test_similar_names(library, glob, name):
    with functions_of(library) as functions:
        assert functions.similar_names(glob, 1) == [name]


def test_stripped_file(library, tmp_path):
    stripped, (start, size) = tmp_path / "libshop.so", symbols_of(library)["hidden"]
    run("strip", library, "-o", stripped)
    with functions_of(stripped) as functions:
        assert functions.matching(["hidden"]) == []
        assert functions.covering(start + 1)[:4] == (
            f"libshop.so+{start:#x}",
            (),
            start,
            start + size,
        )
        assert functions.covering(0) is None
    with functions_of(stripped, library.parent) as functions:
        assert functions.matching(["hidden"]) == [functions.covering(start + 1)]


@pytest.mark.parametrize("cpu", COMPILERS)
def test_an_ifunc_matches_its_implementations(cpu, tmp_path):
    flags = ["-marm"] * (cpu == "arm") + ["-fasynchronous-unwind-tables", "-xc"]
    path = build(IFUNC, tmp_path / "work.so", *flags, compiler=COMPILERS[cpu])
    symbols = symbols_of(path)
    expected = sorted(("work", symbols[name][0]) for name in ("plain", "fancy"))
    if cpu != "arm":  # whose tables give no bounds
        run(binutil(cpu, "strip"), path)
    with functions_of(path) as functions:
        assert [(each.name, each.start) for each in functions.matching(["work"])] == expected
        assert functions.named(["work"]) == {"work": functions.matching(["work"])}


def test_resolver_is_not_probed_for_its_ifunc(tmp_path):
    path = build(IFUNC, tmp_path / "work.so", "-mthumb", "-xc", compiler=COMPILERS["arm"])
    with functions_of(path) as functions:
        [work] = functions.matching(["work"])
        assert "ifunc" in probe_sites_of(work, functions).refusal


def test_stripped_go_program(tmp_path):
    whole, stripped = tmp_path / "whole", tmp_path / "stripped"
    environment = {**os.environ, "CGO_ENABLED": "0"}
    run("go", "build", "-o", whole, PROGRAMS / "chain.go", env=environment)
    run("strip", whole, "-o", stripped)
    with functions_of(stripped) as functions:
        [alloc] = functions.matching(["runtime.(*mheap).alloc"])
        assert alloc in functions.matching(["runtime.(*mheap).al*"])
        assert functions.matching(["go?buildid"]) == []
        sites = probe_sites_of(alloc, functions)
        opening = functions.code.read(alloc.start, sites.entry - alloc.start)
    assert (alloc.start, alloc.is_go) == (symbols_of(whole)[alloc.name][0], True)
    assert opening.startswith(b"\x49\x3b\x66\x10")  # cmp 0x10(%r14), %rsp
    assert len(opening) in (6, 10)  # and jbe
    assert {each.kind for each in sites.exits} == {ExitKind.RETURN}
