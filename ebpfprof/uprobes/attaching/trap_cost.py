"""What a hit costs before its program runs. No program can see that, so we try it on ourselves."""

import ctypes
import os
import time
from contextlib import closing, suppress

from ebpfprof.binary.debug_search import DebugSearch
from ebpfprof.capture.files import HostFiles
from ebpfprof.events import Mapped
from ebpfprof.linux import procfs
from ebpfprof.syscalls import libc
from ebpfprof.uprobes.attaching.files import ProbedFiles, RecipeBook
from ebpfprof.uprobes.attaching.links import Links, TooManyProbesError
from ebpfprof.uprobes.planning.functions import Functions
from ebpfprof.uprobes.planning.plans import Plan, Probe
from ebpfprof.uprobes.planning.recipes import Action, Recipe
from ebpfprof.uprobes.planning.sites import sites_of

_FUNCTION = "labs"  # it runs straight from its entry to one return
_ROUNDS, _CALLS = 5, 20


class _Planner:
    def plan(self, functions: Functions, refusal: str) -> Plan:
        for function in functions.named([_FUNCTION]).get(_FUNCTION, []):
            sites = sites_of(function, functions)
            if len(sites.exits) == 1:
                probe = Probe(0, Recipe(Action.REPORT))
                return Plan({sites.exits[0].address: probe, sites.entry: probe})
        return Plan({})


def trap_cost(links: Links, recipes: RecipeBook) -> int | None:
    """Nanoseconds, the mean of an entry and a return. None if our C library takes no probes."""
    pid, address = os.getpid(), ctypes.cast(libc[_FUNCTION], ctypes.c_void_p).value or 0
    mappings = [event for event in procfs.snapshot(pid, 0) if isinstance(event, Mapped)]
    with (
        closing(HostFiles()) as host_files,
        closing(ProbedFiles(_Planner(), recipes, DebugSearch())) as files,
        suppress(OSError, TooManyProbesError),
    ):
        for mapped in (each for each in mappings if each.start <= address < each.end):
            opened = host_files.open_mapped(mapped, pid)
            if opened and (file := files.take(opened, mapped.path)):
                without = _time_of_a_call()
                descriptors = links.attach(file.fd, pid, file.cookies)
                probed = _time_of_a_call()
                links.detach(descriptors)
                return max(probed - without, 0) // max(len(file.cookies), 1)
    return None


def _time_of_a_call() -> int:
    function, times = libc[_FUNCTION], []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        for _ in range(_CALLS):
            function(0)
        times.append(time.perf_counter_ns() - start)
    return min(times) // _CALLS
