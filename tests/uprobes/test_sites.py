"""Entries and exits of functions in assembly.

Labels say what is expected: `entry` if the probe moves, and for each exit its kind and a number.
"""

import re

import pytest

from ebpfprof.arch.scanning.scanner import JumpOperand
from ebpfprof.arch.scanning.x86 import is_taken
from ebpfprof.uprobes.planning.sites import ExitKind, probe_sites_of

from support.probing import COMPILERS, binutil, functions_of
from support.tools import PROGRAMS, assemble, run, symbols_of

HEADERS = {"arm": ".arch armv7-a; .fpu vfpv3; .syntax unified; .arm", "arm64": ".arch armv8.5-a"}
RETURN = {"arm": "bx lr"}
PUSH = "push %rbx; .cfi_adjust_cfa_offset 8"
POP = "pop %rbx; .cfi_adjust_cfa_offset -8"
COLD = f".cfi_def_cfa_offset 16; cold: {POP}; return2: ret"
RETPOLINE = "call 2f; 1: pause; lfence; jmp 1b; 2:"


FOR_SHADOW_STACKS = """.section .note.gnu.property, "a", @note; .p2align 3
.long 4, 16, 5; .asciz "GNU"; .long 0xc0000002, 4, 2, 0"""


def function(name, code):
    if ".cfi" in code:
        code = f".cfi_startproc\n{code}\n.cfi_endproc"
    return f".type {name}, %function\n{name}: {code}\n.size {name}, .-{name}\n"


@pytest.fixture
def probe(tmp_path):
    def sites_and_labels(cpu, code, after="", is_stripped=False):
        other = function("other", f"nop; middle: nop; {RETURN.get(cpu, 'ret')}")
        text = f"{HEADERS.get(cpu, '')}\n.globl f\n{function('f', code)}{after}\n.text\n{other}"
        path = assemble(text, tmp_path / "f.so", "-Wl,--eh-frame-hdr", compiler=COMPILERS[cpu])
        labels = {name: address for name, (address, _) in symbols_of(path).items()}
        if is_stripped:
            run(binutil(cpu, "strip"), path)
        with functions_of(path) as functions:
            [f] = functions.matching(["f"])
            return probe_sites_of(f, functions), labels

    return sites_and_labels


def assert_as_labelled(sites, labels):
    kinds = {
        address: ExitKind[match[1].upper()]
        for name, address in labels.items()
        if (match := re.fullmatch(r"(return|tail_call|computed|loop)\d", name))
    }
    assert (sites.entry_only, sites.refusal) == ("", "")
    assert sites.entry == labels.get("entry", labels["f"])
    assert {each.address: each.kind for each in sites.exits} == kinds


