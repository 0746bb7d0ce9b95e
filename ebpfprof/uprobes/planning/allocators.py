"""Where the heap's probes go."""

import os
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions
from ebpfprof.uprobes.planning.sites import (
    Exit,
    ExitKind,
    Probe,
    ProbePlan,
    ProbeSites,
    exits_by_flow,
    probe_sites_of,
    unwinder_entries,
)
from ebpfprof.uprobes.specs import (
    ALLOCATING,
    FetchArg,
    ProbeAction,
    ProbeSpec,
    argument,
    constant,
    return_address,
)

_MAX_EXITS = 256
# Their new and delete only call malloc and free, and a hit less is a third of the cost.
_WRAPPING_LIBRARIES = ("libstdc++.so", "libc++.so", "libc++abi.so")
_LOADERS = ("ld-linux", "ld-2.", "ld.so")  # glibc's, whose allocator only serves its own start
_PREFIXES = ("je_", "_rjem_")  # of a jemalloc that is built into a program
_RETURNING_THEIR_ARGUMENT = ("memset", "memcpy", "memmove")


class _Signature(NamedTuple):
    """Which argument is what."""

    size: int
    items: int | None = None
    old_block: int | None = None
    result_address: int | None = None


_ALIGNED, _NOTHROW = "St11align_val_t", "RKSt9nothrow_t"
_VARIANTS = ("", _ALIGNED, _NOTHROW, _ALIGNED + _NOTHROW)
_NEW = [f"_Zn{kind}{size}{rest}" for kind in "wa" for size in "mj" for rest in _VARIANTS]
_DELETE = [
    f"_Zd{kind}Pv{size}{rest}" for kind in "la" for size in ("", "m", "j") for rest in _VARIANTS
]
_ALLOCATORS = {
    **dict.fromkeys(("malloc", "valloc", "pvalloc", "mallocx", *_NEW), _Signature(size=0)),
    **dict.fromkeys(("memalign", "aligned_alloc"), _Signature(size=1)),
    **dict.fromkeys(("realloc", "rallocx"), _Signature(size=1, old_block=0)),
    "calloc": _Signature(size=1, items=0),
    "reallocarray": _Signature(size=2, items=1, old_block=0),
    "posix_memalign": _Signature(size=2, result_address=0),
}
_MAPPERS = ("mmap", "mmap64", "mremap")
_RELEASERS = ("free", "cfree", "free_sized", "free_aligned_sized", "dallocx", "sdallocx", *_DELETE)
_NAMES = {name: name for name in (*_MAPPERS, "munmap")} | {
    prefix + name: name
    for name in (*_ALLOCATORS, *_RELEASERS)
    for prefix in ("", *(() if name.startswith("_Z") else _PREFIXES))
}


class AllocatorPlanner:
    def __init__(self) -> None:
        self.probed: list[str] = []  # the files that have allocators
        self.shortfalls: dict[str, str] = {}  # by function, why it lacks some probes or all
        self.refusal = ""  # the first reason for an allocator to have no probe at all
        self._numbers = count()

    def plan(self, functions: FileFunctions, refusal: str) -> ProbePlan:
        name = os.path.basename(functions.path)
        found = {} if name.startswith(_WRAPPING_LIBRARIES + _LOADERS) else functions.named(_NAMES)
        if refusal:
            self.refusal = self.refusal or (f"{name}: {refusal}" if found else "")
            return ProbePlan({})
        file = _FilePlan(functions, self._numbers)
        for symbol, versions in found.items():
            for function in versions:
                sites = probe_sites_of(function, functions)
                if reason := sites.refusal or file.add(_NAMES[symbol], sites):
                    self.shortfalls[f"{function.name} ({name})"] = reason
                if sites.refusal and not self.refusal:
                    self.refusal = f"{function.name} in {name}: {sites.refusal}"
        if any(probe.recipe.action in ALLOCATING for probe in file.entries.values()):
            self.probed.append(functions.path)
        abandon = Probe(0, ProbeSpec(ProbeAction.ABANDON))
        others = {entry: abandon for _, entry in unwinder_entries(functions)}
        entries = dict(sorted(file.entries.items(), key=lambda entry: _turn(entry[1].recipe)))
        return ProbePlan(others | file.exits | entries, is_auxiliary=not entries)


def _turn(recipe: ProbeSpec) -> tuple[bool, bool]:
    """Probes are set one by one. Those that see a block go come before those that see it come."""
    return recipe.action in ALLOCATING, not recipe.may_release_memory()


