"""One descriptor per CPU. Nothing outside this package asks which CPU it is."""

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.x86_64 import X86_64

ARCHES: tuple[Arch, ...] = (X86_64,)
BY_ELF_MACHINE = {arch.elf_machine: arch for arch in ARCHES}
BY_UNAME = {uname: arch for arch in ARCHES for uname in arch.unames}
