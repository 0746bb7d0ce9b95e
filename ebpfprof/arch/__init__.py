"""One descriptor per CPU. Nothing outside this package asks which CPU it is."""

from ebpfprof.arch.arm import ARM
from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.i386 import I386
from ebpfprof.arch.riscv64 import RISCV64
from ebpfprof.arch.x86_64 import X86_64

ARCHES: tuple[Arch, ...] = (X86_64, I386, ARM64, ARM, RISCV64)
BY_ELF_MACHINE = {arch.elf_machine: arch for arch in ARCHES}
BY_UNAME = {uname: arch for arch in ARCHES for uname in arch.unames}
