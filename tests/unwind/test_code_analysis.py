"""Code analysis, on assembled hard cases and against the tables of real libcs."""

import random
import re
from bisect import bisect_right
from importlib import import_module
from typing import NamedTuple

import capstone
import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.arch.instructions.thumb_branches import branch_at
from ebpfprof.unwind.analysis import FrameAnalyzer
from ebpfprof.unwind.analysis.search import STEPS_PER_QUERY

from support.tools import assemble, run, system_library

pytestmark = pytest.mark.reference


class Cpu(NamedTuple):
    compiler: str
    module: str
    word_size: int
    preamble: str = ""
    thumb_bit: int = 0  # the low bit of code addresses

    def decoder(self):
        return import_module(f"ebpfprof.arch.instructions.{self.module}").decoder(self.word_size)


CPUS = {
    "x86_64": Cpu("gcc", "x86", 8),
    "i386": Cpu("i686-linux-gnu-gcc", "x86", 4),
    "arm64": Cpu("aarch64-linux-gnu-gcc", "arm64", 8),
    "arm": Cpu("arm-linux-gnueabihf-gcc", "arm", 4, ".syntax unified; .arm"),
    "thumb": Cpu("arm-linux-gnueabihf-gcc", "arm", 4, ".syntax unified; .thumb", thumb_bit=1),
    "riscv64": Cpu("riscv64-linux-gnu-gcc", "riscv64", 8),
}


def reader(elf):
    segments = [(each["p_vaddr"], each.data()) for each in elf.iter_segments("PT_LOAD")]

    def read(address, size):
        for start, data in segments:
            if start <= address < start + len(data):
                return data[address - start : address - start + size]
        return b""

    return read


