"""Mixed methods on CPUs with a link register: hand-written stacks, for code assembled here."""

import subprocess

import pytest

from ebpfprof.arch import arm, arm64, riscv64
from ebpfprof.unwind.analysis import FrameAnalyzer
from ebpfprof.unwind.outcome import Outcome

from support.profiler import EBPFPROF
from support.synthetic import BASE, SP, Process
from support.tools import CROSS_GCC, assemble, symbols_of

THUMB_STATE = 1 << 5


def library(tmp_path_factory, cpu, source):
    path = assemble(source, tmp_path_factory.mktemp(cpu) / "library.so", compiler=CROSS_GCC[cpu])
    return path, {name: BASE + (address & ~1) for name, (address, _) in symbols_of(path).items()}


def function(name, body):
    return f".type {name}, %function\n{name}:\n{body}\n.size {name}, . - {name}\n"


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Labels that start with in_ are mostly return addresses."""
    # The gap keeps the file's headers from being read as loads of literals.
    source = ".syntax unified; .cfi_sections .debug_frame; .thumb; .skip 4096\n" + "".join(
        [
            function(
                "root", ".cfi_startproc; .cfi_undefined lr; bl leaf; in_root: nop; .cfi_endproc"
            ),
            function("leaf", ".cfi_startproc; bx lr; .cfi_endproc"),
            function(
                "correct",
                """.fnstart; .save {r7, lr}; .setfp r7, sp
                push {r7, lr}; in_prologue: mov r7, sp; sub sp, r0
                bl leaf; in_correct: mov sp, r7; at_pop: pop {r7, pc}; .fnend""",
            ),
            function(
                "neighbour", "push {r4, r5, r6, lr}; bl leaf; in_neighbour: pop {r4, r5, r6, pc}"
            ),
            function(
                "wrong",
                ".fnstart; .save {r4, lr}; push {r4, lr}; sub sp, #8\n"
                "bl leaf; in_wrong: add sp, #8; pop {r4, pc}; .fnend",
            ),
            function(
                "twice",
                """.fnstart; .save {r4, lr}; push {r4, lr}; bl leaf; in_first: bl leaf
                in_second: pop {r4, pc}; .fnend""",
            ),
            function("covered", "push {r4, r5, r6, lr}; bl leaf; in_covered: pop {r4, r5, r6, pc}"),
            function(
                "both",
                """.fnstart; .cfi_startproc; .save {r4, lr}; push {r4, lr}; .cfi_def_cfa_offset 8
                .cfi_offset lr, -4; bl leaf; in_both: pop {r4, pc}; .cfi_endproc; .fnend""",
            ),
            function(
                "padded",
                """.fnstart; .save {r4, lr}; .pad #8; push {r4, lr}; sub sp, #8; bl leaf
                add sp, #8; in_epilogue: pop {r4, pc}; .fnend""",
            ),
            function(
                "unclear",
                """.fnstart; .save {r4, lr}; .pad #8; push {r4, lr}; mid_prologue: sub sp, #8
                .rept 12; add r0, r1; .endr; in_body: add r0, r1; sub sp, #64; bx lr; .fnend""",
            ),
            function(
                "closed",
                ".fnstart; .cantunwind; push {r4, lr}; bl leaf; in_closed: pop {r4, pc}; .fnend",
            ),
            ".arm; .balign 4\n",
            function(
                "by_gcc",
                "push {fp, lr}; add fp, sp, #4; sub sp, r0; blx leaf\n"
                "in_by_gcc: sub sp, fp, #4; pop {fp, pc}",
            ),
            function(
                "by_clang",
                "push {fp, lr}; mov fp, sp; sub sp, r0; blx leaf\n"
                "in_by_clang: mov sp, fp; pop {fp, pc}",
            ),
            function("__aeabi_unwind_cpp_pr0", "bx lr"),
            function("__aeabi_unwind_cpp_pr1", "bx lr"),
        ]
    )
    return library(tmp_path_factory, "arm", source)


