"""Follows the targets' threads on and off the CPUs, for the modes `offcpu` and `wall`."""

import mmap
import os
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from struct import pack

from ebpfprof.capture import records
from ebpfprof.capture.bpf import kernel_layout
from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF
from ebpfprof.capture.bpf.loaders import BpfSource
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.targets import AllProcesses
from ebpfprof.capture.targets.cgroup import CgroupTarget
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.events import Diagnostics, ProbeEvent, Sample
from ebpfprof.linux import bpf, perf, procfs
from ebpfprof.linux.btf import Btf
from ebpfprof.modes.waits import records, trigger
from ebpfprof.modes.waits import records as waits
from ebpfprof.modes.waits import trigger as sched_counts
from ebpfprof.modes.waits.threads import (
    BlockedThreadSampler,
    BpfThreadTimes,
    ThreadStates,
    add_kernel_stacks,
    read_timesheets,
)
from ebpfprof.syscalls import libc

_TRACEPOINTS = {
    "sched_process_exit": "on_exit",  # first, so that no timesheet outlives its thread
    "sched_wakeup_new": "on_birth",
    "sched_wakeup": "on_wakeup",
    "sched_switch": "on_switch",
    "sched_process_exec": "on_running",
}
_PROGRAMS = (
    *_TRACEPOINTS.values(),
    "on_resume",
    "on_interrupt",
    "on_move",
    "adopt",
    "release",
    "inspect",
    "find_flags",
    "find_iowait",
)
_SOURCE = BpfSource("switches", dict.fromkeys(_PROGRAMS, bpf.RAW_TRACEPOINT_PROGRAM))
_SPARE_TIMESHEETS = 16384
_SAMPLES_PER_DOUBLING = 8
_NEVER = (1 << 63) - 1
_MAX_MOVES = 4096  # between two refreshes
# The fields of `struct period`.
_START, _END, _REFUSED, _INTERVAL, _DOUBLING_SHIFT, _SKIPPED, _PAUSED_AT = range(7)
_REPAIRED, _HAS_CLOSED = range(7, 9)