# Each case is queried at its label `here` (interrupted) or `back` (a return address), in the
# function `start`. The result is (base register, size, saved registers), or None for "not sure".
CASES = {
    "x86_64: in a prologue": (
        "start: push %rbp; here: push %rbx; sub $8,%rsp; call *%rax; add $8,%rsp;"
        "pop %rbx; pop %rbp; ret",
        (7, 16, {6: -16, 16: -8}),
    ),
    "x86_64: alloca": (
        "start: push %rbp; mov %rsp,%rbp; sub %rdi,%rsp; call *%rax; back: leave; ret",
        (6, 16, {6: -16, 16: -8}),
    ),
    "x86_64: a noreturn call before the next function": (
        "ret; start: push %rbx; sub $32,%rsp; call *%rax; back: push %rbp; pop %rbp; ret",
        (7, 48, {3: -16, 16: -8}),
    ),
    "x86_64: a cold part is not taken for a function": ("start: here: call *%rax; ud2", None),
    "x86_64: in a loop that probes the stack": (
        "start: lea -0x8000(%rsp),%r11; here: sub $0x1000,%rsp; orq $0,(%rsp); cmp %r11,%rsp;"
        "jne here; add $0x8000,%rsp; ret",
        None,
    ),
    "x86_64: an endless leaf": ("start: inc %rax; here: jmp start", (7, 8, {16: -8})),
    "i386: a callee that pops": (
        "struct: ret $4; start: sub $24,%esp; push %eax; call struct; back: add $24,%esp; ret",
        (4, 32, {8: -4}),
    ),
    "i386: reading the PC": (
        "start: push %ebx; here: call 1f; 1: pop %ebx; pop %ebx; ret",
        (4, 8, {3: -8, 8: -4}),
    ),
    "i386: a system call through the vDSO": (
        "start: push %ebx; call *%gs:0x10; back: pop %ebx; ret",
        (4, 8, {3: -8, 8: -4}),
    ),
    "i386: a realigned frame keeps SP in a slot": (
        "start: lea 4(%esp),%ecx; and $-16,%esp; push -4(%ecx); push %ebp; mov %esp,%ebp;"
        "push %ecx; push %eax; call *%eax; back: mov -4(%ebp),%ecx; leave; lea -4(%ecx),%esp; ret",
        (5, 8, {4: -12, 5: -8, 8: -4}),
    ),
    "arm64: before a shrink-wrapped prologue": (
        "start: here: cbz x0,1f; stp x29,x30,[sp,-16]!; blr x1; ldp x29,x30,[sp],16; 1: ret",
        (31, 0, {}),
    ),
    "arm64: paciasp starts the function after a noreturn call": (
        "before: stp x29,x30,[sp,-16]!; blr x1;"
        "start: here: paciasp; stp x29,x30,[sp,-32]!; 1: blr x1; b 1b",
        (31, 0, {}),
    ),
    "arm64: a large frame": (
        "start: mov x12,8208; sub sp,sp,x12; stp x19,x30,[sp]; blr x1; back: ldp x19,x30,[sp];"
        "mov x12,8208; add sp,sp,x12; ret",
        (31, 8208, {19: -8208, 30: -8200}),
    ),
    "arm64: a case that never returns": (
        "start: stp x19,x30,[sp,-32]!; br x0; 1: blr x1; back: b 1b",
        (31, 32, {19: -32, 30: -24}),
    ),
    "arm: a conditional epilogue": (
        "start: push {r4,lr}; sub sp,#8; here: cmp r0,#0; addeq sp,#8; popeq {r4,pc}; b here",
        (13, 16, {4: -8, 14: -4}),
    ),
    "arm: the frame depends on the flags inside a conditional epilogue": (
        "start: push {r4,lr}; sub sp,#8; 1: addeq sp,#8; here: popeq {r4,pc}; b 1b",
        None,
    ),
    "arm: a shared dispatch ends the function": (
        "start: push {r4,lr}; here: sub sp,#8; b 2f; 1: blx r1; add sp,#8; pop {r4,pc}; 2: bx r0;"
        "next: bx lr",
        (13, 8, {4: -8, 14: -4}),
    ),
    "arm: a jump into unrolled code": (
        "before: push {r4,lr}; bx r0; start: and r3,r2,#8; here: add pc,pc,r3; nop;"
        "ldr r3,[r1],#4; str r3,[r0],#4; bx lr",
        (13, 0, {}),
    ),
    "thumb: an epilogue in two IT blocks": (
        "start: push {r4,lr}; vpush {d8}; here: it eq; vpopeq {d8}; it eq; popeq {r4,pc}; b here",
        (13, 16, {4: -8, 14: -4}),
    ),
    "thumb: a literal that looks like a return": (
        "start: push {r4,lr}; ldr r0,back; bl start; back: .word 0xbdf0",
        (13, 8, {4: -8, 14: -4}),
    ),
    "thumb: a literal that looks like a prologue": (
        "ldr r0,1f; bx lr; 1: .word 0xb4b0; start: push {r3,lr}; 2: blx r0; back: b 2b",
        (13, 8, {14: -4}),
    ),
    "thumb: a variadic function that never returns": (
        "start: push {r1-r3}; push {lr}; 1: blx r0; back: b 1b",
        (13, 16, {14: -16}),
    ),
    "thumb: a table branch": (
        "start: push {r4,lr}; 1: cmp r0,#1; here: bhi 1b; tbb [pc,r0];"
        "2: .byte (3f-2b)/2,(4f-2b)/2; 3: b 1b; 4: pop {r4,pc}",
        (13, 8, {4: -8, 14: -4}),
    ),
    "thumb: alloca on one path only": (
        "start: push {r7,lr}; sub sp,#8; add r7,sp,#0; cbz r2,2f; cbz r0,1f; sub sp,sp,r0;"
        "1: blx r1; back: udf #0; 2: adds r7,#8; mov sp,r7; pop {r7,pc}",
        (7, 16, {7: -8, 14: -4}),
    ),
    "riscv64: ra is saved after the frame pointer is set": (
        "start: addi sp,sp,-16; sd s0,0(sp); addi s0,sp,16; here: sd ra,8(sp); sub sp,sp,a0;"
        "jalr a1; addi sp,s0,-16; ld ra,8(sp); ld s0,0(sp); addi sp,sp,16; ret",
        (8, 0, {8: -16}),
    ),
    "riscv64: millicode builds the frame": (
        "save: addi sp,sp,-16; j 2f; 2: sd s0,0(sp); sd ra,8(sp); jr t0;"
        "start: jal t0,save; 1: jalr a1; back: j 1b",
        (2, 16, {8: -16, 1: -8}),
    ),
    "riscv64: before millicode has built it": (
        "save: addi sp,sp,-16; sd ra,8(sp); jr t0; restore: ld ra,8(sp); addi sp,sp,16; ret;"
        "start: here: jal t0,save; jalr a1; j restore",
        (2, 0, {}),
    ),
    "riscv64: a constant that looks like a prologue": (
        "start: addi sp,sp,-16; sd ra,8(sp); jalr a1; lui t0,0xfffff; beqz a0,here;"
        "here: add a5,a5,t0; jr a5",
        (2, 16, {1: -8}),
    ),
    "riscv64: inside millicode": ("start: addi sp,sp,-16; here: sd ra,8(sp); jr t0", None),
    "riscv64: a tail call through a pointer": (
        "start: addi sp,sp,-16; sd ra,8(sp); jalr a1; ld ra,8(sp); addi sp,sp,16; here: jr a0",
        (2, 0, {}),
    ),
}


