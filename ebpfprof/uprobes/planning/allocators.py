"""Plans the probes of the mode `heap`, on the functions that allocate and free memory."""

import os
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch
from ebpfprof.uprobes.planning.functions import ElfFunction, FileFunctions
from ebpfprof.uprobes.planning.sites import (
    ExitKind,
    FunctionExit,
    ProbeSites,
    exits_by_flow,
    probe_sites_of,
    unwinder_entries,
)
from ebpfprof.uprobes.specs import (
    ALLOCATING,
    FetchArg,
    Probe,
    ProbeAction,
    ProbePlan,
    ProbeSpec,
    argument,
    constant,
    return_address,
)

_MAX_EXITS = 256
# Their new and delete only call malloc and free. Skipping them saves a third of the cost.
_WRAPPING_LIBRARIES = ("libstdc++.so", "libc++.so", "libc++abi.so")
_LOADERS = ("ld-linux", "ld-2.", "ld.so")  # glibc's; its allocator is used only at start-up
_PREFIXES = ("je_", "_rjem_")  # of a jemalloc that is built into a program
_RETURNING_THEIR_ARGUMENT = ("memset", "memcpy", "memmove")

_ALIGNED, _NOTHROW = "St11align_val_t", "RKSt9nothrow_t"
_VARIANTS = ("", _ALIGNED, _NOTHROW, _ALIGNED + _NOTHROW)
_NEW = [f"_Zn{kind}{size}{rest}" for kind in "wa" for size in "mj" for rest in _VARIANTS]
_DELETE = [
    f"_Zd{kind}Pv{size}{rest}" for kind in "la" for size in ("", "m", "j") for rest in _VARIANTS
]
_MAPPERS = ("mmap", "mmap64", "mremap")
_RELEASERS = ("free", "cfree", "free_sized", "free_aligned_sized", "dallocx", "sdallocx", *_DELETE)


class _ArgumentPositions(NamedTuple):
    size: int
    items: int | None = None
    old_block: int | None = None
    result_address: int | None = None


_ALLOCATORS = {
    **dict.fromkeys(("malloc", "valloc", "pvalloc", "mallocx", *_NEW), _ArgumentPositions(size=0)),
    **dict.fromkeys(("memalign", "aligned_alloc"), _ArgumentPositions(size=1)),
    **dict.fromkeys(("realloc", "rallocx"), _ArgumentPositions(size=1, old_block=0)),
    "calloc": _ArgumentPositions(size=1, items=0),
    "reallocarray": _ArgumentPositions(size=2, items=1, old_block=0),
    "posix_memalign": _ArgumentPositions(size=2, result_address=0),
}
_NAMES = {name: name for name in (*_MAPPERS, "munmap")} | {
    prefix + name: name
    for name in (*_ALLOCATORS, *_RELEASERS)
    for prefix in ("", *(() if name.startswith("_Z") else _PREFIXES))
}


class AllocatorPlanner:
    def __init__(self) -> None:
        self.probed: list[str] = []  # the files that have allocators
        self.shortfalls: dict[str, str] = {}  # by function, why it lacks some or all probes
        self.refusal = ""  # why the first allocator without any probe has none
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
        if any(probe.spec.action in ALLOCATING for probe in file.entries.values()):
            self.probed.append(functions.path)
        abandon = Probe(0, ProbeSpec(ProbeAction.ABANDON))
        others = {entry: abandon for _, entry in unwinder_entries(functions)}
        entries = dict(sorted(file.entries.items(), key=lambda entry: _attach_order(entry[1].spec)))
        return ProbePlan(others | file.exits | entries, is_auxiliary=not entries)


def _attach_order(spec: ProbeSpec) -> tuple[bool, bool]:
    """Probes may be attached one by one. Frees come first, or blocks would look like leaks."""
    return spec.action in ALLOCATING, not spec.may_release_memory()