UNDERSTOOD = {
    "x86_64": [
        "return1: ret",
        "tail_call1: jmp other",
        "mov $0xc3c3c3c3, %eax; movabs $0xc3c3c3c3c3c3c3c3, %rax; movw $0xc3, (%rdi); return1: ret",
        f"endbr64; entry: {PUSH}; {POP}; return1: repz ret",
        "endbr64; 1: dec %edi; jnz 1b; return1: ret",
        ".byte 0x0f, 0x1f, 0x44, 0, 0; entry: test %edi, %edi; return1: ret",
        "nop; nop; entry: test %edi, %edi; return1: ret",
        "vpxor %xmm0, %xmm0, %xmm0; vpbroadcastb %esi, %zmm16; entry: return1: ret",
        "lock incl (%rdi); entry: return1: ret",
        "test %edi, %edi; jz 1f; lock; 1: cmpxchg %esi, (%rdx); return1: ret",
        "0: dec %edi; loop1: jnz 0b; return1: ret",
        "push %rax; call other",
        "push %rax; call other; nop",
        "push %rax; 1: jmp 1b",
        "test %edi, %edi; notrack jmp *%rax; return1: ret",
        "movslq (%rdx,%rdi,4), %rax; add %rdx, %rax; jmp *%rax; return1: ret",
        f"{PUSH}; jmp *%rax; {POP}; return1: ret",
        "push %rbx; jmp *%rax; pop %rbx; return1: ret",
        f"{PUSH}; {POP}; computed1: jmp *%rax",
        ".cfi_lsda 0x1b, other; return1: ret; return2: ret",
    ],
    "i386": [
        "inc %eax; return1: ret $4",
        "call 1f; 1: pop %ecx; return1: ret",
        "endbr32; entry: test %eax, %eax; tail_call1: jz other; computed1: jmp *8(%eax)",
        "mov %ebx, %edx; add 0x1000(%ebx,%eax,4), %edx; jmp *%edx; return1: ret",
    ],
    "arm64": [
        "0: ldr x0, [x0]; loop1: cbnz x0, 0b; return1: ret",
        "bti c; entry: cbz x0, 1f; tail_call1: b other; 1: return1: ret",
        "paciasp; autiasp; return1: ret",
        "ldr x0, [x0]; computed1: br x16",
        "0: cbz x0, 1f; sub x0, x0, 1; loop1: b 0b; 1: return1: ret",
        "mov x1, x0; ldr w0, 1f; return1: ret; 1: .word 0xd65f03c0",
        "ldr d0, 1f; entry: return1: ret; 1: .quad 0",
        "adr x1, 1f; add x0, x1, w0, sxtb 2; br x0; 1: return1: ret",
        # Tables that leave out the epilogue, as older clang's do.
        "sub sp, sp, 16; .cfi_def_cfa_offset 16; add sp, sp, 16; tail_call1: b other",
    ],
    "riscv64": [
        "beqz a0, 1f; tail_call1: j other; 1: return1: ret",
        ".option norelax; 0: auipc t1, %pcrel_hi(other); tail_call1: jr %pcrel_lo(0b)(t1)",
        "ld a5, 0(a0); computed1: jr a5",
        "lw a5, 0(a5); add a5, a5, a4; jr a5; return1: ret",
        "fence; entry: lui a0, 0x80828; return1: ret",
        "li a7, 129; tail_call1: j other; return1: ret",
    ],
    "arm": [
        "cmp r0, #0; return1: bxeq lr; tail_call1: bne other; return2: mov pc, lr",
        "ldr r0, 1f; return1: bx lr; 1: .word 0xe12fff1e",
        "push {lr}; ldr r0, 1f; bl other; 1: .word 0xe8bd8010",
        "push {lr}; mov lr, pc; bx r3; return1: pop {pc}",
        "movw ip, #1; vadd.f64 d0, d0, d1; entry: computed1: bx r3",
        "cmp r0, #1; ldrls pc, [pc, r0, lsl #2]; b 1f; .word 0xe12fff1e, 0; 1: return1: bx lr",
        "cmp r0, #1; addls pc, pc, r0, lsl #2; b 1f; b 1f; return1: bx lr; 1: return2: bx lr",
    ],
}


@pytest.mark.parametrize(
    ("cpu", "code"), [(cpu, code) for cpu, cases in UNDERSTOOD.items() for code in cases]
)
def test_understood(probe, cpu, code):
    assert_as_labelled(*probe(cpu, code))


