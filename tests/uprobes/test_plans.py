"""A trace's probes for the CPUs that the live tests do not run."""

import re

import pytest

from ebpfprof.uprobes.planning import patterns
from ebpfprof.uprobes.planning.calls import CallPlanner, TraceSelection
from ebpfprof.uprobes.planning.patterns import Signature

from support.probing import COMPILERS, binutil, functions_of
from support.tools import run

CPUS = sorted(COMPILERS.keys() - {"x86_64"})


def built(build, cpu, source, *flags):
    return build(source, *flags, *["-marm"] * (cpu == "arm"), compiler=COMPILERS[cpu])


def planned(paths, *globs, types=()):
    signatures = [Signature("*", types)] if types else []
    planner = CallPlanner(TraceSelection([*map(patterns.parse_pattern, globs)], signatures), print)
    for path in paths:
        with functions_of(path) as functions:
            plan = planner.plan(functions, "")
    return planner, plan


@pytest.mark.parametrize("cpu", CPUS)
def test_return_sites_follow_the_calls(build, cpu):
    flags = ("tails.c", "-foptimize-sibling-calls", "-funwind-tables")
    # Position-independent code makes no tail call on i386.
    library = built(build, cpu, *flags, "-DLIBRARY", "-shared", "-fPIC")
    program = built(build, cpu, *flags, "-DIMPORTS", library)
    callees = "t_flush" if cpu == "i386" else "t_flush|t_commit|wrapper|t_exported@plt"
    listing = run(binutil(cpu, "objdump"), "-d", program)
    return_sites = re.findall(rf"\t(?:call|bl|jal)\s+\w+ <(?:{callees})>\n +(\w+):", listing)
    _, plan = planned([library, program], "t_flush", "t_commit", "t_exported")
    assert plan.returns
    assert sorted(plan.returns) == [int(address, 16) for address in return_sites]


@pytest.mark.parametrize("cpu", CPUS)
def test_copies_and_their_arguments(build, cpu):
    program = built(build, cpu, "copies.c", "-g")
    planner, _ = planned([program], "t_odd", "t_find", types=("int", "int", "int"))
    odd, find = sorted(planner.traced, key=lambda function: function.name, reverse=True)
    assert (odd.inlined, odd.unprobed, find.clones) == (2, 0, 1)
    [clone] = [p.copy for p in planner.tables.points if p.is_entry and p.copy.function is find]
    rounds, unused, key = clone.arguments
    assert (rounds.constant, unused.position) == (7, -1)
    assert key.position > 0
