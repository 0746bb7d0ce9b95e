"""A walk that reuses the frames of the last one gives what a full walk does."""

import random

import pytest
from hypothesis import given, strategies

from ebpfprof.arch.x86_64 import RBP, RIP, RSP, X86_64
from ebpfprof.native import i64, vec
from ebpfprof.profile.model import Function, Location
from ebpfprof.profile.stack_tree import StackTree
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.rule import Rule, frame_pointer_rule
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.sites import Site

from support import synthetic
from support.synthetic import BASE, SP, Process, mapped
from support.tools import assemble, symbols_of

LIBRARY = """
root:       .cfi_startproc; .cfi_undefined rip; call leaf
in_root:    hlt; .cfi_endproc
leaf:       .cfi_startproc; ret; .cfi_endproc
plain:      .cfi_startproc; call leaf
in_plain:   call leaf
also_plain: ret; .cfi_endproc
local:      .cfi_startproc; .cfi_def_cfa_offset 16; call leaf
in_local:   ret; .cfi_endproc
saves:      .cfi_startproc; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16; call leaf
in_saves:   ret; .cfi_endproc
based:      .cfi_startproc; .cfi_def_cfa rbp, 16; .cfi_offset rbp, -16; call leaf
in_based:   ret; .cfi_endproc
uses_rbx:   .cfi_startproc; .cfi_def_cfa rbx, 8; call leaf
in_uses_rbx: ret; .cfi_endproc
"""
RBX = 3
SCRIPT = 0x6000_0000  # the code of `Interpreter`
WORDS = 48
TOP = SP + 8 * WORDS


class Interpreter(Runtime):
    """Each of its frames has a word that names its function, and then the return address.

    Its compiled code has a frame record instead.
    """

    def __init__(self, repeatable_until=1):
        self.repeatable_until, self.seen, self.sites = repeatable_until, 0, {}
        self.rule = Rule("script")
        self.rule.base, self.rule.size, self.rule.return_register = RSP, 16, RIP
        self.rule.saved = vec[i64]([RIP, -8])
        self.rule.return_slot, self.rule.other_slots = -8, vec[i64]([-16])
        self.compiled = Site(-1, None, 0, frame_pointer_rule(X86_64, 0))
        self.compiled.location = Location(Function("compiled", ""), None, 0)
        self.compiled.rule.classify(RSP, RBP)

    def handles(self, sites):
        return sites.image.elf is None

    def site_at(self, cursor):
        if cursor.pc == SCRIPT + 2:
            self.seen += 1
            cursor.repeatable_until = self.repeatable_until
            return self.compiled
        if cursor.pc != SCRIPT + 1 or not cursor.stack.has_word(cursor.sp):
            return None
        self.seen += 1
        cursor.repeatable_until = self.repeatable_until
        name = str(cursor.stack.word(cursor.sp))
        site = self.sites.setdefault(name, Site(-1, None, 0, self.rule))
        site.location = Location(Function(name, name), None, 0)
        return site


