"""`ebpfprof.Unwinder` on each CPU, with registers given by the emulator's names."""

import pytest
from unicorn import arm64_const, arm_const, riscv_const, x86_const

import ebpfprof

CONSTANTS = {"arm64": arm64_const, "arm": arm_const, "riscv64": riscv_const}
STRIDE = 47


@pytest.mark.parametrize("target", ["x86_64", "i386", "arm64-pac", "thumb", "riscv64"])
def test_frames_match_the_true_call_stack(traced, target):
    program, all_steps = traced(target)
    cpu = program.cpu
    constants = vars(CONSTANTS.get(cpu.name, x86_const)).items()
    # The last of a number's names is the ABI's, where it has one.
    known = {number: name.partition("_REG_")[2] for name, number in constants if "_REG_" in name}
    names = [known[number] for number in cpu.registers]
    names = [{"SB": "r9", "SL": "r10", "IP0": "x16", "IP1": "x17"}.get(n, n) for n in names]
    steps = [step for step in all_steps[::STRIDE] if program.is_own(step.pc)]
    assert len(steps) > 20

    places = set()
    with ebpfprof.Unwinder({program.path: 0}) as unwinder:
        assert unwinder.cpu == cpu.name
        for step in steps:
            registers = dict(zip(names, memoryview(step.registers).cast("Q"), strict=False))
            found = unwinder.unwind(registers, step.stack, step.stack_address)
            frames = [frame for frame in found.frames if not frame.is_inlined]
            truth = [step.pc, *(address - 1 for address in step.callers)]
            assert ([frame.address for frame in frames], found.ending) == (truth, "complete")
            assert frames[0].function.split(".")[0] == program.name_at(step.pc).split(".")[0]
            assert frames[-1].function == "_start"
            places |= {(frame.function, frame.file.rpartition("/")[2]) for frame in frames}
    assert ("main", "main.c") in places
