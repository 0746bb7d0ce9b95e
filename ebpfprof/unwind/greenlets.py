"""Recognizes the root frame of a Python greenlet.

A greenlet starts on the stack of the code that first switches to it. The frames above its root
belong to other greenlets, and change while it is suspended.
"""

import re

from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.plt import plt_section_at, plt_target


def is_module(path: str) -> bool:
    return re.search(r"/_?greenlet\.([-\w]+\.)?so$", path) is not None


def runs_greenlet(arch: Arch, module: Elf, callee: int) -> bool:
    """The module calls PyObject_Call only to run a greenlet. This test needs no symbol table."""
    try:
        plt = plt_section_at(module, callee)
        stub = arch.plt_stub(module.read_at, plt.address, callee) if plt else None
        target = plt_target(module, stub) if stub else None
    except BadFileError:
        return False
    return target is not None and target.name == "PyObject_Call"
