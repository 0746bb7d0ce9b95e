"""The symbols of D and OCaml."""

import random
import re

import pytest

from ebpfprof.symbolize.demangle import demangle, demangle_all

from support.tools import run, system_library

D_SYMBOLS = {
    "_Dmain": "D main",
    "_D4shop4Item5totalMxFiZl": "shop.Item.total",
    "_D4shop4Item5totalMxFiZl.part.0": "shop.Item.total.part.0",
    "_D4shop4Item6__ctorMFNciZSQyQv": "shop.Item.this",
    "_D4shop__T6BasketTiZQk3sumMFAiAyaZi": "shop.Basket!(int).Basket.sum",
    "_D4shop__T6BasketTiZQk3sumMFAiAyaZ6nestedMFiZi": "shop.Basket!(int).Basket.sum.nested",
    "_D3std__T6reduceVAyaa5_61202b2062Vbi0Z3runFZv": 'std.reduce!("a + b", false).run',
    "_D1a__T1bTHAyaPxiTDFiZvZ1cFZv": "a.b!(const(int)*[immutable(char)[]], void delegate(int)).c",
}
OCAML_SYMBOLS = {
    "camlStdlib__List__fold_left_275": "Stdlib.List.fold_left",
    "camlStdlib__List.fold_left2_317": "Stdlib.List.fold_left2",
    "camlStdlib__List$fold_left_275": "Stdlib.List.fold_left",
    "camlShop_cart__fib$27_155": "Shop_cart.fib'",
    "camlShop_cart__$2b$21_151": "Shop_cart.+!",
    "camlShop_cart$$$2b$$21_151": "Shop_cart.+!",
    "camlShop_cart__fun_164": "Shop_cart.fun_164",
    "camlShop_cart__entry": "Shop_cart.entry",
}
UNCHANGED = ["_DYNAMIC", "_D9short", "_D4shop4ItemQz", "caml_call_gc", "camlCase", "camlidl__x"]


@pytest.mark.parametrize("names", [D_SYMBOLS, OCAML_SYMBOLS, {each: each for each in UNCHANGED}])
def test_known_names(names):
    assert demangle_all(names) == names


def test_damaged_symbols_raise_nothing():
    generator = random.Random(1)
    for symbol in [*D_SYMBOLS, *OCAML_SYMBOLS] * 200:
        letters = list(symbol)
        for _ in range(generator.randrange(1, 4)):
            letters[generator.randrange(2, len(letters))] = generator.choice(["", *"QZFSTV09_aAé$"])
        assert demangle("".join(letters))


@pytest.mark.parametrize("argument", ["P" * 4000 + "i", "Qa", "PQb", "B99999999999i"])
def test_endless_types_stay_mangled(argument):
    symbol = f"_D1a__T1bT{argument}Z1cFZv"
    assert demangle(symbol) == symbol


def without_parentheses(name):
    name = re.sub(r""""(\\.|[^"])*"|'(\\.|[^'])+'| (const|shared|inout|immutable)""", "", name)
    while (shorter := re.sub(r"\([^()]*\)", "", name)) != name:
        name = shorter
    return name.replace("__postblit", "this")


@pytest.mark.full
@pytest.mark.reference
def test_the_standard_library_of_d_agrees_with_cxxfilt():
    rows = run("nm", "-D", "--defined-only", system_library("libgphobos.so", "gdc")).splitlines()
    symbols = [row.split()[2] for row in rows if re.search(r" [TW] _D\d", row)]
    expected = run("c++filt", "-s", "dlang", input="\n".join(symbols)).splitlines()
    different = [
        symbol
        for symbol, name in zip(symbols, expected, strict=True)
        if name != symbol and without_parentheses(demangle(symbol)) != without_parentheses(name)
    ]
    assert len(symbols) > 5000
    assert not different