class _FilePlan:
    def __init__(self, functions: FileFunctions, numbers: "count[int]") -> None:
        self.entries: dict[int, Probe] = {}
        self.exits: dict[int, Probe] = {}
        self._functions = functions
        self._arch = functions.code.arch
        self._numbers = numbers

    def add(self, symbol: str, sites: ProbeSites) -> str:
        """Adds a function's probes. Returns why its result cannot be read, if that is needed."""
        arch, entry_only = self._arch, ""
        if sites.entry in self.entries:
            return entry_only
        if symbol == "munmap":
            spec = ProbeSpec(ProbeAction.UNMAP, (argument(arch, 0), argument(arch, 1)))
        elif symbol in _RELEASERS:
            spec = ProbeSpec(ProbeAction.FREE, (argument(arch, 0),))
        else:
            exits = None if sites.entry_only else self._exits_of(sites)
            if exits is None or sites.entry in exits:
                entry_only = sites.entry_only or "one of its tail calls cannot be followed"
            else:
                self.exits |= exits
            if entry_only and symbol in _MAPPERS:
                return entry_only  # failed calls would count, and those are large
            spec = _entry_spec(arch, symbol, has_exit_probes=not entry_only)
        self.entries[sites.entry] = Probe(next(self._numbers), spec)
        return entry_only

    def _exits_of(self, sites: ProbeSites) -> dict[int, Probe] | None:
        """Probes for all exits, following tail calls. None if any of them cannot be probed."""
        probes: dict[int, Probe] = {}
        waiting, seen = list(sites.exits), set()
        while waiting:
            exit_ = waiting.pop()
            if exit_ in seen or exit_.kind is ExitKind.LOOP or exit_.target_name in _ALLOCATORS:
                continue
            seen.add(exit_)
            callee = self._callee(exit_)
            names = {exit_.target_name, *(callee.aliases if callee else ())}
            # calloc ends in a jump to memset
            returns_argument = not names.isdisjoint(_RETURNING_THEIR_ARGUMENT)
            is_followed = not returns_argument and len(seen) <= _MAX_EXITS
            callee_exits = self._callee_exits(exit_, callee) if is_followed else None
            if callee_exits is not None:
                waiting += callee_exits
            elif exit_.condition >= 0:
                return None
            else:
                probes[exit_.address] = Probe(0, _exit_spec(self._arch, exit_, returns_argument))
        return probes

    def _callee(self, exit_: FunctionExit) -> ElfFunction | None:
        if exit_.target:
            return self._functions.covering(exit_.target)
        # A library calls its own exported functions through its PLT.
        name = exit_.target_name
        own = self._functions.named([name]).get(name, []) if name else []
        return own[0] if len(own) == 1 else None

    def _callee_exits(
        self, exit_: FunctionExit, callee: ElfFunction | None
    ) -> Sequence[FunctionExit] | None:
        if callee is None:
            return exits_by_flow(exit_.target, self._functions) if exit_.target else None
        sites = probe_sites_of(callee, self._functions)
        return sites.exits if sites.is_certain else None


def _entry_spec(arch: Arch, symbol: str, has_exit_probes: bool) -> ProbeSpec:
    """The fetch arguments are in the order of bpf/probe_specs.h."""

    def argument_or(position: int | None, otherwise: int = 0) -> FetchArg:
        return constant(otherwise) if position is None else argument(arch, position)

    none, one, anything = constant(0), constant(1), constant(-1)
    action = ProbeAction.MAP_MEMORY
    if symbol == "mremap":  # the kind of mapping is unknown, and is rarely a file
        old_address, old_size, length = (argument(arch, position) for position in range(3))
        values = [length, one, old_address, old_size, anything, anything, none]
    elif symbol in _MAPPERS:
        address, length, protection, flags = (argument(arch, position) for position in range(4))
        values = [length, one, none, none, protection, flags, address]
    else:
        action = ProbeAction.ALLOCATE if has_exit_probes else ProbeAction.ALLOCATE_ENTRY_ONLY
        size, items, *pointers = _ALLOCATORS[symbol]
        values = [argument_or(size), argument_or(items, 1), *map(argument_or, pointers)]
    return ProbeSpec(action, (return_address(arch), *values))


def _exit_spec(arch: Arch, exit_: FunctionExit, returns_its_argument: bool) -> ProbeSpec:
    if exit_.kind is ExitKind.RETURN:
        return ProbeSpec(ProbeAction.RETURN, (FetchArg(arch.calling.result),), exit_.sp_offset)
    if returns_its_argument:
        return ProbeSpec(ProbeAction.RETURN, (argument(arch, 0),), exit_.sp_offset)
    return ProbeSpec(ProbeAction.UNKNOWN_TAIL_CALL, (), exit_.sp_offset)
