"""Unwinding of hand-written stacks, with a library that is assembled here."""

import gc
import os
import random
import shutil

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, strategies

from ebpfprof.arch.x86_64 import RBP, RIP, RSP
from ebpfprof.unwind.analysis.search import CodeReader
from ebpfprof.unwind.frame_list import MAX_FRAMES
from ebpfprof.unwind.outcome import Outcome
from ebpfprof.unwind.runtime import Runtime

from support import synthetic
from support.synthetic import BASE, SP
from support.tools import assemble, symbols_of, system_library

LIBRARY = """
root:       .cfi_startproc; .cfi_undefined rip; call leaf
in_root:    hlt
thunk:      mov (%rsp), %rbx; ret; .cfi_endproc
leaf:       .cfi_startproc; ret; .cfi_endproc
plain:      .cfi_startproc; call leaf
in_plain:   ret; .cfi_endproc
sinks:      .cfi_startproc; .cfi_def_cfa rbp, 16; call leaf
in_sinks:   ret; .cfi_endproc
uses_rbx:   .cfi_startproc; .cfi_def_cfa rbx, 8; call leaf
in_uses_rbx: ret; .cfi_endproc
wrong_cfi:  .cfi_startproc; push %rax
after_push: pop %rax; ret; .cfi_endproc
            .fill 32, 1, 0x90
bare:       endbr64
at_push:    push %rbp
at_mov:     mov %rsp, %rbp
at_call:    call leaf
in_bare:    nop
after_nop:  pop %rbp
at_ret:     ret
frameless:  inc %rax; ret
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return assemble(LIBRARY, tmp_path_factory.mktemp("walk") / "library.so")


@pytest.fixture(scope="module")
def at(library):
    return {name: BASE + address for name, (address, _) in symbols_of(library).items()}


class Process(synthetic.Process):
    def walk(self, pc, *stack, rbp=0, **fields):
        return self.unwind({RIP: pc, RSP: SP, RBP: rbp}, *stack, **fields)


@pytest.fixture
def walk(library):
    process = Process(library)
    yield process.walk
    process.images.close()


def test_callers_are_one_byte_before_their_return_addresses(walk, at):
    frames = [at["leaf"], at["in_plain"] - 1, at["in_root"] - 1]
    assert walk(at["leaf"], at["in_plain"], at["in_root"]) == (frames, Outcome.COMPLETE)


def test_a_return_address_outside_all_code_is_not_recorded(walk, at):
    assert walk(at["leaf"], 0x1234) == ([at["leaf"]], Outcome.BAD_PC)
    assert walk(at["leaf"], (1 << 64) - 1) == ([at["leaf"]], Outcome.BAD_PC)
    assert walk(0x1234) == ([0x1234], Outcome.BAD_PC)


def test_a_return_address_of_zero_marks_the_root_of_a_fiber(walk, at):
    assert walk(at["leaf"], 0) == ([at["leaf"]], Outcome.COMPLETE)


def test_running_out_of_stack(walk, at):
    assert walk(at["leaf"], at["in_plain"])[1] is Outcome.STACK_UNREADABLE
    assert walk(at["leaf"], at["in_plain"], cut_at=SP + 8)[1] is Outcome.COPY_LIMIT
    assert walk(at["leaf"], at["in_plain"], initial_sp=SP + 8)[1] is Outcome.COMPLETE


def test_sp_must_increase(walk, at):
    frames, outcome = walk(at["leaf"], at["in_sinks"], rbp=SP - 8)
    assert (len(frames), outcome) == (2, Outcome.BAD_SP)


class SlowPathRuntime(Runtime):
    """Claims no frame, but disables the fast path."""

    def handles(self, sites):
        return True


@given(strategies.integers())
def test_the_fast_path_and_the_slow_path_agree(library, at, seed):
    rng = random.Random(seed)
    returns = [at[name] for name in ("in_plain", "in_sinks", "in_uses_rbx", "in_bare", "in_root")]

    def slot():
        return SP + 8 * rng.randrange(-1, 14)

    words = [rng.choices([*returns, slot(), 0], [12, 3, 1, 1, 3, 2, 1])[0] for _ in range(12)]
    registers = {RIP: at["leaf"], RSP: SP, RBP: slot(), 3: slot()}
    sample = synthetic.sample(registers, SP, synthetic.words(*words))
    found = []
    for runtimes in ([], [Runtime()], [SlowPathRuntime()]):
        process = Process(library)
        walk = process.unwinder.walk(sample, process.space, runtimes)
        steps = process.unwinder.table.steps
        sites = [(site.address, steps[site.number]) for site in process.sites]
        found.append((walk.sites, walk.outcome, walk.last_sp, sites))
        process.images.close()
    assert found[0] == found[1] == found[2]


def test_too_deep(walk, at):
    frames, outcome = walk(at["leaf"], *[at["in_plain"]] * (MAX_FRAMES + 5))
    assert (len(frames), outcome) == (MAX_FRAMES, Outcome.TOO_DEEP)


@pytest.mark.parametrize(
    ("pc", "pushed"),
    [
        ("bare", 0),
        ("at_push", 0),
        ("at_mov", 1),
        ("at_call", 1),
        ("after_nop", 1),
        ("at_ret", 0),
        ("frameless", 0),
    ],
)
def test_no_caller_is_skipped_around_a_frame_record(walk, at, pc, pushed):
    callers_rbp = SP + 8 * pushed + 8
    stack = [callers_rbp] * pushed + [at["in_bare"], 0, at["in_root"]]
    rbp = SP if pc in ("at_call", "after_nop") else callers_rbp
    frames = [at[pc], at["in_bare"] - 1, at["in_root"] - 1]
    assert walk(at[pc], *stack, rbp=rbp) == (frames, Outcome.COMPLETE)


def test_a_failed_guess_is_blamed_on_the_missing_entry(library, at):
    walk = Process(library, methods={"dwarf", "fp"}).walk
    failure = ([at["at_call"]], Outcome.NO_ENTRY)
    assert walk(at["at_call"], 0, at["in_root"], rbp=0) == failure
    assert walk(at["at_call"], 0, at["in_root"], rbp=SP + 1) == failure
    assert walk(at["at_call"], 0, at["in_root"], rbp=2**63 - 8) == failure
    assert walk(at["at_call"], 0, at["after_nop"], rbp=SP) == failure, "no call precedes it"


def test_a_pc_at_the_entry_point_is_the_root_before_exec_has_set_sp():
    loader = system_library("ld-linux-x86-64.so.2")
    with open(loader, "rb") as file:
        entry = BASE + ELFFile(file)["e_entry"]
    walk = Process(loader).walk
    assert walk(entry, 7, initial_sp=SP << 1, kernel_stack=bytes(8))[1] is Outcome.COMPLETE


def test_a_hole_in_the_copy_is_not_blamed_on_the_missing_entry(walk, at):
    assert walk(at["at_mov"], initial_sp=SP + 4096)[1] is Outcome.STACK_UNREADABLE


def test_a_frame_record_does_not_pass_on_stale_registers(library, at):
    walk = Process(library, methods={"dwarf", "fp"}).walk
    frames, outcome = walk(at["at_call"], 0, at["in_uses_rbx"], at["in_root"], rbp=SP)
    assert (len(frames), outcome) == (2, Outcome.UNKNOWN_REGISTER)


def test_a_disabled_method_is_not_tried_or_blamed(library, at):
    process = Process(library, methods={"fp"})
    assert process.walk(at["leaf"], at["in_root"]) == ([at["leaf"]], Outcome.BAD_FP)
    assert process.sites[0].method_failures is None

    process = Process(library, methods={"dwarf"})
    assert process.walk(at["at_call"], 0, at["in_root"], rbp=SP)[1] is Outcome.NO_ENTRY
    assert process.sites[0].method_failures == {"dwarf": Outcome.NO_ENTRY}


def test_code_overrules_a_leafs_table_only_by_reaching_the_root(library, at):
    process = Process(library)
    frames = [at["after_push"], at["in_root"] - 1]
    assert process.walk(at["after_push"], 7, at["in_root"]) == (frames, Outcome.COMPLETE)
    assert process.sites[0].method_failures == {"dwarf": Outcome.TABLE_DISAGREES}

    process = Process(library)
    assert process.walk(at["after_push"], 7, 7) == ([at["after_push"]], Outcome.BAD_PC)
    assert process.sites[0].rule.method == "dwarf"
    assert process.walk(at["after_push"], 7, at["in_root"]) == (frames, Outcome.COMPLETE)


def test_a_thunk_in_a_roots_fde_has_a_caller_only_if_that_reaches_the_root(walk, at):
    assert walk(at["in_root"], at["in_root"]) == ([at["in_root"]], Outcome.COMPLETE)
    assert walk(at["thunk"], 7) == ([at["thunk"]], Outcome.COMPLETE)
    assert walk(at["thunk"], at["in_root"]) == ([at["thunk"], at["in_root"] - 1], Outcome.COMPLETE)


def test_decoded_code_is_freed_with_its_image_without_a_collection(library, at):
    def decoded_files():
        return sum(type(each) is CodeReader for each in gc.get_objects())

    process = Process(library)
    gc.disable()
    try:
        before = decoded_files()
        process.walk(at["at_ret"], at["in_root"])
        assert decoded_files() == before + 1
        process.unwinder.forget(process.sites[0].image)
        assert decoded_files() == before
    finally:
        gc.enable()


def test_tables_count_towards_a_limit_for_all_files(library, at):
    for limit, is_overfull in ((1 << 20, False), (8, True)):
        process = Process(library)
        process.images.table_limit = limit
        process.walk(at["leaf"], at["in_root"])
        assert process.images.is_overfull() == is_overfull
        process.images.close()
        assert not process.images.is_overfull()


def test_missing_and_foreign_files(tmp_path):
    assert Process(tmp_path / "gone").walk(BASE)[1] is Outcome.FILE_UNREADABLE
    (tmp_path / "text").write_text("no ELF file")
    assert Process(tmp_path / "text").walk(BASE)[1] is Outcome.NO_TABLE


def test_file_truncated_after_it_was_opened(library, at, tmp_path):
    process = Process(shutil.copy(library, tmp_path))
    assert process.walk(at["root"])[1] is Outcome.COMPLETE
    os.truncate(tmp_path / library.name, 100)
    assert process.walk(at["plain"], at["in_root"])[1] is Outcome.CORRUPT_TABLE


@given(strategies.integers(0, 2**32))
def test_any_walk_through_libc_ends(seed):
    rng = random.Random(seed)
    process = Process(system_library("libc.so.6"))

    def value():
        near = [BASE + rng.randrange(0x26000, 0x170000), SP + 8 * rng.randrange(64)]
        return rng.choice([*near, *near, rng.getrandbits(64), 2**63 - 8])

    for _ in range(10):
        frames, outcome = process.walk(value(), *(value() for _ in range(64)), rbp=value())
        assert frames
        assert outcome is not Outcome.TOO_DEEP
    process.images.close()
