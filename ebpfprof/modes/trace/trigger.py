"""The trigger of `trace`: it attaches bpf/trace.c to the traced functions."""

import ctypes
import os
import timeit
from contextlib import ExitStack, closing, suppress
from functools import partial
from struct import Struct

from ebpfprof import fs
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import BadFileError
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.capture.targets import have_exited
from ebpfprof.capture.targets.command import LaunchedCommand
from ebpfprof.capture.trigger import TriggerContext
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics
from ebpfprof.linux import bpf
from ebpfprof.modes.trace.unmatched import UnmatchedPatterns
from ebpfprof.syscalls import libc
from ebpfprof.uprobes.attaching.files import SpecTable, functions_in, mapping_at
from ebpfprof.uprobes.attaching.links import TooManyProbesError, UprobeLinks
from ebpfprof.uprobes.attaching.return_probes import SiteRequests
from ebpfprof.uprobes.planning.calls import FOR_SINGLE_PROBES, CallPlanner
from ebpfprof.uprobes.planning.sites import probe_sites_of
from ebpfprof.uprobes.planning.trace_tables import LOSS_COUNTER_BYTES, LOSS_COUNTERS
from ebpfprof.uprobes.specs import Probe, ProbeAction, ProbeSpec
from ebpfprof.uprobes.trigger import UprobeTrigger

_COST = Struct("=QQ48x")  # hits, nanoseconds
_RETURN_SITES = 1 << 15
_REQUESTS_BYTES = 256 << 10

_TEST_FUNCTION = "labs"  # it runs straight from its entry to one return
_ROUNDS, _CALLS = 5, 20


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
        self._unmatched = UnmatchedPatterns(planner, context.files)
        self._trap_ns: int | None = None
        super().__init__(
            context, self._unmatched, "trace", probed_intervals=self._tables.probed_intervals
        )
        if not self._links.is_multi:
            planner.limits = FOR_SINGLE_PROBES
        attacher, cleanup = self._attacher, context.cleanup
        ring = BpfRing(programs.maps["site_requests"], _REQUESTS_BYTES)
        cleanup.callback(ring.close)
        add = partial(attacher.add_return_site, planner.return_probe)
        self._requests = SiteRequests(ring, add, attacher.returns.remove)
        cleanup.callback(self._requests.close)

    def add(self, pid: int) -> None:
        self._unmatched.add(pid)
        super().add(pid)

    def prepare(self) -> None:
        super().prepare()
        target = self._context.target
        if isinstance(target, LaunchedCommand):
            self._unmatched.add(target.pid)
        elif have_exited(target.pidfds):  # otherwise its functions would be reported as missing
            raise ProfilerError("the target has already exited: give the pid of a running one")
        self._unmatched.check_start(self._attacher.gaps.stalled, may_gain_targets=not target.pidfds)
        self._trap_ns = _trap_cost(self._links, self._specs)

    def start(self) -> None:
        self._requests.start()
        super().start()

    def refresh(self) -> None:
        self._requests.check()
        super().refresh()

    def pause(self, now: int) -> None:
        self._tables.pauses.append(now)
        super().pause(now)

    def _on_resume(self, now: int) -> None:
        self._tables.resumptions.append(now)

    def diagnostics(self) -> Diagnostics:
        self._requests.stop()
        probe_lines, figures = super().diagnostics()
        self._tables.loss_counters = self._tables.loss_counters[:]  # the map is about to be closed
        costs = self._costs[: self._context.programs.cpu_count * _COST.size]
        hits, in_bpf = map(sum, zip(*_COST.iter_unpack(costs), strict=True))
        total = in_bpf + hits * (self._trap_ns or 0)
        cost = {"hits": hits, "bpf_ns": in_bpf, "trap_ns": self._trap_ns, "total_ns": total}
        lines = []
        if hits:
            lines.append(
                f"The probes cost the target {'about' if self._trap_ns else 'over'} "
                f"{total / 1e6:,.1f} ms, which the times include: "
                f"{total / hits / 1e3:.1f} us for each of {hits:,} hits."
            )
        lines += probe_lines
        missing = self._unmatched.explanations(self._attacher.gaps.stalled)
        lines += [f"Warning: {reason}." for reason in missing]
        return Diagnostics(lines, {**figures, "probe_cost": cost})


def _trap_cost(links: UprobeLinks, specs: SpecTable) -> int | None:
    """The nanoseconds that a hit costs before its program runs, or None if libc cannot be probed.

    BPF cannot measure this, so we probe a function in our own process. The result is the mean of an
    entry and a return.
    """
    pid, address = os.getpid(), ctypes.cast(libc[_TEST_FUNCTION], ctypes.c_void_p).value or 0
    with ExitStack() as cleanup, suppress(OSError, BadFileError, TooManyProbesError):
        mapped = mapping_at(pid, address)
        file = mapped and cleanup.enter_context(closing(HostFiles())).open_mapped(mapped, pid)
        if not mapped or not file:
            return None
        cleanup.callback(fs.close, file.fd)
        functions = functions_in(file, mapped.path, DebugSearch(), may_download=False)
        for function in functions.named([_TEST_FUNCTION]).get(_TEST_FUNCTION, []):
            if len((sites := probe_sites_of(function, functions)).exits) == 1:
                probe = Probe(0, ProbeSpec(ProbeAction.REPORT))
                probes = {sites.exits[0].address: probe, sites.entry: probe}
                cookies, without = specs.cookies(probes, functions.tables.elf), _call_ns()
                cleanup.callback(links.detach, links.attach(file.fd, pid, cookies))
                return max(_call_ns() - without, 0) // max(len(cookies), 1)
    return None


def _call_ns() -> int:
    times = timeit.repeat(partial(libc[_TEST_FUNCTION], 0), number=_CALLS, repeat=_ROUNDS)
    return round(min(times) * 1e9 / _CALLS)
