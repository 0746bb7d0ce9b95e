"""One descriptor per CPU. Nothing outside this package asks which CPU it is."""

import os
import struct

from ebpfprof.arch.arm import ARM
from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.i386 import I386
from ebpfprof.arch.riscv64 import RISCV64
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.errors import ProfilerError

ARCHES: tuple[Arch, ...] = (X86_64, I386, ARM64, ARM, RISCV64)
BY_ELF_MACHINE = {arch.elf_machine: arch for arch in ARCHES}
BY_UNAME = {uname: arch for arch in ARCHES for uname in arch.unames}


def host_arch() -> Arch:
    machine = os.uname().machine
    if machine not in BY_UNAME:
        raise ProfilerError(f"cannot record on {machine}: ebpfprof runs on {', '.join(BY_UNAME)}")
    arch = BY_UNAME[machine]
    if arch.word_size != struct.calcsize("P"):
        raise ProfilerError(f"this Python is not built for the kernel's {machine}: use one that is")
    return arch