def in_thumb(pc, lr=0, r7=0, r11=0):
    return {arm.PC: pc, arm.LR: lr, arm.SP: SP, arm.R7: r7, arm.R11: r11, arm.CPSR: THUMB_STATE}


def test_each_method_restores_the_frame_register_for_the_next(on_arm):
    path, at = on_arm
    process = Process(path, arm.ARM)
    registers = in_thumb(at["leaf"], lr=at["in_by_gcc"], r7=SP + 24, r11=SP + 12)
    stack = [0, 0, 0, at["in_correct"] | 1, 0, 0, 0, at["in_root"] | 1]
    frames = [at["leaf"], at["in_by_gcc"] - 1, at["in_correct"] - 1, at["in_root"] - 1]
    assert process.unwind(registers, *stack) == (frames, Outcome.COMPLETE)
    assert process.methods_used() == ["dwarf", "code", "ehabi"]


def test_a_frame_record_passes_on_the_other_instruction_sets_frame_register(on_arm):
    path, at = on_arm
    process = Process(path, arm.ARM, methods={"dwarf", "ehabi", "fp"})
    registers = in_thumb(at["leaf"], lr=at["in_by_gcc"], r7=SP + 16, r11=SP + 4)
    stack = [0, at["in_correct"] | 1, 0, 0, 0, at["in_root"] | 1]
    frames = [at["leaf"], at["in_by_gcc"] - 1, at["in_correct"] - 1, at["in_root"] - 1]
    assert process.unwind(registers, *stack) == (frames, Outcome.COMPLETE)
    assert process.methods_used() == ["dwarf", "fp", "ehabi"]
    assert process.unwind(registers, *stack[:-1], at["in_prologue"] | 1)[0] == frames[:-1]


@pytest.mark.parametrize("methods", [["dwarf", "ehabi", "code"], ["ehabi", "code"]])
def test_thumb_with_both_tables(on_arm, methods):
    path, at = on_arm
    process = Process(path, arm.ARM, methods)
    frames, _ = process.unwind(in_thumb(at["leaf"], lr=at["in_both"] | 1), 0, at["in_root"] | 1)
    assert frames == [at["leaf"], at["in_both"] - 1, at["in_root"] - 1]
    assert process.methods_used()[1] == methods[0]


def test_an_entry_is_checked_once_for_each_function(on_arm, monkeypatch):
    path, at = on_arm
    asked, layout_at = [], FrameAnalyzer.layout_at
    monkeypatch.setattr(
        FrameAnalyzer,
        "layout_at",
        lambda self, address, pc: asked.append(BASE + address - 1) or layout_at(self, address, pc),
    )
    process = Process(path, arm.ARM)
    stack = [0, at["in_second"] | 1, 0, at["in_covered"] | 1, 0, 0, 0, at["in_root"] | 1]
    frames, outcome = process.unwind(in_thumb(at["leaf"], lr=at["in_first"] | 1), *stack)
    assert (len(frames), outcome) == (5, Outcome.COMPLETE)
    assert process.methods_used() == ["dwarf", "ehabi", "ehabi", "code"]
    assert asked == [at["in_first"], at["in_covered"]]


def test_an_unchecked_entry_is_not_used_just_after_a_prologue(on_arm):
    path, at = on_arm
    process = Process(path, arm.ARM)
    stack = [0, at["in_wrong"] | 1, 0, at["in_root"] | 1]
    assert process.unwind(in_thumb(at["mid_prologue"]), *stack)[0] == [at["mid_prologue"]]
    assert process.unwind(in_thumb(at["in_body"]), *stack)[0] == [at["in_body"], at["in_root"] - 1]


@pytest.mark.parametrize(
    ("pc", "pushed"), [("correct", 0), ("in_prologue", 2), ("at_pop", 2), ("in_epilogue", 2)]
)
def test_ehabi_is_not_used_in_a_prologue_or_an_epilogue(on_arm, pc, pushed):
    path, at = on_arm
    decoy = [0, at["in_wrong"] | 1] * 4
    stack = [SP + 8, at["in_root"] | 1][:pushed] + decoy
    registers = in_thumb(at[pc], lr=at["in_root"] | 1, r7=SP if pc == "at_pop" else SP + 8)
    result = Process(path, arm.ARM).unwind(registers, *stack)
    assert result == ([at[pc], at["in_root"] - 1], Outcome.COMPLETE)


