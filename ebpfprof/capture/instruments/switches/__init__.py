"""Follows the targets' threads on and off the CPUs, for the modes `offcpu` and `wall`."""

import os
import time
from contextlib import ExitStack, closing, suppress

from ebpfprof.capture import procfs, records, waits
from ebpfprof.capture.instruments import Instrument, Rig
from ebpfprof.capture.instruments.switches import iowait
from ebpfprof.capture.instruments.switches.doorbells import Doorbells
from ebpfprof.capture.instruments.switches.sleepers import Sleepers, add_kernel_stacks
from ebpfprof.capture.instruments.switches.standings import Standings
from ebpfprof.capture.instruments.switches.timesheets import Timesheet, read_timesheets
from ebpfprof.capture.kernel import bpf, calibration, perf
from ebpfprof.capture.loaders import Source
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Account, Note, Sample

_TRACEPOINTS = {
    "sched_process_exit": "on_exit",  # first, so that no timesheet outlives its thread
    "sched_wakeup_new": "on_birth",
    "sched_wakeup": "on_wakeup",
    "sched_switch": "on_switch",
    "sched_process_exec": "on_running",
}
_PROGRAMS = (
    *_TRACEPOINTS.values(),
    "on_interrupt",
    "adopt",
    "inspect",
    "find_flags",
    "find_iowait",
)
_SOURCE = Source("switches", dict.fromkeys(_PROGRAMS, bpf.RAW_TRACEPOINT_PROGRAM))
_SPARE_TIMESHEETS = 16384
_SAMPLES_PER_DOUBLING = 8
_NEVER = (1 << 63) - 1
_START, _END, _REFUSED, _INTERVAL, _DOUBLING_SHIFT, _SKIPPED, _PAUSED_AT = range(7)


