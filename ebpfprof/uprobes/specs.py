"""What a probe does and reads, and the probe events that it sends (bpf/probe_specs.h)."""

from collections.abc import Mapping
from enum import IntEnum
from struct import Struct
from types import MappingProxyType
from typing import Final, NamedTuple

from ebpfprof.arch.descriptor import Arch

MAX_FETCH_ARGS: Final = 12
MAX_STRING_BYTES: Final = 256

EVENT_HIT: Final = 1
EVENT_HIT_WITH_STACK: Final = 2
EVENT_STRING: Final = 3
EVENT_ALLOC: Final = 4
EVENT_ALLOC_RETURN: Final = 5
EVENT_ALLOC_ABANDONED: Final = 6
EVENT_FREE: Final = 7
EVENT_REALLOC: Final = 8
EVENT_UNMAP: Final = 9
EVENT_FREES_MISSED: Final = 10

ALLOC_WITH_STACK: Final = 1
ALLOC_IS_MAPPING: Final = 2
ALLOC_RESIZES_OLDER: Final = 4

_HEAD: Final = Struct("=BBBx")
_FETCH_ARG: Final = Struct("=HHBBBxi")
_NO_REGISTER: Final = 0xFFFF
_OLD_BLOCK: Final = 3

SPEC_BYTES: Final = _HEAD.size + (1 + MAX_FETCH_ARGS) * _FETCH_ARG.size
SPEC_STRIDE: Final = SPEC_BYTES + 7 & ~7  # the kernel aligns the values of an array


class ProbeAction(IntEnum):
    REPORT = 0
    REPORT_WITH_STACK = 1
    ALLOCATE = 2
    ALLOCATE_ENTRY_ONLY = 3
    MAP_MEMORY = 4
    RETURN = 5
    UNKNOWN_TAIL_CALL = 6
    ABANDON = 7
    FREE = 8
    UNMAP = 9
    REPORT_WITH_CALLER = 10
    REPORT_RETURN = 11


ALLOCATING: Final = (ProbeAction.ALLOCATE, ProbeAction.ALLOCATE_ENTRY_ONLY, ProbeAction.MAP_MEMORY)


class FetchArg(NamedTuple):
    """A value that a probe reads: base + scaled * scale + displacement, or the word there.

    Registers are DWARF numbers, and -1 is none.
    """

    base: int = -1
    scaled: int = -1
    scale: int = 1
    displacement: int = 0
    is_memory: bool = False
    is_string: bool = False  # the string that it points to is sent too


def constant(number: int) -> FetchArg:
    return FetchArg(displacement=number)


def argument(arch: Arch, position: int) -> FetchArg:
    """An integer argument of a C function, at its entry."""
    calling = arch.calling
    if position < len(calling.arguments):
        return FetchArg(calling.arguments[position])
    offset = calling.stack_arguments_at + (position - len(calling.arguments)) * arch.word_size
    return FetchArg(arch.sp, displacement=offset, is_memory=True)


def return_address(arch: Arch) -> FetchArg:
    """The return address, at a function's entry."""
    is_pushed = arch.return_register == arch.pc
    return FetchArg(arch.sp, is_memory=True) if is_pushed else FetchArg(arch.return_register)


class ProbeSpec(NamedTuple):
    action: ProbeAction
    fetch_args: tuple[FetchArg, ...] = ()
    sp_offset: int = 0  # from SP at the probe to SP at the function's entry

    def may_release_memory(self) -> bool:
        if self.action in (ProbeAction.ALLOCATE, ProbeAction.ALLOCATE_ENTRY_ONLY):
            return self.fetch_args[_OLD_BLOCK] != constant(0)
        return self.action in (
            ProbeAction.FREE,
            ProbeAction.UNMAP,
            ProbeAction.MAP_MEMORY,
        )  # with MAP_FIXED

    def encode(self, arch: Arch, host: Arch) -> bytes:
        saved = dict(host.kernel.saved_registers)[arch.elf_machine]

        def offset_of(register: int) -> int:
            return _NO_REGISTER if register < 0 else saved.index(register) * host.word_size

        fetch_args = [
            _FETCH_ARG.pack(
                offset_of(v.base),
                offset_of(v.scaled),
                v.scale,
                v.is_memory,
                v.is_string,
                v.displacement,
            )
            for v in (FetchArg(arch.sp, displacement=self.sp_offset), *self.fetch_args)
        ]
        head = _HEAD.pack(self.action, arch.word_size, len(self.fetch_args))
        return b"".join([head, *fetch_args]).ljust(SPEC_BYTES, b"\0")


class Probe(NamedTuple):
    number: int  # which its hits report
    spec: ProbeSpec


class ProbePlan(NamedTuple):
    """The probes of one file, by link address, in the order in which to attach them."""

    probes: dict[int, Probe]  # entries come last, so that no call is entered without its exits
    is_auxiliary: bool = False  # needed only in a process that has other probes
    returns: Mapping[int, Probe] = MappingProxyType({})  # on return sites, until hit too often
