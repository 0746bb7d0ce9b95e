"""What the oracle knows about each CPU. None of it comes from ebpfprof."""

from collections.abc import Callable
from struct import pack
from typing import NamedTuple

import capstone
import unicorn
from unicorn import arm64_const, arm_const, riscv_const, x86_const

GDT = 0x1000
THUMB_STATE = 1 << 5  # in cpsr


class Cpu(NamedTuple):
    name: str
    triple: str
    elf_machine: int
    word: int
    emulator: tuple[int, int, int | None]  # unicorn's architecture, mode and model
    decoder: tuple[int, int]  # capstone's architecture and mode
    call: str  # matches the start of a call's text
    registers: list[int]  # unicorn's numbers, in the order of a sample's registers
    sp: int  # indexes in that order
    pc: int
    syscall_number: int
    syscall_arguments: list[int]
    syscall_result: int
    syscalls: dict[int, str]
    power_on: Callable[[unicorn.Uc], None]
    libc_has_tables: bool  # Debian builds arm's and riscv64's mostly without
    hwcap: int = 0


def _named(module, prefix, names):
    return [getattr(module, f"UC_{prefix}_REG_{name}") for name in names.upper().split()]


def _numbered(letter, count):
    return " ".join(f"{letter}{number}" for number in range(count))


def segment_descriptor(base, privilege):
    """x86: 4 GiB of writable data."""
    access = 0x93 | privilege << 5
    return pack("<HHBBBB", 0xFFFF, base & 0xFFFF, base >> 16 & 0xFF, access, 0xCF, base >> 24)


def _power_on_i386(uc):
    # Loading %gs for TLS makes the emulator look at %ss too, which has to be 32 bits wide.
    uc.mem_map(GDT, 0x1000)
    uc.mem_write(GDT + 8, segment_descriptor(0, privilege=0))
    uc.reg_write(x86_const.UC_X86_REG_GDTR, (0, GDT, 0xFF, 0))
    uc.reg_write(x86_const.UC_X86_REG_SS, 8)
    _power_on_x87(uc)


def _power_on_x87(uc):
    uc.reg_write(x86_const.UC_X86_REG_FPCW, 0x37F)
    uc.reg_write(x86_const.UC_X86_REG_FPTAG, 0xFFFF)
    uc.reg_write(x86_const.UC_X86_REG_MXCSR, 0x1F80)


def _power_on_arm64(uc):
    """Turns on floating point, and pointer signing with Linux's 48-bit addresses."""
    for (op1, crn, crm, op2), bits in {
        (0, 1, 0, 2): 3 << 20,  # CPACR_EL1.FPEN
        (6, 1, 1, 0): 3 << 16 | 1 << 10 | 1,  # SCR_EL3: API, APK, RW, NS
        (4, 1, 1, 0): 3 << 40 | 1 << 31,  # HCR_EL2: API, APK, RW
        (0, 1, 0, 0): 1 << 31,  # SCTLR_EL1.EnIA
        (0, 2, 0, 2): 1 << 37 | 16 << 16 | 16,  # TCR_EL1: TBI0, T1SZ, T0SZ
        (0, 2, 1, 0): 0x0123_4567_89AB_CDEF,  # APIAKeyLo_EL1
    }.items():
        uc.cpr_write(3, op1, crn, crm, op2, uc.cpr_read(3, op1, crn, crm, op2) | bits)


def _power_on_arm(uc):
    uc.reg_write(arm_const.UC_ARM_REG_C1_C0_2, 0xF << 20)
    uc.reg_write(arm_const.UC_ARM_REG_FPEXC, 1 << 30)


def _power_on_riscv64(uc):
    uc.reg_write(riscv_const.UC_RISCV_REG_MSTATUS, 1 << 13)  # floating point


_X86_CALL = r"(\w+ )?call "
_GENERIC_SYSCALLS = {64: "write", 94: "exit_group", 214: "brk", 226: "mprotect"}