class Switches(Instrument):
    def __init__(self, rig: Rig) -> None:
        self._timeline = rig.timeline
        self._capacity = 2 * procfs.thread_count() + _SPARE_TIMESHEETS
        programs = rig.programs
        sleeper_bytes = waits.SLEEPER.size + records.SAMPLE_BYTES
        programs.add_maps(
            {
                "timesheets": (bpf.HASH, 8, waits.TIMESHEET.size, self._capacity),
                "shared_period": (bpf.ARRAY, 4, waits.PERIOD.size, 1, bpf.MMAPABLE),
                "shared_sleeper": (bpf.ARRAY, 4, sleeper_bytes, 1, bpf.MMAPABLE),
                "iowait_flag": (bpf.ARRAY, 4, waits.IOWAIT_FLAG.size, 1, bpf.MMAPABLE),
                "desks": (bpf.PERCPU_ARRAY, 4, waits.DESK_BYTES, 1),
                "doorbells": (bpf.PERF_EVENT_ARRAY, 4, 4, programs.cpu_count),
                "switch_slots": (bpf.ARRAY, 4, programs.slot_bytes, programs.cpu_count),
            }
        )
        self._programs = programs.load(_SOURCE)
        self._timesheets_fd = programs.maps["timesheets"]
        period = memoryview(programs.shared("shared_period", waits.PERIOD.size))
        self._period = rig.cleanup.enter_context(rig.cleanup.enter_context(period).cast("Q"))
        self.set_rate(rig.options)
        self._doorbells = rig.cleanup.enter_context(closing(Doorbells(programs)))
        self._knows_io = bool(programs.layout.task_iowait_bit)
        if not self._knows_io:
            iowait.calibrate(self._programs)
            flag = programs.shared("iowait_flag", waits.IOWAIT_FLAG.size)
            self._knows_io = bool(waits.IOWAIT_FLAG.unpack_from(flag)[1])
        self._route = calibration.route_to_tasks(self._programs["inspect"])
        self._sleepers = Sleepers(
            lambda tid: self._run_on_thread("inspect", tid),
            programs.shared("shared_sleeper", sleeper_bytes),
            rig,
        )
        self._kernel = rig.files.kernel
        self._standings = Standings(self._read_timesheets, self._sleepers, rig.files.kernel_index)
        self._has_adopted = False
        self._links = rig.cleanup.enter_context(ExitStack())
        try:
            self._attach("irq_work_entry", "on_interrupt")
        except FileNotFoundError:  # only x86 has it; elsewhere these are interrupts like any
            self._attach("irq_handler_entry", "on_interrupt")
        for tracepoint, program in _TRACEPOINTS.items():
            self._attach(tracepoint, program)

    def add(self, pid: int) -> None:
        for tid in procfs.thread_ids(pid):
            self._has_adopted |= self._run_on_thread("adopt", tid)

    def prepare(self) -> None:
        self._find_the_running()

    def start(self) -> None:
        self._period[_START] = self._timeline.start
        self._period[_END] = _NEVER

    def pause(self, now: int) -> None:
        """BPF goes on following each thread's state, by a clock that stands still."""
        self._period[_PAUSED_AT] = now - self._period[_SKIPPED]

    def resume(self) -> int:
        now = time.monotonic_ns()
        self._period[_SKIPPED] = now - self._period[_PAUSED_AT]
        self._period[_PAUSED_AT] = 0
        return now

    def refresh(self) -> None:
        self._doorbells.follow_hotplug()
        self._find_the_running()

    def set_rate(self, options: CaptureOptions) -> None:
        self._period[_INTERVAL] = options.interval_ns
        self._period[_DOUBLING_SHIFT] = (_SAMPLES_PER_DOUBLING * options.interval_ns).bit_length()

    def end_window(self, end: int) -> None:
        self._timeline.last_words += self._standings.at(self._timeline.start, end)

    def stop(self) -> None:
        """BPF watches on while we read the blocked threads, to show any that stirs meanwhile."""
        start = self._timeline.start
        end = self._period[_PAUSED_AT] or self._timeline.end - self._period[_SKIPPED]
        self._period[_END] = end
        seen = {
            sheet.place(): self._sleepers.look_at(sheet.tid, sheet.lacks_a_stack(end))
            for sheet in self._read_timesheets()
        }
        self._links.close()
        add_kernel_stacks(filter(None, seen.values()), self._kernel.starts_of)
        last_words: list[Sample | Note] = []
        for sheet in self._read_timesheets():
            look = seen.get(sheet.place()) or self._sleepers.look_at(sheet.tid, with_stack=False)
            last_words += sheet.close(start, end, look)
        self._timeline.last_words += last_words

    def account(self) -> Account:
        lines, has_refused = [], bool(self._period[_REFUSED])
        if has_refused:
            lines.append(
                f"Only {self._capacity:,} threads are followed at once, so totals are low."
            )
        if not self._knows_io:
            lines.append(
                "Waits for I/O count as sleeping: this kernel needs BTF to tell them apart."
            )
        figures = {"threads_left_out": has_refused, "knows_io": self._knows_io}
        return Account(lines, {"stacks_from_outside": self._sleepers.stacks_read, **figures})

    def _find_the_running(self) -> None:
        """An adopted thread passes for blocked until then, and may never be switched out."""
        for cpu in perf.cpus("online") if self._has_adopted else ():
            with suppress(OSError):  # it has just gone off line
                bpf.run_program_on(cpu, self._programs["on_running"])
        self._has_adopted = False

    def _run_on_thread(self, program: str, tid: int) -> bool:
        return bool(bpf.run_program(self._programs[program], (tid, *self._route)))

    def _read_timesheets(self) -> list[Timesheet]:
        return read_timesheets(self._timesheets_fd, self._capacity)

    def _attach(self, tracepoint: str, program: str) -> None:
        link = bpf.attach_raw_tracepoint(tracepoint, self._programs[program])
        self._links.callback(os.close, link)


def make(rig: Rig) -> Instrument:
    return Switches(rig)
