"""Names, files, lines and chains of inlined calls, against llvm-symbolizer's."""

import json
import os
import re
from bisect import bisect_right

import pytest

from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR, build_id_path

from support.naming import lines_in, text_addresses
from support.tools import PROGRAMS, run, skip_without, system_library

pytestmark = pytest.mark.reference

ADDRESSES = 10_000
GOAL = 0.999


def llvm_frames(path, addresses, names):
    options = ("--output-style=JSON", "--no-demangle", f"--functions={names}", f"--obj={path}")
    text = run("llvm-symbolizer", *options, input="".join(f"{a:#x}\n" for a in addresses))
    return [json.loads(line)["Symbol"] for line in text.splitlines()]


class Comparison:
    """Compares with LLVM, except for the outermost name, which is compared with readelf.

    LLVM gives an address in no symbol to the previous symbol, and picks other aliases.
    """

    def __init__(self, path):
        self._aliases = {}
        for row in map(str.split, run("readelf", "-sW", path).splitlines()):
            if len(row) >= 8 and row[3] in ("FUNC", "IFUNC") and row[6] != "UND":
                start = int(row[1], 16)
                names = self._aliases.setdefault(start, {})
                names[row[7].partition("@")[0]] = start + int(row[2], 0)
        self._starts = sorted(self._aliases)

    def agrees(self, address, ours, linkage, short):
        return len(ours) == len(linkage) and (
            all(map(self._is_same_place, ours, linkage))
            and all(map(self._is_same_name, ours[:-1], linkage, short))
            and self._is_outer_name(address, ours[-1].function, short[-1])
        )

    def _is_outer_name(self, address, function, short):
        nearest = self._aliases[self._starts[bisect_right(self._starts, address) - 1]]
        covering = {name for name, end in nearest.items() if address < end}
        if covering:
            return function.system_name in covering
        return not function.system_name or function.system_name in (*nearest, short["FunctionName"])

    @staticmethod
    def _is_same_place(ours, theirs):
        if not (theirs["Line"] or theirs["StartLine"]):  # its file is then the symbol table's
            return ours.number == ours.function.start_line == 0
        # LLVM 14 puts a relative build folder in front of itself.
        file = os.path.normpath(theirs["FileName"]) if theirs["FileName"] else ""
        is_same_file = file == ours.function.file or file.endswith(f"/{ours.function.file}")
        lines = (ours.number, ours.function.start_line)
        return is_same_file and lines == (theirs["Line"], theirs["StartLine"])

    @staticmethod
    def _is_same_name(ours, linkage, short):
        if re.match(r"_Z|_R[A-Z]", linkage["FunctionName"]):
            return ours.function.system_name == linkage["FunctionName"]
        # We qualify the name, and spell template arguments as a demangler does.
        stem = re.escape(short["FunctionName"].partition("<")[0])
        return re.search(rf"(^|::){stem}($|<)", ours.function.name) is not None


def assert_agreement(path, debug_path=None):
    debug_path = debug_path or path
    addresses = text_addresses(path, ADDRESSES)
    assert len(addresses) == ADDRESSES
    ours, comparison = lines_in(path, addresses), Comparison(debug_path)
    theirs = [llvm_frames(debug_path, addresses, names) for names in ("linkage", "short")]
    wrong = [
        (hex(address), [(*at.function, at.number) for at in lines], linkage)
        for address, lines, linkage, short in zip(addresses, ours, *theirs, strict=True)
        if not comparison.agrees(address, lines, linkage, short)
    ]
    print(f"{path}: {len(wrong)} of {len(addresses)} differ")
    assert len(wrong) <= (1 - GOAL) * len(addresses), "\n".join(map(str, wrong[:5]))
    assert sum(len(lines) > 1 for lines in ours) > len(addresses) / 10


@pytest.mark.parametrize(
    "name", ["libc.so.6", pytest.param("libpython3.11.so.1.0", marks=pytest.mark.full)]
)
def test_system_library(name):
    path = system_library(name)
    [build_id] = re.findall(r"Build ID: (\w+)", run("readelf", "-n", path))
    debug_path = os.path.join(SYSTEM_DEBUG_DIR, build_id_path(build_id))
    if not os.path.exists(debug_path):
        skip_without(f"the debug package of {name}")
    assert_agreement(path, debug_path)


def test_cxx(build):
    assert_agreement(build("library.cc", "-g", "-std=c++17"))


@pytest.mark.full
def test_rust(tmp_path):
    run("rustc", "-O", "-g", PROGRAMS / "library.rs", "-o", tmp_path / "library")
    assert_agreement(tmp_path / "library")