class WaitsTrigger(Trigger):
    def __init__(self, context: TriggerContext) -> None:
        self._ordered_events, self._target = context.ordered_events, context.target
        self._capacity = 2 * procfs.thread_count() + _SPARE_TIMESHEETS
        programs = context.programs
        sleeper_bytes = waits.BLOCKED_THREAD.size + records.SAMPLE_BYTES
        programs.add_maps(
            {
                "timesheets": (bpf.HASH, 8, waits.THREAD_TIMES.size, self._capacity),
                "shared_period": (bpf.ARRAY, 4, waits.WAIT_CONTROL.size, 1, bpf.MMAPABLE),
                "shared_sleeper": (bpf.ARRAY, 4, sleeper_bytes, 1, bpf.MMAPABLE),
                "iowait_flag": (bpf.ARRAY, 4, waits.IOWAIT_FLAG.size, 1, bpf.MMAPABLE),
                "moves": (bpf.STACK, 0, waits.MOVE.size, _MAX_MOVES),
                "desks": (bpf.PERCPU_ARRAY, 4, waits.CPU_STATE_BYTES, 1),
                "doorbells": (bpf.PERF_EVENT_ARRAY, 4, 4, programs.cpu_count),
                "switch_slots": (bpf.ARRAY, 4, programs.slot_bytes, programs.cpu_count),
            }
        )
        self._programs = programs.load(_SOURCE, *sched_counts._sched_stat_offsets())
        self._timesheets_fd = programs.maps["timesheets"]
        self._moves_fd = programs.maps["moves"]
        period = memoryview(programs.shared("shared_period", waits.WAIT_CONTROL.size))
        self._period = context.cleanup.enter_context(
            context.cleanup.enter_context(period).cast("Q")
        )
        self.set_rate(context.options)
        self._doorbells = context.cleanup.enter_context(closing(SelfIpi(programs)))
        self._knows_io = bool(programs.layout.task_iowait_bit)
        if not self._knows_io:
            trigger._calibrate_iowait(self._programs)
            flag = programs.shared("iowait_flag", waits.IOWAIT_FLAG.size)
            self._knows_io = bool(waits.IOWAIT_FLAG.unpack_from(flag)[1])
        self._route = kernel_layout.find_task_lookup_offsets(self._programs["inspect"])
        self._sleepers = BlockedThreadSampler(
            lambda tid: self._run_on_thread("inspect", tid),
            programs.shared("shared_sleeper", sleeper_bytes),
            context,
        )
        self._kernel, self._index = context.files.kernel, context.files.kernel_index
        self._standings = ThreadStates(self._read_timesheets, self._sleepers, self._index)
        self._has_adopted = False
        self._added: set[int] = set()  # before the start
        self._links = context.cleanup.enter_context(ExitStack())
        try:
            self._attach("irq_work_entry", "on_interrupt")
        except FileNotFoundError:  # only x86 has it; elsewhere these are interrupts like any
            self._attach("irq_handler_entry", "on_interrupt")
        for tracepoint, program in _TRACEPOINTS.items():
            self._attach(tracepoint, program)
        with suppress(FileNotFoundError):  # before Linux 6.16
            self._attach("sched_exit_tp", "on_resume")
        if isinstance(self._target, CgroupTarget):
            self._attach("cgroup_attach_task", "on_move")

    def add(self, pid: int) -> None:
        if not self._ordered_events.start:
            self._added.add(pid)
        for tid in procfs.thread_ids(pid):
            self._adopt(tid)

    def prepare(self) -> None:
        """A process whose mappings we may not read has not been added, but its time counts."""
        pids = set(procfs.process_ids() if isinstance(self._target, AllProcesses) else ())
        if isinstance(self._target, CgroupTarget):
            pids = self._target.members()
        for pid in pids - self._added:
            self.add(pid)
        if self._has_adopted:
            self._find_the_running()

    def start(self) -> None:
        self._period[_START] = self._ordered_events.start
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
        self._follow_moves()
        if self._period[_HAS_CLOSED]:
            self._period[_HAS_CLOSED] = 0
            self._read_timesheets()
        if self._has_adopted:
            self._find_the_running()

    def set_rate(self, options: CaptureOptions) -> None:
        self._period[_INTERVAL] = options.interval_ns
        self._period[_DOUBLING_SHIFT] = (_SAMPLES_PER_DOUBLING * options.interval_ns).bit_length()

    def end_window(self, end: int) -> None:
        self._follow_moves()
        self._find_the_running()
        standings = self._standings.at(self._ordered_events.start, end)
        self._ordered_events.final_events += standings

    def stop(self) -> None:
        """BPF watches on while we read the blocked threads, to show any that stirs meanwhile."""
        start = self._ordered_events.start
        end = self._period[_PAUSED_AT] or self._ordered_events.end - self._period[_SKIPPED]
        self._follow_moves()
        self._period[_END] = end
        self._find_the_running()
        seen = {
            sheet.place(): self._sleepers.look_at(sheet.tid, sheet.lacks_a_stack(end))
            for sheet in self._read_timesheets()
        }
        self._links.close()
        add_kernel_stacks(filter(None, seen.values()), self._kernel.starts_of)
        final_events: list[Sample | ProbeEvent] = []
        for sheet in self._read_timesheets():
            look = seen.get(sheet.place()) or self._sleepers.look_at(sheet.tid, with_stack=False)
            final_events += sheet.close(start, end, look)
        self._ordered_events.final_events += final_events

    def diagnostics(self) -> Diagnostics:
        lines, has_refused = [], bool(self._period[_REFUSED])
        if has_refused:
            lines.append(
                f"Only {self._capacity:,} threads are followed at once, so totals are low."
            )
        if not self._knows_io:
            lines.append(
                "Waits for I/O count as sleeping: this kernel needs BTF to tell them apart."
            )
        figures = {
            "threads_left_out": has_refused,
            "knows_io": self._knows_io,
            "switches_repaired": self._period[_REPAIRED],
        }
        return Diagnostics(lines, {"stacks_from_outside": self._sleepers.stacks_read, **figures})

    def _find_the_running(self) -> None:
        """A thread that was adopted, or whose switch-in was missed, may never be switched out."""
        for cpu in perf.cpus("online"):
            with suppress(OSError):  # it has just gone off line
                bpf.run_program_on(cpu, self._programs["on_running"])
        self._has_adopted = False

    def _follow_moves(self) -> None:
        """Counts blocked threads from their move into the cgroup, or until their move out."""
        if not isinstance(self._target, CgroupTarget):
            return
        popped = bpf.pop_all(self._moves_fd, waits.MOVE.size)
        moved_at = {pid: at for at, pid in reversed([*map(waits.MOVE.unpack, popped)])}
        if not moved_at:
            return
        members = self._target.members()
        for pid in moved_at.keys() & members:
            for tid in procfs.thread_ids(pid):
                self._adopt(tid, 0 if procfs.is_runnable(tid) else moved_at[pid])
        left = moved_at.keys() - members
        for sheet in self._read_timesheets() if left else ():
            if sheet.pid in left and sheet.state != waits.RUNNING:
                self._release(sheet, max(moved_at[sheet.pid], self._ordered_events.start))

    def _adopt(self, tid: int, blocked_since: int = 0) -> None:
        self._has_adopted |= self._run_on_thread("adopt", tid, blocked_since)

    def _release(self, sheet: BpfThreadTimes, end: int) -> None:
        look = self._sleepers.look_at(sheet.tid, sheet.lacks_a_stack(end))
        if look and self._run_on_thread("release", sheet.tid):
            add_kernel_stacks([look], self._index.starts_of)
            self._ordered_events.final_events += sheet.close(self._ordered_events.start, end, look)

    def _run_on_thread(self, program: str, tid: int, *more: int) -> bool:
        return bool(bpf.run_program(self._programs[program], (tid, *self._route, *more)))

    def _read_timesheets(self) -> list[BpfThreadTimes]:
        """The open ones. Those that are closed go to the timeline."""
        sheets = read_timesheets(self._timesheets_fd, self._capacity)
        for sheet in sheets:
            if sheet.state == waits.CLOSED:
                bpf.delete_element(self._timesheets_fd, sheet.closed_key())
                self._ordered_events.final_events += sheet.close(0, 0, None)
        return [sheet for sheet in sheets if sheet.state != waits.CLOSED]

    def _attach(self, tracepoint: str, program: str) -> None:
        link = bpf.attach_raw_tracepoint(tracepoint, self._programs[program])
        self._links.callback(os.close, link)


