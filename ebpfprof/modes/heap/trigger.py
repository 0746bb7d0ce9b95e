"""The trigger of `heap`: it attaches bpf/heap.c to the functions that allocate and free memory."""

import time
from struct import Struct

from ebpfprof.capture.trigger import TriggerContext
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Diagnostics, ProbeEvent
from ebpfprof.linux import bpf, procfs
from ebpfprof.uprobes.attaching.gaps import stall_message
from ebpfprof.uprobes.planning.allocators import AllocatorPlanner
from ebpfprof.uprobes.specs import EVENT_FREES_MISSED
from ebpfprof.uprobes.trigger import PAUSED, UprobeTrigger

_BLOCK = Struct("=QQ")  # pid, address
_LOSS = Struct("=QQ")  # pid, time
_CALL_BYTES = 48
_BITMAP_BYTES = 512  # for 64 KiB
_REGIONS = 1 << 14
_MAX_LOSSES = 4096
_FOREVER = (1 << 63) - 1
_THREADS = 1 << 15
_STRATA = 1 << 10
_TRACKED_BYTES = 64 << 30
_MIN_TRACKED, _MAX_TRACKED = 1 << 17, 1 << 20
_SWEEP_SHARE = 0.005  # of a CPU
_MIN_SWEEP_INTERVAL_S = 10
_MAX_NAMED = 5


class HeapTrigger(UprobeTrigger):
    def __init__(self, context: TriggerContext) -> None:
        mean = context.options.sample_bytes
        # When every allocation is sampled, every free is reported, so BPF tracks no blocks.
        tracked = 1 if mean == 1 else min(max(_TRACKED_BYTES // mean, _MIN_TRACKED), _MAX_TRACKED)
        regions = 1 if mean == 1 else _REGIONS
        context.programs.add_maps(
            {
                "open_calls": (bpf.LRU_HASH, 8, _CALL_BYTES, _THREADS),
                "strata": (bpf.PERCPU_ARRAY, 4, 8, _STRATA),
                "sampled_blocks": (bpf.HASH, _BLOCK.size, 1, tracked),
                "fresh_blocks": (bpf.LRU_HASH, _BLOCK.size, _BITMAP_BYTES, regions),
                "empty_region": (bpf.ARRAY, 4, _BITMAP_BYTES, 1),
                "latest_losses": (bpf.LRU_HASH, 8, _LOSS.size, _MAX_LOSSES),
            }
        )
        self._reported_losses: set[tuple[int, int]] = set()
        self._planner = AllocatorPlanner()
        self._sweep_due = time.monotonic() + _MIN_SWEEP_INTERVAL_S
        super().__init__(context, self._planner, "heap", mean)

    def prepare(self) -> None:
        super().prepare()
        if self._planner.probed:
            return
        if self._attacher.gaps.stalled and self._context.target.pidfds:
            raise ProfilerError(stall_message(self._attacher.gaps.stalled))
        if self._planner.refusal:
            raise ProfilerError(
                f"cannot probe {self._planner.refusal}; "
                "--event page-faults shows where memory grows"
            )

    def refresh(self) -> None:
        super().refresh()
        self._report_missed_frees()
        if time.monotonic() > self._sweep_due:
            started = time.thread_time()
            self._delete_blocks_of_exited()
            cost = time.thread_time() - started
            self._sweep_due = time.monotonic() + max(cost / _SWEEP_SHARE, _MIN_SWEEP_INTERVAL_S)

    def stop(self) -> None:
        super().stop()
        self._attacher.refresh()
        self._report_missed_frees()

    def diagnostics(self) -> Diagnostics:
        lines, figures = super().diagnostics()
        planner = self._planner
        shortfalls = [f"{f} lacks some probes: {why}." for f, why in planner.shortfalls.items()]
        if not planner.probed and not self._attacher.gaps.stalled:
            shortfalls.append(
                "No allocator was found. A stripped static program needs its debug file, and Go "
                "has a heap profile of its own."
            )
        ours = {"allocators": planner.probed, "shortfalls": planner.shortfalls}
        return Diagnostics([*shortfalls[:_MAX_NAMED], *lines], {**figures, **ours})

    def _on_pause(self) -> None:
        """Keeps the probes that see frees, or the freed blocks would look like leaks."""
        self._state[0] = PAUSED
        self._attach_only(lambda cookie: self._specs.spec_of(cookie).may_release_memory())

    def _on_resume(self, now: int) -> None:
        """Clears the open calls. One that returned in the pause would hide all deeper calls."""
        calls = self._context.programs.maps["open_calls"]
        for thread in list(bpf.keys_of(calls, 8)):
            bpf.delete_element(calls, thread)

    def _report_missed_frees(self) -> None:
        fd = self._context.programs.maps["latest_losses"]
        losses = set(_LOSS.iter_unpack(bpf.all_values(fd, 8, _LOSS.size, _MAX_LOSSES)))
        new_losses, self._reported_losses = losses - self._reported_losses, losses
        while lost_probes := self._attacher.gaps.lost_probes:
            new_losses.add((lost_probes.pop(), _FOREVER))
        now = time.monotonic_ns()
        self._context.ordered_events.final_events += [
            ProbeEvent(now, pid, pid, EVENT_FREES_MISSED, 0, until, 0) for pid, until in new_losses
        ]

    def _delete_blocks_of_exited(self) -> None:
        blocks = self._context.programs.maps["sampled_blocks"]
        keys = list(bpf.keys_of(blocks, _BLOCK.size))
        alive = set(procfs.process_ids())
        for key in keys:
            if _BLOCK.unpack(key)[0] not in alive:
                bpf.delete_element(blocks, key)
