"""Probe sites on an emulated run: each call must be left once, at an exit, with the right SP.

EBPFPROF_ALL_FUNCTIONS=1 takes every build of the matrix.
"""

import os
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import pytest

from ebpfprof.uprobes.planning.sites import ExitKind, ProbeSites, probe_sites_of
from oracle.builds import TARGETS, Build, compile_build, matrix
from oracle.trace import trace

from support.probing import full, functions_of

BUILDS = [
    Build("x86_64", "gcc", "O2", keeps_frame_pointers=True),
    full(Build("i386", "clang", "O2", keeps_frame_pointers=True)),
    full(Build("arm64-pac", "gcc", "O2", keeps_frame_pointers=True)),
    full(Build("arm", "gcc", "Os", keeps_frame_pointers=True)),
    full(Build("riscv64", "clang", "O2", keeps_frame_pointers=True)),
]
if os.environ.get("EBPFPROF_ALL_FUNCTIONS"):
    BUILDS = matrix(TARGETS.keys() - {"thumb"})


class Call(NamedTuple):
    name: str
    sites: ProbeSites
    sp: int
    depth: int


def probed_functions(path, steps):
    """By the address of their entry probes."""
    visited = {step.pc for step in steps}
    with functions_of(path) as functions:
        called = [each for each in functions.matching(["*"]) if each.start in visited]
        found = [(each.name, probe_sites_of(each, functions)) for each in called]
    return {s.entry: (name, s) for name, s in found if not s.entry_only and not s.refusal}


def exit_taken(sites, step, following):
    exit_ = next((each for each in sites.exits if each.address == step.pc), None)
    if exit_ is None or exit_.kind is ExitKind.LOOP:
        return None
    is_inside = any(start <= following.pc < end for start, end in sites.parts)
    is_recursive_return = len(following.callers) < len(step.callers)
    return exit_ if is_recursive_return or not is_inside else None


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_calls_nest(build, tmp_path):
    program = compile_build(build, tmp_path)
    steps = trace(program, [str(build.number), *build.libc_parts]).steps
    probed = probed_functions(program.path, steps)
    calls, seen, is_looping = [], Counter(), False
    for step, following in pairwise(steps):
        registers, where = memoryview(step.registers).cast("Q"), program.describe(step.pc)
        sp, depth = registers[program.cpu.sp], len(step.callers)
        assert not calls or calls[-1].depth <= depth, f"{calls[-1].name} left unseen to {where}"
        if step.pc in probed and not is_looping:
            assert not calls or calls[-1].depth < depth, f"{calls[-1].name} left unseen to {where}"
            calls.append(Call(*probed[step.pc], sp, depth))
        if not calls or calls[-1].depth < depth:
            continue
        sites = calls[-1].sites
        if step.pc == sites.entry:
            is_looping = False
        if any(each[:2] == (step.pc, ExitKind.LOOP) for each in sites.exits):
            is_looping = sites.parts[0][0] <= following.pc <= sites.entry
        if exit_ := exit_taken(sites, step, following):
            assert sp + exit_.sp_offset == calls.pop().sp, where
            assert exit_.target in (0, following.pc), where
            if exit_.operand and not exit_.operand.is_memory:
                assert registers[exit_.operand.base] & ~1 == following.pc & ~1, where
            seen[exit_.kind] += 1
    assert seen[ExitKind.RETURN] > 50
    assert build.level == "O0" or seen[ExitKind.TAIL_CALL] + seen[ExitKind.COMPUTED] > 0
