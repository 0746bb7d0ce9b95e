"""One descriptor for each CPU architecture. No code outside this package tests which CPU it is.

`descriptor` has the fields and the checklist for a port. `instructions` decodes what instructions
do to a frame, and `scanning` finds where the kernel can probe.
"""

import os
import struct
from importlib import import_module

from ebpfprof.arch.descriptor import Arch
from ebpfprof.errors import ProfilerError

# Each is a module here, which defines its descriptor under the same name in capitals.
_NAMES = ("x86_64", "i386", "arm64", "arm", "riscv64")

ARCHES: tuple[Arch, ...] = tuple(
    getattr(import_module(f"{__name__}.{name}"), name.upper()) for name in _NAMES
)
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
