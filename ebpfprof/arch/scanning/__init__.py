"""Where instructions begin, which of them transfer control, and which the kernel can probe.

That takes a few bits of each instruction, so these modules do without capstone: they are
many times faster, and also know the length of instructions that are newer than it.
"""

from functools import cache
from importlib import import_module

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.scanning.scanner import InstructionScanner


@cache
def scanner_for(arch: Arch) -> InstructionScanner:
    module = import_module(f"{__name__}.{arch.decoder_module}")
    scanner: InstructionScanner = module.scanner(arch.word_size)
    return scanner
