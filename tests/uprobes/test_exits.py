"""Probe sites in real code, against objdump.

EBPFPROF_ALL_FUNCTIONS=1 takes every function of each file instead of a sample.
"""

import os
import random
import re

import pytest

from ebpfprof.arch.instructions.effects import Flow
from ebpfprof.uprobes.planning.sites import ExitKind, probe_sites_of

from support.probing import COMPILERS, binutil, full, functions_of
from support.tools import REPOSITORY, run, system_library, tool

pytestmark = pytest.mark.reference

GROUPS, FUNCTIONS_PER_GROUP, LARGEST_GAP = 4, 100, 16384
LINE = re.compile(r"^ *([0-9a-f]+):\t(?!\.(?:word|short|byte))(.*)", re.MULTILINE)
RETURN = re.compile(r"(repz |bnd )?ret|bx\w*\tlr|(pop|ldm)\w*\t.*pc}|ldr\w*\tpc, \[sp\]")
BRANCH = re.compile(r"(?:j\w*|call|[ct]bn?z|b(?!fi)[\w.]*)\s+(?:[^*#@]*, ?|.*#\d+, )?([0-9a-f]+) <")
LIBRARIES = [
    ("x86_64", "libc.so.6"),
    ("arm64", "libc.so.6"),
    *(full(cpu, "libc.so.6") for cpu in ("i386", "riscv64")),
    *(full(cpu, "libstdc++.so.6") for cpu in ("x86_64", "i386", "arm64")),
]


def sample(functions):
    """Picks groups of adjacent functions, so that objdump has few ranges to read."""
    size = FUNCTIONS_PER_GROUP
    groups = [functions[first : first + size] for first in range(0, len(functions), size)]
    if len(groups) > GROUPS and not os.environ.get("EBPFPROF_ALL_FUNCTIONS"):
        groups = random.Random(5).sample(groups, GROUPS)
    return [function for group in groups for function in group]


def listing(cpu, path, parts):
    ranges = []
    for start, end in sorted(parts):
        if ranges and start < ranges[-1][1] + LARGEST_GAP:
            ranges[-1][1] = max(ranges[-1][1], end)
        else:
            ranges.append([start, end])
    lines = {}
    for start, end in ranges:
        bounds = f"--start-address={start}", f"--stop-address={end}"
        text = run(binutil(cpu, "objdump"), "-dz", "--no-show-raw-insn", *bounds, path)
        lines |= {int(address, 16): rest for address, rest in LINE.findall(text)}
    return lines


def check(cpu, path, least, most_entry_only=0.2):
    """A group may fall on the string functions, which share their code."""
    with functions_of(path) as functions:
        chosen = sample([each for each in functions.matching(["*"]) if not each.is_thumb])
        found = [(function, probe_sites_of(function, functions)) for function in chosen]
        found = [(function, sites) for function, sites in found if not sites.refusal]
        parts = [(start, max(end, start + 16)) for _, each in found for start, end in each.parts]
        lines = listing(cpu, path, parts)
        for function, sites in found:
            assert sites.entry in lines, function.name
            if not sites.entry_only:
                check_exits(function, sites, lines)
                check_branches(function, sites, lines, functions.code)
    assert len(found) >= least
    assert sum(bool(sites.entry_only) for _, sites in found) <= most_entry_only * len(found)


def lines_in(parts, lines):
    return {at: lines[at] for start, end in parts for at in range(start, end) if at in lines}


def check_exits(function, sites, lines):
    own = lines_in(sites.parts, lines)
    exits = {each.address: each for each in sites.exits}
    assert exits.keys() <= own.keys(), function.name
    returns = {address for address, each in exits.items() if each.kind is ExitKind.RETURN}
    assert returns == {at for at, text in own.items() if RETURN.match(text)}, function.name
    for address, text in own.items():
        branch = BRANCH.match(text)
        if branch and not re.match(r"call|jal|blx?(eq|ne|cs|cc|[gl][te]|hi|ls)?\s", text):
            assert int(branch[1], 16) in own or address in exits, (function.name, text)


def check_branches(function, sites, lines, code):
    for start, end in sites.parts:
        ours = {
            each.address: each.target
            for each in code.scanner.transfers(code.instructions(start, end))
            if each.flow in (Flow.JUMP, Flow.CALL)
        }
        for address, text in lines_in([(start, end)], lines).items():
            if (branch := BRANCH.match(text)) and not text.startswith("blx"):
                target = int(branch[1], 16)
                skips_lock = lines.get(target - 1, "").startswith("lock")
                assert ours.get(address) == target - skips_lock, (function.name, text)


@pytest.mark.parametrize(("cpu", "name"), LIBRARIES)
def test_system_library(cpu, name):
    check(cpu, system_library(name, COMPILERS[cpu]), least=300)


@pytest.mark.parametrize("flags", [["-O2"], full(["-Os", "-fno-pie", "-no-pie"])], ids=" ".join)
def test_arm_code_among_its_literal_pools(flags, tmp_path):
    """Debian's libraries for this CPU are Thumb code."""
    sources = sorted((REPOSITORY / "tests" / "oracle" / "programs").glob("*.c"))
    run(COMPILERS["arm"], "-marm", *flags, *sources, "-lm", "-o", tmp_path / "arm")
    check("arm", tmp_path / "arm", least=30, most_entry_only=0.1)


def test_go_program():
    check("x86_64", tool("gofmt"), least=300, most_entry_only=0.01)


def test_vector_instructions_are_split_as_objdump_splits_them():
    path = system_library("libc.so.6")
    with functions_of(path) as functions:
        variants = functions.matching(["strlen", "memmove", "strcmp", "memchr", "strstr"])
        parts = [(each.start, each.end) for each in variants]
        lines = listing("x86_64", path, parts)
        for part in parts:
            assert functions.code.instructions(*part).keys() == lines_in([part], lines).keys()
    assert any("%zmm" in text for text in lines.values())