class Walker:
    def __init__(self, library, runtime, reuses=True):
        self.process, self.runtimes, self.reuses = Process(library), [runtime], reuses
        self.process.space.add(mapped(SCRIPT, SCRIPT + 4096))
        self.tree = StackTree()

    def walk(self, registers, words, time=0):
        unwinder = self.process.unwinder
        if not self.reuses:
            unwinder.forget_walks()
        copied = synthetic.words(*words[(registers[RSP] - SP) // 8 :])
        sample = synthetic.sample(registers, registers[RSP], copied)
        sample.time = time
        walk = unwinder.walk(sample, self.process.space, self.runtimes)
        frames = walk.frames
        assert self.tree.packed(frames.node_in(self.tree)) == walk.sites
        sites = [frames.site(index) for index in range(frames.count)]
        names = [site.location.function.name if site.location else site.address for site in sites]
        steps = [unwinder.table.steps[site.number] for site in sites]
        return names, [frames.sp(index) for index in range(frames.count)], walk.outcome, steps


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return assemble(LIBRARY, tmp_path_factory.mktemp("reuse") / "library.so")


@pytest.fixture(scope="module")
def at(library):
    symbols = {name: BASE + address for name, (address, _) in symbols_of(library).items()}
    return symbols | {"in_script": SCRIPT + 1, "in_compiled": SCRIPT + 2}


def whole_stack(rng, at):
    """Registers and words for a random chain of calls from the root."""
    pushed, registers = [at["in_root"]], {RIP: at["leaf"], RBP: 0, RBX: 0}
    kinds = ["in_plain", "in_local", "in_saves", "in_based", "in_script", "in_uses_rbx"]
    for kind in rng.choices([*kinds, "in_compiled"], [4, 4, 4, 4, 4, 1, 3], k=rng.randrange(1, 14)):
        if kind in ("in_saves", "in_based", "in_compiled"):
            pushed.append(registers[RBP])
            registers[RBP] = TOP - 8 * len(pushed) if kind != "in_saves" else rng.randrange(9)
            pushed += [0] * (kind != "in_saves") * rng.randrange(2)
        elif kind == "in_uses_rbx":
            registers[RBX] = TOP - 8 * len(pushed)
        elif kind != "in_plain":
            pushed.append(rng.randrange(3))
        pushed.append(at[kind])
    registers[RSP] = TOP - 8 * len(pushed)
    return registers, [0] * (WORDS - len(pushed)) + pushed[::-1]


@given(strategies.integers())
def test_stacks_that_differ_in_one_word(library, at, seed):
    """Each word and each register is changed in turn, between two walks of the unchanged stack."""
    rng = random.Random(seed)
    registers, words = whole_stack(rng, at)
    reusing, full = Walker(library, Interpreter()), Walker(library, Interpreter(), reuses=False)

    def other_value():
        address = rng.randrange(registers[RSP], TOP, 8)
        return rng.choice([*at.values(), *[address] * 8, 0, 1, 2])

    variants = [(registers | {each: other_value()}, words) for each in (RBP, RBP, RBX)]
    variants.append((registers | {RSP: registers[RSP] + 8}, words))
    in_use = range((registers[RSP] - SP) // 8, WORDS)
    variants += [(registers, [*words[:n], other_value(), *words[n + 1 :]]) for n in in_use]
    for variant in variants:
        for stack in ((registers, words), variant):
            assert reusing.walk(*stack) == full.walk(*stack)
    reusing.process.images.close()
    full.process.images.close()


@pytest.fixture
def scripts(at):
    """Three frames of the interpreter between a native leaf and the root."""
    words = [at["in_plain"], at["in_script"], 1, at["in_script"], 2, at["in_script"], 3]
    words = [*words, at["in_root"]]
    return {RIP: at["leaf"], RSP: SP}, words


def test_unchanged_frames_are_not_walked_again(library, scripts):
    runtime = Interpreter()
    walker = Walker(library, runtime)
    first = walker.walk(*scripts)
    assert (first[0][2:5], first[2], runtime.seen) == (["1", "2", "3"], Outcome.COMPLETE, 3)
    assert (walker.walk(*scripts)[:3], runtime.seen) == (first[:3], 3)
    scripts[1][2] = 7
    assert (walker.walk(*scripts)[0][2:5], runtime.seen) == (["7", "2", "3"], 5)


def test_frame_records_are_not_walked_again(library, at):
    runtime = Interpreter()
    walker, compiled = Walker(library, runtime), at["in_compiled"]
    words = [compiled, SP + 24, compiled, SP + 40, compiled, SP + 56, compiled, 0, at["in_root"]]
    first = walker.walk({RIP: at["leaf"], RSP: SP, RBP: SP + 8}, words)
    assert (first[0].count("compiled"), first[2], runtime.seen) == (4, Outcome.COMPLETE, 4)
    second = walker.walk({RIP: at["leaf"], RSP: SP, RBP: SP + 8}, words)
    assert (second[:3], runtime.seen) == (first[:3], 5)


def test_a_runtimes_frames_are_reused_only_until_the_time_that_it_gives(library, scripts):
    runtime = Interpreter(repeatable_until=5)
    walker, seen = Walker(library, runtime), []
    for time in (0, 5, 6):
        walker.walk(*scripts, time)
        seen.append(runtime.seen)
    assert seen == [3, 3, 6]


def test_frames_in_code_that_was_replaced_are_not_reused(library, scripts):
    walker = Walker(library, Runtime())
    registers, words = scripts[0], [scripts[1][0]] * 3 + [scripts[1][-1] + (1 << 25)]
    walker.process.space.add(mapped(BASE + (1 << 25), BASE + (1 << 26), library))
    assert walker.walk(registers, words)[2] is Outcome.COMPLETE
    walker.process.space.add(mapped(BASE + (1 << 25), BASE + (1 << 26)))
    assert walker.walk(registers, words)[2] is Outcome.NO_TABLE
