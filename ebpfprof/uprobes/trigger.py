"""What the instruments that work by uprobes share."""

import os
import time
from collections.abc import Callable
from contextlib import closing
from struct import pack

from ebpfprof.capture.targets.command import LaunchedCommand
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.events import Diagnostics
from ebpfprof.linux import bpf
from ebpfprof.uprobes.attaching.attacher import ProbeAttacher
from ebpfprof.uprobes.attaching.expected_files import expected_files
from ebpfprof.uprobes.attaching.files import MAX_SPECS, ProbedFiles, SpecTable, settings_for
from ebpfprof.uprobes.attaching.links import UprobeLinks
from ebpfprof.uprobes.planning.sites import ProbePlanner
from ebpfprof.uprobes.specs import SPEC_BYTES, SPEC_STRIDE

_SPARE_SLOTS = 32  # for the threads that are preempted in the middle of a copy
_SLOW_DETACH_PROBES = 50
_OFF, _ON, PAUSED = range(3)  # as in bpf/probes.h


class UprobeTrigger(Trigger):
    """The source's own maps have to be there first."""

    def __init__(
        self, context: TriggerContext, planner: ProbePlanner, source: str, *own_settings: int
    ) -> None:
        programs, cleanup = context.programs, context.cleanup
        slots = programs.cpu_count + _SPARE_SLOTS
        programs.add_maps(
            {
                "probing": (bpf.ARRAY, 4, 4, 1, bpf.MMAPABLE),
                "recipes": (bpf.ARRAY, 4, SPEC_BYTES, MAX_SPECS, bpf.MMAPABLE),
                "probe_slots": (bpf.ARRAY, 4, programs.slot_bytes, slots),
                "free_slots": (bpf.STACK, 0, 4, slots),
            }
        )
        for slot in range(slots):
            bpf.update_element(programs.maps["free_slots"], b"", pack("=I", slot))
        self._context = context
        self._starts_paused = False
        self._switch = programs.shared("probing", 4)
        self._recipes = SpecTable(programs.shared("recipes", MAX_SPECS * SPEC_STRIDE))
        self._links = cleanup.enter_context(closing(UprobeLinks(programs, source, *own_settings)))
        self._files = cleanup.enter_context(
            closing(ProbedFiles(planner, self._recipes, context.search))
        )
        placer = ProbeAttacher(self._files, self._links, context.files, programs.pid_filter)
        self._placer = cleanup.enter_context(closing(placer))
        context.cpus.listener = placer.hear

    def add(self, pid: int) -> None:
        if pid != os.getpid():  # or we would observe ourselves observing
            self._placer.add(pid)

    def prepare(self) -> None:
        if isinstance(command := self._context.target, LaunchedCommand):
            expected = expected_files(command.arguments, command.environment)
            settings = settings_for(command.arguments, command.environment)
            files = [self._files.take(file, path, lambda: settings) for file, path in expected]
            self._placer.expect(command.pid, filter(None, files))

    def start(self) -> None:
        self._files.may_download = False
        self._placer.start()
        if self._starts_paused:
            self._place_only(lambda cookie: False)
        else:
            self._switch[0] = _ON

    def pause(self, now: int) -> None:
        if self._switch[0] == _ON:
            self._go_idle()
        else:
            self._starts_paused = True

    def resume(self) -> int:
        self._place_only(None)
        self._links.finish_detaching()  # or a hit would count twice
        now = time.monotonic_ns()
        self._wake(now)
        self._switch[0] = _ON
        return now

    def refresh(self) -> None:
        self._placer.refresh()

    def stop(self) -> None:
        self._switch[0] = _OFF
        if (count := self._links.single_probes) > _SLOW_DETACH_PROBES:
            self._context.search.tell(
                f"Removing {count:,} probes one by one. Linux 6.10 and later do it at once."
            )

    def diagnostics(self) -> Diagnostics:
        self._placer.close()
        lines, figures = self._placer.gaps.diagnostics()
        files = [file for file in self._files.known.values() if not file.is_auxiliary]
        refused = [
            f"The kernel refused {file.planned - len(file.cookies):,} probes in {file.path}."
            for file in files
            if len(file.cookies) < file.planned
        ]
        probes = {
            "probes": sum(len(file.cookies) for file in files),
            "multi_uprobes": self._links.are_multiple,
        }
        return Diagnostics([*refused, *lines], {**probes, **figures})

    def _go_idle(self) -> None:
        self._switch[0] = _OFF
        self._place_only(lambda cookie: False)

    def _wake(self, now: int) -> None:
        """A pause ends. All probes are in place, and none has reported yet."""

    def _place_only(self, is_wanted: Callable[[int], bool] | None) -> None:
        """Where removing probes takes seconds, they stay, and BPF returns at once."""
        if self._links.are_multiple:
            self._placer.place_only(is_wanted)