@pytest.mark.parametrize(
    ("cpu", "code", "entry_only"),
    [
        ("x86_64", "xor %eax, %eax; ret; .byte 0x06, 0xc3", "not a known instruction"),
        ("x86_64", "xor %eax, %eax; ret; .byte 0xb8, 0xc3", "not a known instruction"),
        ("x86_64", "xor %eax, %eax; ret; .byte 0xc3", "unreachable"),
        ("x86_64", "lea 1f(%rip), %rdi; call other; 1: .byte 0xc3", "may hold data"),
        ("x86_64", "lea 1f(%rip), %rdi; jmp *%rsi; 1: .byte 0xc3", "may hold data"),
        ("x86_64", "jz 1f+1; 1: mov $0xc3, %eax; ret", "middle of an instruction"),
        ("x86_64", "jmp middle", "middle of another function"),
        ("x86_64", "xor %eax, %eax", "off its end"),
        ("x86_64", "jz 1f; ret; 1: nop", "off its end"),
        ("x86_64", f"{PUSH}; jmp other", "without popping"),
        ("x86_64", f"{RETPOLINE} mov %rax, (%rsp); ret", "its own body"),
        ("x86_64", "xor %eax, %eax; jrcxz other; ret", "on a condition"),
        ("x86_64", "xor %eax, %eax; cs ret", "cannot probe"),
        ("x86_64", "xor %eax, %eax; jmp *%fs:8", "cannot probe"),
        ("arm64", "cbz x0, other; ret", "leaves on a condition"),
        ("arm64", "paciasp; retaa", "cannot probe"),
        ("arm64", "mov x1, x0; braa x1, x2", "cannot probe"),
        ("arm64", "mov x1, x0; ldr w0, 1f; 1: .word 0; ret", "run into data"),
        ("arm64", "adr x0, 1f; br x1; 1: .word 0xd65f03c0", "may hold data"),
        ("riscv64", ".option norvc; beqz a0, other; ret", "on a condition"),
        ("riscv64", "j 1f+2; 1: lui a0, 0x80828; ret", "middle of an instruction"),
        ("arm", "push {r4, lr}; ldm sp, {r4, sp, pc}", "cannot probe"),
        ("arm", "push {r4, lr}; pop {lr, pc}", "cannot probe"),
        ("arm", "cmp r0, #0; bxeq lr", "off its end"),
        ("arm", "add ip, pc, #1; bx ip; .thumb; bx lr; nop; .arm; b .", "may hold data"),
    ],
)
def test_uncertain_code_gets_only_an_entry_probe(probe, cpu, code, entry_only):
    sites, labels = probe(cpu, code)
    assert entry_only in sites.entry_only
    assert (sites.entry, sites.exits, sites.refusal) == (labels["f"], (), "")


@pytest.mark.parametrize(
    ("cpu", "first"),
    [
        ("x86_64", "vmovd %xmm0, %edi"),
        ("x86_64", "lock xadd %esi, (%rdi)"),
        ("x86_64", "xchg %r8, %rax"),
        ("x86_64", "rep movsb"),
        ("x86_64", "repnz scasq"),
        ("x86_64", ".byte 0x0f, 0x1f, 0x44, 0, 0; 1: dec %edi; jnz 1b"),
        ("arm64", "ldaxr w0, [x0]"),
        ("arm64", "ldr x0, ."),
        ("riscv64", "lr.w a0, (a0)"),
        ("riscv64", "ecall"),
        *(("arm", each) for each in ("movw r0, #1", "mul r0, r1, r0", "uxtb r0, r0", "clz r0, r0")),
        ("arm", "moveq r0, #1"),
    ],
)
def test_first_instruction_that_the_kernel_refuses_or_gets_wrong(probe, cpu, first):
    sites, _ = probe(cpu, f"{first}; {RETURN.get(cpu, 'ret')}")
    assert "first instruction" in sites.refusal


@pytest.mark.parametrize("call", ["call other", "call *%rdi"])
def test_no_call_is_probed_where_there_may_be_a_shadow_stack(probe, call):
    assert_as_labelled(*probe("x86_64", f"endbr64; entry: {call}; return1: ret"))
    assert_as_labelled(*probe("x86_64", f"endbr64; {call}; return1: ret", FOR_SHADOW_STACKS))
    sites, _ = probe("x86_64", f"{call}; ret", FOR_SHADOW_STACKS)
    assert "first instruction" in sites.refusal


