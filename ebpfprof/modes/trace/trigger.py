"""Probes on the functions that are traced: bpf/trace.c."""

import ctypes
import os
import time
from contextlib import closing, suppress
from functools import partial
from struct import Struct

from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.capture.targets import have_exited
from ebpfprof.capture.targets.command import LaunchedCommand
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics, Mapped
from ebpfprof.linux import bpf, procfs
from ebpfprof.modes.trace.unmatched import UnmatchedPatterns
from ebpfprof.syscalls import libc
from ebpfprof.uprobes.attaching.files import ProbedFiles, SpecTable
from ebpfprof.uprobes.attaching.links import TooManyProbesError, UprobeLinks
from ebpfprof.uprobes.attaching.return_probes import SiteRequests
from ebpfprof.uprobes.planning.calls import FOR_SINGLE_PROBES, CallPlanner
from ebpfprof.uprobes.planning.functions import FileFunctions
from ebpfprof.uprobes.planning.sites import Probe, ProbePlan, probe_sites_of
from ebpfprof.uprobes.planning.trace_tables import LOSS_COUNTER_BYTES, LOSS_COUNTERS
from ebpfprof.uprobes.specs import ProbeAction, ProbeSpec
from ebpfprof.uprobes.trigger import UprobeTrigger

_COST = Struct("=QQ48x")  # hits, nanoseconds
_RETURN_SITES = 1 << 15
_REQUESTS_BYTES = 256 << 10


class TraceTrigger(UprobeTrigger):
    def __init__(self, context: TriggerContext, planner: CallPlanner) -> None:
        programs = context.programs
        programs.add_maps(
            {
                "losses": (bpf.ARRAY, 4, LOSS_COUNTER_BYTES, LOSS_COUNTERS, bpf.MMAPABLE),
                "return_sites": (bpf.LRU_HASH, 16, 24, _RETURN_SITES),
                "site_requests": (bpf.RINGBUF, 0, 0, _REQUESTS_BYTES),
                "costs": (bpf.ARRAY, 4, _COST.size, programs.cpu_count, bpf.MMAPABLE),
            }
        )
        self._costs = programs.shared("costs", programs.cpu_count * _COST.size)
        self._tables = planner.tables
        self._tables.loss_counters = programs.shared("losses", LOSS_COUNTERS * LOSS_COUNTER_BYTES)
        self._misses = UnmatchedPatterns(planner, context.files)
        self._trap_ns: int | None = None
        super().__init__(context, self._misses, "trace")
        if not self._links.are_multiple:
            planner.limits = FOR_SINGLE_PROBES
        placer, cleanup = self._placer, context.cleanup
        self._misses.stalled = placer.gaps.stalled
        self._tables.watches = placer.returns.watches
        ring = cleanup.enter_context(
            closing(BpfRing(programs.maps["site_requests"], _REQUESTS_BYTES))
        )
        add = partial(placer.add_return_site, planner.return_probe)
        self._requests = SiteRequests(ring, add, placer.returns.remove)
        cleanup.callback(self._requests.close)

    def add(self, pid: int) -> None:
        self._misses.add(pid)
        super().add(pid)

    def prepare(self) -> None:
        super().prepare()
        target = self._context.target
        if isinstance(target, LaunchedCommand):
            self._misses.add(target.pid)
        elif have_exited(target.pidfds):  # or its functions would seem not to exist
            raise ProfilerError("the target has already exited: give the pid of a running one")
        self._misses.check_start(may_be_joined=not target.pidfds)
        self._trap_ns = trap_cost(self._links, self._recipes)

    def start(self) -> None:
        self._requests.start()
        super().start()

    def refresh(self) -> None:
        self._requests.check()
        super().refresh()

    def pause(self, now: int) -> None:
        self._tables.pauses.append(now)
        super().pause(now)

    def _wake(self, now: int) -> None:
        self._tables.resumptions.append(now)

    def diagnostics(self) -> Diagnostics:
        self._requests.stop()
        lines, figures = super().diagnostics()
        self._tables.loss_counters = self._tables.loss_counters[:]  # the map is about to go
        by_cpu = list(
            _COST.iter_unpack(self._costs[: self._context.programs.cpu_count * _COST.size])
        )
        hits, in_bpf = map(sum, zip(*by_cpu, strict=True))
        total = in_bpf + hits * (self._trap_ns or 0)
        cost = {"hits": hits, "bpf_ns": in_bpf, "trap_ns": self._trap_ns, "total_ns": total}
        if hits:
            said = (
                f"The probes cost the target {'about' if self._trap_ns else 'over'} "
                f"{total / 1e6:,.1f} ms, which the times include: "
                f"{total / hits / 1e3:.1f} us for each of {hits:,} hits."
            )
            lines = [said, *lines]
        misses = [f"Warning: {miss}." for miss in self._misses.explanations()]
        return Diagnostics([*lines, *misses], {**figures, "probe_cost": cost})


def make(context: TriggerContext) -> Trigger:
    assert context.planner is not None
    return TraceTrigger(context, context.planner)


_FUNCTION = "labs"  # it runs straight from its entry to one return
_ROUNDS, _CALLS = 5, 20


class _Planner:
    def plan(self, functions: FileFunctions, refusal: str) -> ProbePlan:
        for function in functions.named([_FUNCTION]).get(_FUNCTION, []):
            sites = probe_sites_of(function, functions)
            if len(sites.exits) == 1:
                probe = Probe(0, ProbeSpec(ProbeAction.REPORT))
                return ProbePlan({sites.exits[0].address: probe, sites.entry: probe})
        return ProbePlan({})


def trap_cost(links: UprobeLinks, recipes: SpecTable) -> int | None:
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