@pytest.mark.parametrize(
    ("caller", "words", "failure"),
    [
        ("in_wrong", 3, Outcome.TABLE_DISAGREES),
        ("in_neighbour", 3, Outcome.TABLE_DISAGREES),
        ("in_closed", 1, Outcome.CANNOT_UNWIND),
    ],
)
def test_code_overrules_an_entry_that_does_not_describe_it(on_arm, caller, words, failure):
    path, at = on_arm
    process = Process(path, arm.ARM)
    registers = in_thumb(at["leaf"], lr=at[caller] | 1, r7=SP)
    stack = [*[at["in_correct"] | 1] * words, at["in_root"] | 1]
    frames = [at["leaf"], at[caller] - 1, at["in_root"] - 1]
    assert process.unwind(registers, *stack) == (frames, Outcome.COMPLETE)
    assert process.walked[1].method_failures["ehabi"] is failure
    assert process.unwind(registers, *stack[:-1], 0)[1] is failure


def test_check_finds_the_entries_that_disagree(on_arm):
    report = subprocess.check_output([EBPFPROF, "check", on_arm[0]], text=True)
    assert "library.so: arm, " in report
    assert [line.split()[-1] for line in report.splitlines() if "disagrees" in line] == [
        "neighbour:",
        "wrong:",
    ]
    assert "table: CFA = sp+8, r4 at CFA-8, return address at CFA-4\n  code:  CFA = sp+16" in report
    assert "cannot-unwind in " in report


@pytest.mark.parametrize(("caller", "r11"), [("in_by_gcc", SP + 4), ("in_by_clang", SP)])
def test_frame_records_of_both_compilers(on_arm, caller, r11):
    path, at = on_arm
    process = Process(path, arm.ARM, methods={"dwarf", "fp"})
    result = process.unwind(in_thumb(at["leaf"], lr=at[caller], r11=r11), 0, at["in_root"] | 1)
    assert result == ([at["leaf"], at[caller] - 1, at["in_root"] - 1], Outcome.COMPLETE)


def test_a_bad_frame_pointers_link_register_is_not_recorded(on_arm):
    path, at = on_arm
    registers = in_thumb(at["in_closed"], lr=at["in_root"] | 1, r7=SP - 64)
    result = Process(path, arm.ARM, methods={"fp"}).unwind(registers, 0, at["in_root"] | 1)
    assert result == ([at["in_closed"]], Outcome.BAD_FP)


@pytest.fixture(scope="module")
def on_arm64(tmp_path_factory):
    body = "paciasp; {0} stp x29, x30, [sp, -32]!; {1} mov x29, sp; bl leaf\n"
    body += "{2}: ldp x29, x30, [sp], 32; autiasp; ret"
    rows = ".cfi_def_cfa_offset 32; .cfi_offset x29, -32; .cfi_offset x30, -24;"
    source = (
        function("root", ".cfi_startproc; .cfi_undefined x30; bl leaf; in_root: nop; .cfi_endproc")
        + function("leaf", ".cfi_startproc; ret; .cfi_endproc")
        + function(
            "described",
            body.format(".cfi_startproc; .cfi_negate_ra_state;", rows, "in_described")
            + "; .cfi_endproc",
        )
        + function("bare", body.format("", "", "in_bare"))
        + function(
            "start",
            ".cfi_startproc; .cfi_undefined x30; nop; in_start: bl leaf; brk 0\n"
            "wrapper: b endless; .cfi_endproc",
        )
        + function("endless", "stp x29, x30, [sp, -16]!; 1: bl leaf; b 1b")
        + function("calls_unsaved", ".cfi_startproc; bl leaf; in_unsaved: b .; .cfi_endproc")
    )
    return library(tmp_path_factory, "arm64", source)