class _FilePlan:
    def __init__(self, functions: FileFunctions, numbers: "count[int]") -> None:
        self.entries: dict[int, Probe] = {}
        self.exits: dict[int, Probe] = {}
        self._functions = functions
        self._arch = functions.code.arch
        self._numbers = numbers

    def add(self, symbol: str, sites: ProbeSites) -> str:
        """Returns why its results cannot be seen, if they matter and cannot."""
        arch, doubt = self._arch, ""
        if sites.entry in self.entries:
            return doubt
        if symbol == "munmap":
            recipe = ProbeSpec(ProbeAction.UNMAP, (argument(arch, 0), argument(arch, 1)))
        elif symbol in _RELEASERS:
            recipe = ProbeSpec(ProbeAction.FREE, (argument(arch, 0),))
        else:
            exits = None if sites.doubt else self._exits_of(sites)
            if exits is None or sites.entry in exits:
                doubt = sites.doubt or "it jumps to where it cannot be followed"
            else:
                self.exits |= exits
            if doubt and symbol in _MAPPERS:
                return doubt  # its failures would count, and they are large
            recipe = _entry_recipe(arch, symbol, is_seen=not doubt)
        self.entries[sites.entry] = Probe(next(self._numbers), recipe)
        return doubt

    def _exits_of(self, sites: ProbeSites) -> dict[int, Probe] | None:
        """Wherever a call ends, tail calls followed. None if some such place can have no probe."""
        probes: dict[int, Probe] = {}
        waiting, seen = list(sites.exits), set()
        while waiting:
            exit_ = waiting.pop()
            if exit_ in seen or exit_.kind is ExitKind.LOOP or exit_.target_name in _ALLOCATORS:
                continue
            seen.add(exit_)
            callee = self._callee(exit_)
            names = {exit_.target_name, *(callee.aliases if callee else ())}
            is_filling = not names.isdisjoint(_RETURNING_THEIR_ARGUMENT)  # as calloc ends
            further = None if is_filling or len(seen) > _MAX_EXITS else self._beyond(exit_, callee)
            if further is not None:
                waiting += further
            elif exit_.condition >= 0:
                return None
            else:
                probes[exit_.address] = Probe(0, _exit_recipe(self._arch, exit_, is_filling))
        return probes

    def _callee(self, exit_: Exit) -> ElfFunction | None:
        if exit_.target:
            return self._functions.covering(exit_.target)
        # A library calls its own exported functions through its PLT.
        name = exit_.target_name
        own = self._functions.named([name]).get(name, []) if name else []
        return own[0] if len(own) == 1 else None

    def _beyond(self, exit_: Exit, callee: ElfFunction | None) -> Sequence[Exit] | None:
        if callee is None:
            return exits_by_flow(exit_.target, self._functions) if exit_.target else None
        sites = probe_sites_of(callee, self._functions)
        return sites.exits if sites.is_certain else None


def _entry_recipe(arch: Arch, symbol: str, is_seen: bool) -> ProbeSpec:
    """The operands are in the order of bpf/recipes.h."""

    def given(position: int | None, otherwise: int = 0) -> FetchArg:
        return constant(otherwise) if position is None else argument(arch, position)

    caller, none, one = return_address(arch), constant(0), constant(1)
    if symbol == "mremap":  # it does not say what it moves, which is hardly ever a file
        anything = constant(-1)
        operands = (caller, given(2), one, given(0), given(1), anything, anything, none)
        return ProbeSpec(ProbeAction.MAP_MEMORY, operands)
    if symbol in _MAPPERS:
        operands = (caller, given(1), one, none, none, given(2), given(3), given(0))
        return ProbeSpec(ProbeAction.MAP_MEMORY, operands)
    size, items, old_block, result_address = _ALLOCATORS[symbol]
    return ProbeSpec(
        ProbeAction.ALLOCATE if is_seen else ProbeAction.ALLOCATE_UNSEEN,
        (caller, given(size), given(items, 1), given(old_block), given(result_address)),
    )


def _exit_recipe(arch: Arch, exit_: Exit, returns_its_argument: bool) -> ProbeSpec:
    if exit_.kind is ExitKind.RETURN:
        return ProbeSpec(ProbeAction.RETURN, (FetchArg(arch.calling.result),), exit_.sp_offset)
    if returns_its_argument:
        return ProbeSpec(ProbeAction.RETURN, (argument(arch, 0),), exit_.sp_offset)
    return ProbeSpec(ProbeAction.DETOUR, (), exit_.sp_offset)
