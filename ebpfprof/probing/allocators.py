"""Where the heap's probes go."""

import os
from itertools import count
from typing import NamedTuple

from ebpfprof.arch.descriptor import Arch
from ebpfprof.probing.functions import Function, Functions
from ebpfprof.probing.plans import Continuations, Plan, Probe, unwinders
from ebpfprof.probing.recipes import Action, Recipe, Value, argument, constant, return_address
from ebpfprof.probing.sites import Exit, ExitKind

_MAX_TAIL_CALLEES = 32
# Their new and delete only call malloc and free, and a hit less is a third of the cost.
_WRAPPING_LIBRARIES = ("libstdc++.so", "libc++.so", "libc++abi.so")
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
_NAMES = (*_ALLOCATORS, *_MAPPERS, *_RELEASERS, "munmap")


class AllocatorPlanner:
    def __init__(self) -> None:
        self.probed: list[str] = []  # the files that have allocators
        self.shortfalls: dict[str, str] = {}  # by function, why it lacks some probes or all
        self.refusal = ""  # the latest reason for an allocator to have no probe at all
        self._numbers = count()

    def plan(self, functions: Functions, refusal: str) -> Plan:
        name = os.path.basename(functions.path)
        found = {} if name.startswith(_WRAPPING_LIBRARIES) else functions.named(_NAMES)
        if refusal:
            self.refusal = f"{name}: {refusal}" if found else self.refusal
            return Plan({})
        file = _FilePlan(functions, self._numbers)
        for symbol, versions in found.items():
            for function in versions:
                file.add(symbol, function)
                sites = file.continuations.sites_of(function)
                if reason := sites.refusal or (sites.doubt if symbol in _ALLOCATORS else ""):
                    self.shortfalls[f"{function.name} ({name})"] = reason
                if sites.refusal:
                    self.refusal = f"{function.name} in {name}: {sites.refusal}"
        if file.entries:
            self.probed.append(functions.path)
        abandon = Probe(0, Recipe(Action.ABANDON))
        others = {entry: abandon for _, entry in unwinders(functions)}
        return Plan(others | file.exits | file.entries, is_auxiliary=not file.entries)


class _FilePlan:
    def __init__(self, functions: Functions, numbers: "count[int]") -> None:
        self.continuations = Continuations(functions, _MAX_TAIL_CALLEES)
        self.entries: dict[int, Probe] = {}
        self.exits: dict[int, Probe] = {}
        self._functions = functions
        self._arch = functions.code.arch
        self._numbers = numbers

    def add(self, symbol: str, function: Function) -> None:
        sites, arch = self.continuations.sites_of(function), self._arch
        if sites.refusal or sites.entry in self.entries:
            return
        if symbol == "munmap":
            recipe = Recipe(Action.UNMAP, (argument(arch, 0), argument(arch, 1)))
        elif symbol in _RELEASERS:
            recipe = Recipe(Action.FREE, (argument(arch, 0),))
        else:
            exits = None if sites.doubt else self._exits_of(function, set())
            is_seen = exits is not None and sites.entry not in exits
            if symbol in _MAPPERS and not is_seen:
                return  # without its result, it could never be told from a failure
            self.exits |= exits if exits and is_seen else {}
            recipe = _entry_recipe(arch, symbol, is_seen)
        self.entries[sites.entry] = Probe(next(self._numbers), recipe)

    def _exits_of(self, function: Function, seen: set[int]) -> dict[int, Probe] | None:
        """Wherever a call of it ends. None if some such place can have no probe."""
        probes: dict[int, Probe] = {}
        reached = self.continuations.reached_from(function)
        unseen = [each for start, each in reached.items() if start not in seen]
        seen.update(reached)
        for exit_ in (e for each in unseen for e in self.continuations.sites_of(each).exits):
            goes_on = exit_.target in reached or exit_.target_name in _ALLOCATORS
            if exit_.kind is ExitKind.LOOP or goes_on:
                continue
            if callee := self._behind_plt(exit_, seen):
                if (further := self._exits_of(callee, seen)) is None:
                    return None
                probes |= further
            elif exit_.condition >= 0:
                return None
            else:
                probes[exit_.address] = Probe(0, _exit_recipe(self._arch, exit_))
        return probes

    def _behind_plt(self, exit_: Exit, seen: set[int]) -> Function | None:
        """A library calls its own exported functions that way."""
        name = exit_.target_name
        if not name or name in _RETURNING_THEIR_ARGUMENT or len(seen) > _MAX_TAIL_CALLEES:
            return None
        own = self._functions.named([name]).get(name, [])
        return own[0] if len(own) == 1 and self.continuations.is_certain(own[0]) else None


def _entry_recipe(arch: Arch, symbol: str, is_seen: bool) -> Recipe:
    """The operands are in the order of bpf/recipes.h."""

    def given(position: int | None, otherwise: int = 0) -> Value:
        return constant(otherwise) if position is None else argument(arch, position)

    caller, none, one = return_address(arch), constant(0), constant(1)
    if symbol == "mremap":  # it does not say what it moves, which is hardly ever a file
        anything = constant(-1)
        operands = (caller, given(2), one, given(0), given(1), anything, anything)
        return Recipe(Action.MAP_MEMORY, operands)
    if symbol in _MAPPERS:
        return Recipe(Action.MAP_MEMORY, (caller, given(1), one, none, none, given(2), given(3)))
    size, items, old_block, result_address = _ALLOCATORS[symbol]
    return Recipe(
        Action.ALLOCATE if is_seen else Action.ALLOCATE_UNSEEN,
        (caller, given(size), given(items, 1), given(old_block), given(result_address)),
    )


def _exit_recipe(arch: Arch, exit_: Exit) -> Recipe:
    if exit_.kind is ExitKind.RETURN:
        return Recipe(Action.RETURN, (Value(arch.calling.result),), exit_.sp_offset)
    if exit_.target_name in _RETURNING_THEIR_ARGUMENT:  # as calloc ends
        return Recipe(Action.RETURN, (argument(arch, 0),), exit_.sp_offset)
    return Recipe(Action.DETOUR, (), exit_.sp_offset)
