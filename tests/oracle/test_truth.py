"""Tests of the oracle itself, without the unwinder."""

from collections import Counter

import pytest
from elftools.elf.elffile import ELFFile

from oracle.builds import TARGETS, Build, compile_build
from oracle.score import Grade, Score, grade
from oracle.trace import RED_ZONE
from oracle.trials import WITH_TABLES, WITHOUT_TABLES, edited_file, trials_of

LINK_REGISTERS = {"arm64": 30, "arm": 14, "riscv64": 1}


def register(step, number):
    return memoryview(step.registers).cast("Q")[number]


@pytest.mark.parametrize(
    ("found", "claims_complete", "expected"),
    [
        ((1, 2, 3), True, Grade.COMPLETE),
        ((1, 2, 3), False, Grade.INCOMPLETE),
        ((1, 2), False, Grade.INCOMPLETE),
        ((1, 2), True, Grade.WRONG),
        ((1, 3), False, Grade.WRONG),
        ((1, 2, 2, 3), True, Grade.WRONG),
        ((1, 2, 3, 4), False, Grade.WRONG),
        ((1, 9, 3), True, Grade.WRONG),
    ],
)
def test_grades(found, claims_complete, expected):
    assert grade((1, 2, 3), found, claims_complete) is expected


def test_one_wrong_stack_in_a_million_misses_the_goal_for_tables():
    score = Score(Counter({Grade.COMPLETE: 999_999, Grade.WRONG: 1}))
    assert not score.meets(WITH_TABLES)
    assert score.meets(WITHOUT_TABLES)


@pytest.mark.parametrize("target", TARGETS)
def test_truth_agrees_with_the_calling_convention(traced, target):
    program, steps = traced(target)
    cpu = program.cpu

    entries = [step for step in steps if program.is_own(step.pc)]
    entries = [step for step in entries if program.describe(step.pc).endswith("+0x0")]
    entries = [step for step in entries if ".cold" not in program.describe(step.pc)]
    assert len(entries) > 200
    for step in entries:
        if cpu.name in LINK_REGISTERS:
            return_address = register(step, LINK_REGISTERS[cpu.name]) & ~1
        else:
            return_address = int.from_bytes(step.stack[RED_ZONE:][: cpu.word], "little")
        assert step.callers[0] == return_address, program.describe(step.pc)

    callers = [program.name_at(address - 1) for address in steps[-1].callers]
    chain = ["exit", "leave", "leave_from_frame", "leave_unless_negative", "main"]
    assert callers[-8:-3] == chain
    assert callers[-1] == "_start"

    if cpu.name == "arm":
        assert {step.is_thumb for step in entries} == {False, True}
    if cpu.name == "arm64":
        is_ever_signed = any(register(step, 30) >> 48 for step in steps)
        assert is_ever_signed == (target == "arm64-pac")


def test_each_trial_gets_only_the_sections_that_it_names(tmp_path):
    build = Build("thumb", "gcc", "O0", keeps_frame_pointers=False)
    program = compile_build(build, tmp_path)
    for trial in trials_of(build):
        with edited_file(program, trial).open("rb") as file:
            sections = {section.name: section for section in ELFFile(file).iter_sections()}
            is_as_shipped = trial.name.startswith("libc")
            assert ".eh_frame" not in sections
            assert (".ARM.exidx" in sections) == ("EHABI" in trial.name or is_as_shipped)
            assert (".symtab" not in sections) == ("stripped" in trial.name or is_as_shipped)
            assert (".debug_frame" in sections) == (".debug_frame" in trial.name)
            if ".debug_frame" in sections:
                assert bool(sections[".debug_frame"].compressed) == ("compressed" in trial.name)