@pytest.mark.parametrize("guess", ["code", "fp"])
@pytest.mark.parametrize("address_bits", [39, 48])
def test_every_method_clears_signatures(on_arm64, guess, address_bits):
    path, at = on_arm64
    signature = 0x55AA << address_bits & (1 << 55) - 1
    process = Process(path, arm64.ARM64, methods={"dwarf", guess})
    registers = {arm64.PC: at["leaf"], arm64.LR: at["in_bare"], arm64.SP: SP, arm64.FP: SP}
    stack = [SP + 32, at["in_described"] | signature, 0, 0, 0, at["in_root"] | signature, 0, 0]
    frames = [at["leaf"], at["in_bare"] - 1, at["in_described"] - 1, at["in_root"] - 1]
    result = process.unwind(registers, *stack, initial_sp=(1 << address_bits) - 4096)
    assert result == (frames, Outcome.COMPLETE)
    assert process.methods_used() == ["dwarf", guess, "dwarf"]


def test_a_stub_within_a_roots_entry_has_callers(on_arm64):
    path, at = on_arm64
    process = Process(path, arm64.ARM64)
    for pc, callers in (("wrapper", [at["in_root"] - 1]), ("in_start", [])):
        registers = {arm64.PC: at[pc], arm64.LR: at["in_root"], arm64.SP: SP}
        assert process.unwind(registers, 0) == ([at[pc], *callers], Outcome.COMPLETE)


def test_only_the_leaf_may_keep_its_return_address_in_the_link_register(on_arm64):
    path, at = on_arm64
    process = Process(path, arm64.ARM64, methods={"dwarf"})
    registers = {arm64.PC: at["leaf"], arm64.LR: at["in_unsaved"], arm64.SP: SP}
    frames = [at["leaf"], at["in_unsaved"] - 1]
    assert process.unwind(registers, 0) == (frames, Outcome.TABLE_DISAGREES)


@pytest.mark.parametrize("guess", ["code", "fp"])
def test_riscv64_keeps_its_record_below_the_frame_pointer(tmp_path_factory, guess):
    source = (
        function("root", ".cfi_startproc; .cfi_undefined ra; c.jalr a0; in_root: nop; .cfi_endproc")
        + function("leaf", ".cfi_startproc; ret; .cfi_endproc")
        + function(
            "bare",
            "addi sp, sp, -32; sd ra, 24(sp); sd s0, 16(sp); addi s0, sp, 32; jal leaf\n"
            "in_bare: ld ra, 24(sp); ld s0, 16(sp); addi sp, sp, 32; ret",
        )
    )
    path, at = library(tmp_path_factory, "riscv64", source)
    registers = {
        riscv64.PC: at["leaf"],
        riscv64.RA: at["in_bare"],
        riscv64.SP: SP,
        riscv64.S0: SP + 32,
    }
    result = Process(path, riscv64.RISCV64, {"dwarf", guess}).unwind(
        registers, 0, 0, 0, at["in_root"]
    )
    assert result == ([at["leaf"], at["in_bare"] - 1, at["in_root"] - 1], Outcome.COMPLETE)


@pytest.mark.parametrize("landing_pad", ["", "auipc zero, 0"])
def test_riscv64_returns_from_a_signal_with_or_without_a_landing_pad(tmp_path_factory, landing_pad):
    source = (
        function("root", ".cfi_startproc; .cfi_undefined ra; c.jalr a0; in_root: nop; .cfi_endproc")
        + function("leaf", ".cfi_startproc; ret; .cfi_endproc")
        + function("handler", ".cfi_startproc; ret; .cfi_endproc")
        + function("sigreturn", f"{landing_pad}; li a7, 139; ecall")
    )
    path, at = library(tmp_path_factory, "riscv64", source)
    registers = {riscv64.PC: at["handler"], riscv64.RA: at["sigreturn"], riscv64.SP: SP}
    frame = [0] * 38 + [at["leaf"], at["in_root"], SP + 1024] + [0] * 29
    frames, outcome = Process(path, riscv64.RISCV64).unwind(registers, *frame)
    assert (frames[-2:], outcome) == ([at["leaf"], at["in_root"] - 1], Outcome.COMPLETE)