@pytest.mark.parametrize(
    ("cpu", "text", "entry_only", "refusal"),
    [
        ("arm", f".thumb; {function('f', 'bx lr')}", "", "is Thumb"),
        ("arm", ".thumb; f: bx lr; .size f, 2", "", "may be Thumb"),
        ("arm", ".arm; .type f, %function; f: bx lr", "", "may be Thumb"),
        ("x86_64", "f: .quad 0xc3", "", "may label data"),
        ("x86_64", ".type f, @function; f: push %rax; pop %rax; ret", "size is unknown", ""),
        ("x86_64", "f: .cfi_startproc; ret; .cfi_endproc", "", ""),
    ],
)
def test_symbols_without_type_or_size(tmp_path, cpu, text, entry_only, refusal):
    path = assemble(f".globl f; {text}", tmp_path / "f.so", compiler=COMPILERS[cpu])
    with functions_of(path) as functions:
        sites = probe_sites_of(functions.matching(["f"])[0], functions)
    assert entry_only in sites.entry_only
    assert refusal in sites.refusal
    assert (bool(sites.entry_only), bool(sites.refusal)) == (bool(entry_only), bool(refusal))


@pytest.mark.parametrize("is_stripped", [False, True])
@pytest.mark.parametrize(
    ("hot", "cold"),
    [
        (f"{PUSH}; jz cold; {POP}; return1: ret", COLD),
        (f"{PUSH}; jmp *%rax; {POP}; return1: ret", COLD),
        ("jz cold; back: return1: ret", ".cfi_same_value %rbx; cold: js back; return2: ret"),
    ],
    ids=["entered with a frame", "entered by a switch", "jumps back"],
)
def test_cold_part(probe, hot, cold, is_stripped):
    after = ".section .text.unlikely\n" + function("f.cold", cold)
    sites, labels = probe("x86_64", hot, after, is_stripped)
    assert_as_labelled(sites, labels)
    assert [start for start, _ in sites.parts] == [labels["f"], labels["cold"]]


def test_stripped_callee_is_not_a_cold_part(probe):
    callee = function("callee", f"{PUSH}; {POP}; ret")
    sites, labels = probe("x86_64", f"{PUSH}; {POP}; tail_call1: jmp callee", callee, True)
    assert_as_labelled(sites, labels)
    assert sites.exits[0].target == labels["callee"]


def test_linker_veneer_is_a_part(probe):
    code = "adrp x0, other; b 1f; back: return1: ret"
    assert_as_labelled(*probe("arm64", code, "1: ldr x0, [x0]; b back"))


@pytest.mark.parametrize(
    ("cpu", "code"),
    [
        ("x86_64", "jmp puts@PLT"),
        ("x86_64", "jmp *puts@GOTPCREL(%rip)"),
        ("i386", "jmp puts@PLT"),
        ("arm64", "b puts"),
        ("riscv64", "tail puts@plt"),
        ("riscv64", ".option pic; la t1, puts; jr t1"),
        ("arm", "b puts"),
    ],
)
def test_tail_call_into_another_file(probe, cpu, code):
    [exit_] = probe(cpu, code)[0].exits
    assert (exit_.kind, exit_.target, exit_.target_name) == (ExitKind.TAIL_CALL, 0, "puts")


@pytest.mark.parametrize(
    ("cpu", "code", "operand"),
    [
        ("x86_64", "jmp *%rcx", JumpOperand(2, -1, 1, 0, False)),
        ("x86_64", "jmp *%r12", JumpOperand(12, -1, 1, 0, False)),
        ("x86_64", "jmp *-8(%r13)", JumpOperand(13, -1, 1, -8, True)),
        ("x86_64", "jmp *0x100(%rsi,%r9,8)", JumpOperand(4, 9, 8, 0x100, True)),
        ("x86_64", "jmp *0x7000000(,%rdi,8)", JumpOperand(-1, 5, 8, 0x7000000, True)),
        ("i386", "jmp *4(%ecx)", JumpOperand(1, -1, 1, 4, True)),
        ("arm64", "br x17", JumpOperand(17, -1, 1, 0, False)),
        ("riscv64", "jr -4(a5)", JumpOperand(15, -1, 1, -4, False)),
        ("arm", "ldr pc, [r3, #-8]", JumpOperand(3, -1, 1, -8, True)),
    ],
)
def test_operand_of_computed_jump(probe, cpu, code, operand):
    assert [each.operand for each in probe(cpu, code)[0].exits] == [operand]


