"""Files to look for probe sites in."""

import os
from contextlib import contextmanager

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.tables import ElfTables
from ebpfprof.uprobes.planning.functions import FileFunctions

from support.tools import CROSS_GCC

COMPILERS = {"x86_64": "gcc", **CROSS_GCC}


@contextmanager
def functions_of(path, *debug_dirs):
    fd = os.open(path, os.O_RDONLY)
    try:
        yield FileFunctions(
            ElfTables(Elf(fd), DebugSearch([*map(str, debug_dirs)]), None), str(path)
        )
    finally:
        os.close(fd)


def binutil(cpu, name):
    return COMPILERS[cpu].replace("gcc", name)
