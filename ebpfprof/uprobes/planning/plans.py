"""The probes that a file is to get, and the protocol of those who choose them."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

from ebpfprof.uprobes.planning.functions import Function, Functions
from ebpfprof.uprobes.planning.recipes import Recipe
from ebpfprof.uprobes.planning.sites import sites_of

# Frames are left through these without a return.
UNWINDERS = (
    "_Unwind_RaiseException",
    "longjmp",
    "_longjmp",
    "siglongjmp",
    "__longjmp_chk",
    "runtime.gopanic",
)


class Probe(NamedTuple):
    number: int
    recipe: Recipe


class Plan(NamedTuple):
    probes: dict[int, Probe]  # by link address. Entries come last, so that none lacks its exits.
    is_auxiliary: bool = False  # of use only in a process that has other probes
    returns: Mapping[int, Probe] = MappingProxyType({})  # on return sites, each while it is of use


class Planner(Protocol):
    def plan(self, functions: Functions, refusal: str) -> Plan:
        """`refusal` is why the kernel can probe nothing in this file, if so."""


def unwinders(functions: Functions) -> Iterator[tuple[Function, int]]:
    """Each with the address of its entry probe."""
    found = {f.start: f for named in functions.named(UNWINDERS).values() for f in named}
    for function in found.values():
        if not (sites := sites_of(function, functions)).refusal:
            yield function, sites.entry
