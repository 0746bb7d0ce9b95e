"""Finds the offsets that differ between builds of Perl. A test compares them with the headers."""

from struct import pack
from typing import NamedTuple

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.instructions import decoder_for
from ebpfprof.arch.instructions.effects import Assign, Load
from ebpfprof.binary.elf import Elf
from ebpfprof.binary.symbols import find_symbols

RUN_LOOPS = ("Perl_runops_standard", "Perl_runops_debug")

_OLDEST = 28
_MAX_INSTRUCTIONS = 32
_STASH_BODY_BYTES = 32


class PerlLayout(NamedTuple):
    """As `struct perl_layout` in bpf/perl.h."""

    first_interpreter: int
    statement: int
    stack_info: int
    context_bytes: int
    stash_aux: int

    def for_bpf(self) -> bytes:
        return pack("=5Q", *self)


def version_of(elf: Elf) -> int:
    """The 36 of 5.36, or 0."""
    found = find_symbols(elf, ["PL_version"]).get("PL_version")
    return int.from_bytes(elf.read_at(found[0], 1), "little") if found else 0


def find_layout(elf: Elf) -> PerlLayout | None:
    version = version_of(elf)
    if elf.word_size != 8 or version < _OLDEST:
        return None
    names = ("PL_curinterp", "PL_curcop", "PL_curstackinfo", "Perl_cxinc")
    at = {name: address for name, (address, _) in find_symbols(elf, names).items()}
    sizes = 104 if version >= 32 else 96, _STASH_BODY_BYTES if version >= 36 else 0
    if "PL_curcop" in at and "PL_curstackinfo" in at:
        return PerlLayout(0, at["PL_curcop"], at["PL_curstackinfo"], *sizes)
    # This function grows the context stack, so it starts by loading PL_curstackinfo.
    stack_info = _first_field_read(elf, at["Perl_cxinc"]) if "Perl_cxinc" in at else 0
    if stack_info < 16 or "PL_curinterp" not in at:
        return None
    return PerlLayout(at["PL_curinterp"], stack_info - 16, stack_info, *sizes)


def _first_field_read(elf: Elf, address: int) -> int:
    """The offset of the first word that a function loads through its first argument, or 0."""
    arch = BY_ELF_MACHINE.get(elf.machine)
    decoder = decoder_for(arch) if arch else None
    if arch is None or decoder is None:
        return 0
    holders = {arch.calling.arguments[0]}
    for _ in range(_MAX_INSTRUCTIONS):
        if (instruction := decoder.decode(elf.read_at, address)) is None:
            break
        for effect in instruction.effects:
            if isinstance(effect, Load) and effect.base in holders:
                return effect.offset
            if isinstance(effect, Assign) and effect.source in holders and not effect.offset:
                holders.add(effect.target)
        address = instruction.end
    return 0
