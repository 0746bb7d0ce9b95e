"""Probes on the functions that are traced: bpf/trace.c."""

from contextlib import closing
from functools import partial
from struct import Struct

from ebpfprof.capture.launch import Command
from ebpfprof.capture.ring import Ring
from ebpfprof.capture.targets import have_exited
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.linux import bpf
from ebpfprof.uprobes.attaching.misses import Misses
from ebpfprof.uprobes.attaching.returns import SiteRequests
from ebpfprof.uprobes.attaching.trap_cost import trap_cost
from ebpfprof.uprobes.planning.calls import FOR_SINGLE_PROBES, CallPlanner
from ebpfprof.uprobes.planning.points import LOSS_COUNTER_BYTES, LOSS_COUNTERS
from ebpfprof.uprobes.trigger import Probes

_COST = Struct("=QQ48x")  # hits, nanoseconds
_RETURN_SITES = 1 << 15
_REQUESTS_BYTES = 256 << 10


class Calls(Probes):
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
        self._misses = Misses(planner, context.files)
        self._trap_ns: int | None = None
        super().__init__(context, self._misses, "trace")
        if not self._links.are_multiple:
            planner.limits = FOR_SINGLE_PROBES
        placer, cleanup = self._placer, context.cleanup
        self._misses.stalled = placer.gaps.stalled
        self._tables.watches = placer.returns.watches
        ring = cleanup.enter_context(closing(Ring(programs.maps["site_requests"], _REQUESTS_BYTES)))
        add = partial(placer.add_return_site, planner.return_probe)
        self._requests = SiteRequests(ring, add, placer.returns.remove)
        cleanup.callback(self._requests.close)

    def add(self, pid: int) -> None:
        self._misses.add(pid)
        super().add(pid)

    def prepare(self) -> None:
        super().prepare()
        target = self._context.target
        if isinstance(target, Command):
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
    return Calls(context, context.planner)
