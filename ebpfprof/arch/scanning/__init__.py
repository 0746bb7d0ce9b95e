"""Finds where instructions start, which of them transfer control, and which Linux can probe.

Only a few bits of each instruction matter, so capstone is not used. These modules are many times
faster, and know the lengths of instructions that are newer than it.
"""

from functools import cache
from importlib import import_module

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.scanning.scanner import InstructionScanner


@cache
def scanner_for(arch: Arch) -> InstructionScanner:
    module = import_module(f"{__name__}.{arch.decoder_module}")
    scanner: InstructionScanner = module.Scanner(arch.word_size)
    return scanner
