"""The base class of the triggers that use uprobes."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from struct import pack

from ebpfprof.capture.targets.command import LaunchedCommand
from ebpfprof.capture.targets.expected_files import expected_files
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.events import Diagnostics
from ebpfprof.linux import bpf
from ebpfprof.uprobes.attaching.attacher import ProbeAttacher
from ebpfprof.uprobes.attaching.files import (
    MAX_SPECS,
    ProbedFiles,
    ProbePlanner,
    SpecTable,
    settings_for,
)
from ebpfprof.uprobes.attaching.links import UprobeLinks
from ebpfprof.uprobes.attaching.return_probes import ReturnProbes
from ebpfprof.uprobes.planning.trace_tables import ProbedIntervals
from ebpfprof.uprobes.specs import SPEC_BYTES, SPEC_STRIDE

_SPARE_SLOTS = 32  # for the threads that are preempted in the middle of a copy
_SLOW_DETACH_PROBES = 50
_OFF, _ON, PAUSED = range(3)  # as in bpf/probes.h


class UprobeTrigger(Trigger):
    """Loads the BPF program `source`. A subclass must add that program's maps first."""

    def __init__(
        self,
        context: TriggerContext,
        planner: ProbePlanner,
        source: str,
        *own_settings: int,
        probed_intervals: ProbedIntervals | None = None,
    ) -> None:
        programs, cleanup = context.programs, context.cleanup
        slots = programs.cpu_count + _SPARE_SLOTS
        programs.add_maps(
            {
                "probe_state": (bpf.ARRAY, 4, 4, 1, bpf.MMAPABLE),
                "probe_specs": (bpf.ARRAY, 4, SPEC_BYTES, MAX_SPECS, bpf.MMAPABLE),
                "probe_slots": (bpf.ARRAY, 4, programs.slot_bytes, slots),
                "free_slots": (bpf.STACK, 0, 4, slots),
            }
        )
        for slot in range(slots):
            bpf.update_element(programs.maps["free_slots"], b"", pack("=I", slot))
        self._context = context
        self._starts_paused = False
        self._state = programs.shared("probe_state", 4)
        self._specs = SpecTable(programs.shared("probe_specs", MAX_SPECS * SPEC_STRIDE))
        self._links = cleanup.enter_context(closing(UprobeLinks(programs, source, *own_settings)))
        self._files = cleanup.enter_context(
            closing(ProbedFiles(planner, self._specs, context.search))
        )
        returns = ReturnProbes(self._links, {} if probed_intervals is None else probed_intervals)
        attacher = ProbeAttacher(
            self._files, self._links, returns, context.files, programs.pid_filter
        )
        self._attacher = cleanup.enter_context(closing(attacher))
        context.cpus.subscribe(attacher.on_records)

    def add(self, pid: int) -> None:
        if pid != os.getpid():  # our own work on each hit would cause more hits
            self._attacher.add(pid)

    def prepare(self) -> None:
        if isinstance(command := self._context.target, LaunchedCommand):
            expected = expected_files(command.arguments, command.environment)
            settings = settings_for(command.arguments, command.environment)
            files = [self._files.get(file, path, lambda: settings) for file, path in expected]
            self._attacher.expect(command.pid, filter(None, files))

    def start(self) -> None:
        self._files.may_download = False
        self._attacher.start()
        if self._starts_paused:
            self._attach_only(lambda cookie: False)
        else:
            self._state[0] = _ON

    def pause(self, now: int) -> None:
        if self._state[0] == _ON:
            self._on_pause()
        else:
            self._starts_paused = True

    def resume(self) -> int:
        self._attach_only(None)
        self._links.finish_detaching()  # otherwise a hit would count twice
        now = time.monotonic_ns()
        self._on_resume(now)
        self._state[0] = _ON
        return now

    def refresh(self) -> None:
        self._attacher.refresh()

    def stop(self) -> None:
        self._state[0] = _OFF
        if (count := self._links.single_probes) > _SLOW_DETACH_PROBES:
            self._context.search.log(
                f"Removing {count:,} probes one by one. Linux 6.10 and later do it at once."
            )

    def diagnostics(self) -> Diagnostics:
        self._attacher.close()
        lines, figures = self._attacher.gaps.diagnostics()
        files = [file for file in self._files.known.values() if not file.is_auxiliary]
        refused = [
            f"The kernel refused {file.planned - len(file.cookies):,} probes in {file.path}."
            for file in files
            if len(file.cookies) < file.planned
        ]
        probes = {
            "probes": sum(len(file.cookies) for file in files),
            "multi_uprobes": self._links.is_multi,
        }
        return Diagnostics([*refused, *lines], {**probes, **figures})

    def _on_pause(self) -> None:
        self._state[0] = _OFF
        self._attach_only(lambda cookie: False)

    def _on_resume(self, now: int) -> None:
        """Called when all probes are back in place, before any of them reports."""

    def _attach_only(self, is_wanted: Callable[[int], bool] | None) -> None:
        """Without multi-uprobe links, detaching takes seconds. Probes then stay, and do nothing."""
        if self._links.is_multi:
            self._attacher.attach_only(is_wanted)