def test_retpolines_count_as_what_they_replace(probe):
    thunks = function("to_r11", f"{RETPOLINE} mov %r11, (%rsp); ret")
    thunks += function("to_caller", f"{RETPOLINE} lea 8(%rsp), %rsp; ret")
    sites, labels = probe("x86_64", "computed1: jz to_r11; return1: jmp to_caller", thunks)
    assert_as_labelled(sites, labels)
    assert (sites.exits[0].operand.base, sites.exits[0].condition) == (11, 4)


@pytest.mark.parametrize(
    ("cpu", "code", "sp_offset"),
    [
        ("i386", "ret $4", 0),
        ("arm", "push {r4, r5, lr}; pop {r4, r5, pc}", 12),
        ("arm", "str lr, [sp, #-24]!; ldr pc, [sp], #24", 24),
        ("riscv64", "jal t0, other; j restore", 48),
    ],
)
def test_return_that_takes_the_frame_down(probe, cpu, code, sp_offset):
    restore = "ld s2, 8(sp); addi sp, sp, 32; ld ra, 8(sp); addi sp, sp, 16; ret"
    [exit_] = probe(cpu, code, function("restore", restore) * (cpu == "riscv64"))[0].exits
    assert (exit_.kind, exit_.sp_offset) == (ExitKind.RETURN, sp_offset)


@pytest.mark.parametrize(
    ("jump", "holds"),
    [
        ("jb", lambda a, b: a % 256 < b % 256),
        ("ja", lambda a, b: a % 256 > b % 256),
        ("jne", lambda a, b: a != b),
        ("jge", lambda a, b: a >= b),
        ("jle", lambda a, b: a <= b),
        ("jo", lambda a, b: not -128 <= a - b < 128),
        ("jns", lambda a, b: (a - b) % 256 < 128),
        ("jp", lambda a, b: ((a - b) % 256).bit_count() % 2 == 0),
    ],
)
def test_condition_after_comparing_bytes(probe, jump, holds):
    condition = probe("x86_64", f"{jump} other; ret")[0].exits[0].condition
    for a in range(-128, 128, 17):
        for b in range(-128, 128, 17):
            result = (a - b) % 256
            flags = (a % 256 < b % 256) | (result.bit_count() % 2 == 0) << 2 | (result == 0) << 6
            flags |= result & 128 | (not -128 <= a - b < 128) << 11
            assert is_taken(condition, flags) == holds(a, b)


def test_riscv64_needs_a_kernel_that_probes_compressed_returns(tmp_path):
    path = assemble(function("f", "ret"), tmp_path / "f.so", compiler=COMPILERS["riscv64"])
    with functions_of(path) as functions:
        assert functions.code.scanner.oldest_kernel == (6, 6)


@pytest.mark.reference
def test_go_on_arm_gets_no_exit_probes(tmp_path):
    """Go moves stacks, so without the goroutine an exit cannot be paired with its entry."""
    environment = {"GOCACHE": str(tmp_path / "cache"), "GOPATH": str(tmp_path), "GOARCH": "arm"}
    run("go", "build", "-o", tmp_path / "chain", PROGRAMS / "chain.go", env=environment)
    with functions_of(tmp_path / "chain") as functions:
        [main] = functions.matching(["main.main"])
        sites = probe_sites_of(main, functions)
    assert (sites.exits, sites.refusal) == ((), "")
    assert "goroutine" in sites.entry_only