def assembled(cpu, source, folder):
    """The labels' addresses, and a reader."""
    path = assemble(f"{cpu.preamble}\n{source}", folder / "case.so", compiler=cpu.compiler)
    with path.open("rb") as file:
        elf = ELFFile(file)
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        return {each.name: each["st_value"] | cpu.thumb_bit for each in symbols}, reader(elf)


@pytest.mark.parametrize("name", CASES)
def test_case_with_and_without_a_known_function_start(name, tmp_path):
    cpu, (source, expected) = CPUS[name.partition(":")[0]], CASES[name]
    labels, read = assembled(cpu, source, tmp_path)
    for start in (labels["start"], None):
        analyzer = FrameAnalyzer(cpu.decoder(), read, lambda _, start=start: start)
        layout = analyzer.layout_at(labels.get("here") or labels["back"], "here" in labels)
        assert (layout and (layout.base, layout.size, dict(layout.saved))) == expected, start


@pytest.mark.parametrize("name", CPUS)
def test_noise_gives_no_impossible_frame(name):
    cpu, rng = CPUS[name], random.Random(name)
    noise = rng.randbytes(4096)
    analyzer = FrameAnalyzer(cpu.decoder(), lambda at, size: noise[at : at + size], lambda _: None)
    for address in (0, len(noise), *rng.sample(range(0, len(noise), 4), 40)):
        layout = analyzer.layout_at(address | cpu.thumb_bit, rng.random() < 0.5)
        assert layout is None or all(offset < 0 for _, offset in layout.saved)


def followed_instructions(analyzer):
    """Counts cache hits too, since every instruction that is followed passes this cache."""
    calls = analyzer.code.at.cache_info()
    return calls.hits + calls.misses


def test_crafted_code_gets_no_answer_and_costs_no_more_than_the_budget(tmp_path):
    """Every call leads to another long callee, and on i386 each must be analyzed."""
    source = """
    callees: .fill 4000, 1, 0x40; ret
    start: here:
    .set n, 0; .rept 3000; call callees + n; .set n, n + 1; .endr; ret
    """
    labels, read = assembled(CPUS["i386"], source, tmp_path)
    analyzer = FrameAnalyzer(CPUS["i386"].decoder(), read, lambda _: None)
    assert analyzer.layout_at(labels["here"], True) is None
    assert followed_instructions(analyzer) < 1.1 * STEPS_PER_QUERY
    assert analyzer.layout_at(labels["here"], True) is None, "a warm cache changes no answer"


