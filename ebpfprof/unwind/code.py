"""The `code` method: rules for code that is known by its instructions."""

from typing import Final

from ebpfprof.arch.descriptor import Arch
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.plt import plt_section_at
from ebpfprof.unwind.rule import Rule, layout_rule

_METHOD: Final = "code"


def trampoline_rule(arch: Arch, elf: Elf, return_address: int) -> Rule | None:
    layout = arch.trampoline(elf.read_at, return_address)
    return layout_rule(_METHOD, layout, arch) if layout else None


def interrupted_rule(arch: Arch, elf: Elf, pc: int) -> Rule | None:
    """For stubs and for the edges of functions, where a frame pointer would skip the caller."""
    plt = plt_section_at(elf, pc)
    if plt:
        layout = arch.plt_frame(elf.read_at, plt.address, pc)
    else:
        layout = arch.interrupted_frame(elf.read_at, pc)
    return layout_rule(_METHOD, layout, arch) if layout else None