X86_64 = Cpu(
    name="x86_64",
    triple="x86_64-linux-gnu",
    elf_machine=62,
    word=8,
    emulator=(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64, None),
    decoder=(capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    call=_X86_CALL,
    registers=_named(
        x86_const, "X86", "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip"
    ),
    sp=7,
    pc=16,
    syscall_number=x86_const.UC_X86_REG_RAX,
    syscall_arguments=_named(x86_const, "X86", "rdi rsi rdx"),
    syscall_result=x86_const.UC_X86_REG_RAX,
    syscalls={1: "write", 10: "mprotect", 12: "brk", 158: "arch_prctl", 231: "exit_group"},
    power_on=_power_on_x87,
    libc_has_tables=True,
)
I386 = Cpu(
    name="i386",
    triple="i686-linux-gnu",
    elf_machine=3,
    word=4,
    emulator=(unicorn.UC_ARCH_X86, unicorn.UC_MODE_32, None),
    decoder=(capstone.CS_ARCH_X86, capstone.CS_MODE_32),
    call=_X86_CALL,
    registers=_named(x86_const, "X86", "eax ecx edx ebx esp ebp esi edi eip"),
    sp=4,
    pc=8,
    syscall_number=x86_const.UC_X86_REG_EAX,
    syscall_arguments=_named(x86_const, "X86", "ebx ecx edx"),
    syscall_result=x86_const.UC_X86_REG_EAX,
    syscalls={4: "write", 45: "brk", 125: "mprotect", 243: "set_thread_area", 252: "exit_group"},
    power_on=_power_on_i386,
    libc_has_tables=True,
)
ARM64 = Cpu(
    name="arm64",
    triple="aarch64-linux-gnu",
    elf_machine=183,
    word=8,
    emulator=(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, arm64_const.UC_CPU_ARM64_MAX),
    decoder=(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
    call=r"blr? ",
    registers=_named(arm64_const, "ARM64", _numbered("x", 31) + " sp pc"),
    sp=31,
    pc=32,
    syscall_number=arm64_const.UC_ARM64_REG_X8,
    syscall_arguments=_named(arm64_const, "ARM64", "x0 x1 x2"),
    syscall_result=arm64_const.UC_ARM64_REG_X0,
    syscalls=_GENERIC_SYSCALLS,
    power_on=_power_on_arm64,
    libc_has_tables=True,
)
ARM = Cpu(
    name="arm",
    triple="arm-linux-gnueabihf",
    elf_machine=40,
    word=4,
    emulator=(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_ARM, arm_const.UC_CPU_ARM_CORTEX_A15),
    decoder=(capstone.CS_ARCH_ARM, capstone.CS_MODE_ARM),
    call=r"blx?(eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)? ",
    registers=_named(arm_const, "ARM", _numbered("r", 16) + " cpsr"),
    sp=13,
    pc=15,
    syscall_number=arm_const.UC_ARM_REG_R7,
    syscall_arguments=_named(arm_const, "ARM", "r0 r1 r2"),
    syscall_result=arm_const.UC_ARM_REG_R0,
    syscalls={4: "write", 45: "brk", 125: "mprotect", 248: "exit_group", 0xF0005: "set_tls"},
    power_on=_power_on_arm,
    libc_has_tables=False,
    hwcap=1 << 15 | 1 << 12 | 1 << 6,  # TLS, NEON, VFP
)
RISCV64 = Cpu(
    name="riscv64",
    triple="riscv64-linux-gnu",
    elf_machine=243,
    word=8,
    emulator=(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV64, None),
    decoder=(capstone.CS_ARCH_RISCV, capstone.CS_MODE_RISCV64 | capstone.CS_MODE_RISCVC),
    call=r"(c\.)?jalr? (?!zero)",
    registers=_named(riscv_const, "RISCV", _numbered("x", 32) + " pc"),
    sp=2,
    pc=32,
    syscall_number=riscv_const.UC_RISCV_REG_A7,
    syscall_arguments=_named(riscv_const, "RISCV", "a0 a1 a2"),
    syscall_result=riscv_const.UC_RISCV_REG_A0,
    syscalls=_GENERIC_SYSCALLS,
    power_on=_power_on_riscv64,
    libc_has_tables=False,
)