def test_an_interpreters_loop_is_analyzed_once(tmp_path):
    handlers = "".join(
        f"add r0, #1; add r1, #1; in_{n}: blx r2; after_{n}: ldr r3, [r4]; mov pc, r3\n"
        for n in range(1000)
    )
    source = f"start: push {{r4,lr}}; sub sp,#24; mov pc, r0\n{handlers} end:"
    labels, read = assembled(CPUS["thumb"], source, tmp_path)
    bounds = range(labels["start"], labels["end"])
    analyzer = FrameAnalyzer(
        CPUS["thumb"].decoder(), read, lambda at: bounds.start if at in bounds else None
    )
    for n in range(0, 1000, 10):
        for label, is_interrupted in ((f"in_{n}", True), (f"after_{n}", False)):
            layout = analyzer.layout_at(labels[label], is_interrupted)
            assert (layout.base, layout.size, dict(layout.saved)) == (13, 32, {4: -8, 14: -4})
    assert followed_instructions(analyzer) < 3 * 5000


def test_thumb_branches_agree_with_capstone():
    rng = random.Random(0)
    theirs = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB)
    branch = re.compile(r"(b|bl|blx|b(eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le))(\.w)? #(\w+)")
    seen = set()
    for _ in range(5000):
        address = rng.randrange(1 << 25, 1 << 26, 2)
        code = bytes([rng.getrandbits(8), rng.randrange(0xD0, 0xF8)]) + rng.randbytes(2)
        _, size, name, text = next(theirs.disasm_lite(code, address, 1), (0, 0, "", ""))
        expected, ours = branch.fullmatch(f"{name} {text}"), branch_at(address | 1, code)
        assert bool(ours) == bool(expected), code.hex()
        if ours:
            seen.add(name)
            assert ours.targets == (int(expected[4], 0) | (name != "blx"),)
            assert (ours.end, ours.flow.name) == (
                address + size | 1,
                "CALL" if name in ("bl", "blx") else "JUMP",
            )
            assert ours.bypass == (ours.end if expected[2] else None)
    assert seen >= {"b", "b.w", "bl", "blx", "beq", "beq.w"}


def stack_sizes(path):
    """From readelf: (address, the frame's size by SP, function start) wherever a frame grows."""
    rows, start, last_size = [], 0, 0
    for line in run("readelf", "-wN", "--debug-dump=frames-interp", path).splitlines():
        words = line.split()
        if "FDE" in words:
            start, last_size = int(words[-1][3:].partition(".")[0], 16), None
        elif len(words) > 1 and start and words[1].startswith(("sp+", "esp+", "rsp+")):
            size = int(words[1].partition("+")[2])
            if last_size is not None and size > last_size:
                rows.append((int(words[0], 16), size, start))
            last_size = size
    return rows


@pytest.mark.parametrize("name", ["x86_64", "i386", "arm64", "riscv64"])
def test_a_real_libc_agrees_with_its_tables(name):
    cpu = CPUS[name]
    path = system_library("libc.so.6", cpu.compiler)
    with path.open("rb") as file:
        read = reader(ELFFile(file))
    rows = stack_sizes(path)
    starts = sorted({start for _, _, start in rows})
    decoder = cpu.decoder()
    analyzer = FrameAnalyzer(decoder, read, lambda at: starts[bisect_right(starts, at) - 1])

    sample = random.Random(name).sample(rows, 100)
    answers = [(analyzer.layout_at(address, True), size) for address, size, _ in sample]
    by_sp = [
        (each.size, size) for each, size in answers if each and each.base == decoder.convention.sp
    ]
    assert len(by_sp) >= 95
    assert [found for found, _ in by_sp] == [size for _, size in by_sp]