def make(context: TriggerContext) -> Trigger:
    return WaitsTrigger(context)


def _calibrate_iowait(programs: dict[str, int]) -> None:
    usual = libc.personality(records.PERSONALITY_MARKER)
    if usual < 0:  # seccomp forbids it
        return
    with suppress(OSError), ExitStack() as cleanup:
        cleanup.callback(libc.personality, usual)
        if bpf.run_program(programs["find_flags"], (0,)):
            link = bpf.attach_raw_tracepoint("sched_process_exec", programs["find_iowait"])
            cleanup.callback(os.close, link)
            subprocess.run([sys.executable, "--version"], capture_output=True, check=False)


def _sched_stat_offsets() -> list[int]:
    """Of the switch counts, the run time and the run delay, as far as the kernel tells them."""
    found: list[int] = []
    with suppress(OSError, LookupError, struct.error):
        btf = Btf(Path(KERNEL_BTF).read_bytes())
        switches = btf.offset("task_struct.nvcsw")
        if btf.offset("task_struct.nivcsw") - switches in (4, 8):
            found += [switches, btf.offset("task_struct.se.sum_exec_runtime")]
            found.append(btf.offset("task_struct.sched_info.run_delay"))  # CONFIG_SCHED_INFO
    return found


_BPF_OUTPUT = 10


class SelfIpi:
    """Nobody listens. A ring that is mapped read-only overwrites itself, and so never fills."""

    def __init__(self, programs: BpfPrograms) -> None:
        self._programs = programs
        self._hotplug_steps = programs.hotplug_steps()
        self._events = ExitStack()
        for cpu in perf.cpus("online"):
            self._open(cpu)

    def follow_hotplug(self) -> None:
        before, self._hotplug_steps = self._hotplug_steps, self._programs.hotplug_steps()
        if before != self._hotplug_steps:
            self._events.close()
            for cpu in perf.cpus("online"):
                with suppress(OSError):  # half way; another step follows
                    self._open(cpu)

    def close(self) -> None:
        self._events.close()

    def _open(self, cpu: int) -> None:
        # Without Flag.WATERMARK, the kernel counts records and not bytes.
        event = perf.open_event(perf.SOFTWARE, _BPF_OUTPUT, cpu, perf.Flag(0), wakeup_bytes=1)
        self._events.callback(os.close, event)
        self._events.enter_context(mmap.mmap(event, 2 * mmap.PAGESIZE, prot=mmap.PROT_READ))
        bpf.update_element(self._programs.maps["doorbells"], pack("=I", cpu), pack("=I", event))
