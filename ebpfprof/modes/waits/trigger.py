"""The trigger of `offcpu` and `wall`: it attaches bpf/switches.c to the scheduler's tracepoints."""

import mmap
import os
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from struct import pack

from ebpfprof.capture.bpf import kernel_layout
from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF
from ebpfprof.capture.bpf.loaders import BpfSource
from ebpfprof.capture.bpf.programs import BpfPrograms
from ebpfprof.capture.options import CaptureOptions
from ebpfprof.capture.records import SAMPLE_BYTES
from ebpfprof.capture.targets import AllProcesses
from ebpfprof.capture.targets.cgroup import CgroupTarget
from ebpfprof.capture.trigger import Trigger, TriggerContext
from ebpfprof.events import Diagnostics
from ebpfprof.linux import bpf, perf, procfs
from ebpfprof.linux.btf import Btf
from ebpfprof.modes.waits import records
from ebpfprof.modes.waits.threads import (
    BlockedThreadSampler,
    BpfThreadTimes,
    ThreadStates,
    add_kernel_stacks,
)
from ebpfprof.syscalls import libc

_TRACEPOINTS = {
    "sched_process_exit": "on_exit",  # first, so that no entry of the map outlives its thread
    "sched_wakeup_new": "on_new_task",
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
_SPARE_THREADS = 16384
_SAMPLES_PER_DOUBLING = 8
_NEVER = (1 << 63) - 1
_MAX_MOVES = 4096  # between two refreshes
# The fields of `struct wait_control`.
_START, _END, _REFUSED, _INTERVAL, _DOUBLING_SHIFT, _SKIPPED, _PAUSED_AT = range(7)
_REPAIRED, _HAS_CLOSED = range(7, 9)

_BPF_OUTPUT = 10


class WaitsTrigger(Trigger):
    def __init__(self, context: TriggerContext) -> None:
        self._ordered_events, self._target = context.ordered_events, context.target
        self._capacity = 2 * procfs.thread_count() + _SPARE_THREADS
        programs, cleanup = context.programs, context.cleanup
        output_bytes = records.BLOCKED_THREAD.size + SAMPLE_BYTES
        programs.add_maps(
            {
                "thread_times": (bpf.HASH, 8, records.THREAD_TIMES.size, self._capacity),
                "wait_control": (bpf.ARRAY, 4, records.WAIT_CONTROL.size, 1, bpf.MMAPABLE),
                "blocked_thread": (bpf.ARRAY, 4, output_bytes, 1, bpf.MMAPABLE),
                "iowait_flag": (bpf.ARRAY, 4, records.IOWAIT_FLAG.size, 1, bpf.MMAPABLE),
                "moves": (bpf.STACK, 0, records.MOVE.size, _MAX_MOVES),
                "cpu_states": (bpf.PERCPU_ARRAY, 4, records.CPU_STATE_BYTES, 1),
                "self_ipi_events": (bpf.PERF_EVENT_ARRAY, 4, 4, programs.cpu_count),
                "switch_slots": (bpf.ARRAY, 4, programs.slot_bytes, programs.cpu_count),
            }
        )
        self._programs = programs.load(_SOURCE, *_sched_stat_offsets())
        self._thread_times_fd = programs.maps["thread_times"]
        self._moves_fd = programs.maps["moves"]
        control = memoryview(programs.shared("wait_control", records.WAIT_CONTROL.size))
        cleanup.enter_context(control)
        self._control = cleanup.enter_context(control.cast("Q"))
        self.set_rate(context.options)
        self._self_ipi = cleanup.enter_context(closing(SelfIpi(programs)))
        self._knows_io = bool(programs.layout.task_iowait_bit)
        if not self._knows_io:
            _calibrate_iowait(self._programs)
            flag = programs.shared("iowait_flag", records.IOWAIT_FLAG.size)
            self._knows_io = bool(records.IOWAIT_FLAG.unpack_from(flag)[1])
        self._lookup_offsets = kernel_layout.find_task_lookup_offsets(self._programs["inspect"])
        self._sampler = BlockedThreadSampler(
            lambda tid: self._run_on_thread("inspect", tid),
            programs.shared("blocked_thread", output_bytes),
            context,
        )
        self._kernel, self._index = context.files.kernel, context.files.kernel_index
        self._thread_states = ThreadStates(self._read_thread_times, self._sampler, self._index)
        self._has_adopted = False
        self._added: set[int] = set()  # before the start
        self._links = cleanup.enter_context(ExitStack())
        try:
            self._attach("irq_work_entry", "on_interrupt")
        except FileNotFoundError:  # only x86 has it; elsewhere irq_work is an ordinary interrupt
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
        """Adds the processes whose mappings are not readable, since their time counts too."""
        pids = set(procfs.process_ids() if isinstance(self._target, AllProcesses) else ())
        if isinstance(self._target, CgroupTarget):
            pids = self._target.members()
        for pid in pids - self._added:
            self.add(pid)
        if self._has_adopted:
            self._update_running()

    def start(self) -> None:
        self._control[_START] = self._ordered_events.start
        self._control[_END] = _NEVER

    def pause(self, now: int) -> None:
        """BPF keeps following each thread's state, with its clock stopped."""
        self._control[_PAUSED_AT] = now - self._control[_SKIPPED]

    def resume(self) -> int:
        now = time.monotonic_ns()
        self._control[_SKIPPED] = now - self._control[_PAUSED_AT]
        self._control[_PAUSED_AT] = 0
        return now

    def refresh(self) -> None:
        self._self_ipi.follow_hotplug()
        self._follow_moves()
        if self._control[_HAS_CLOSED]:
            self._control[_HAS_CLOSED] = 0
            self._read_thread_times()
        if self._has_adopted:
            self._update_running()

    def set_rate(self, options: CaptureOptions) -> None:
        self._control[_INTERVAL] = options.interval_ns
        self._control[_DOUBLING_SHIFT] = (_SAMPLES_PER_DOUBLING * options.interval_ns).bit_length()

    def end_window(self, end: int) -> None:
        self._follow_moves()
        self._update_running()
        states = self._thread_states.at(self._ordered_events.start, end)
        self._ordered_events.final_events += states

    def stop(self) -> None:
        """BPF stays attached while blocked threads are read, to detect any that run meanwhile."""
        start = self._ordered_events.start
        end = self._control[_PAUSED_AT] or self._ordered_events.end - self._control[_SKIPPED]
        self._follow_moves()
        self._control[_END] = end
        self._update_running()
        seen = {
            thread.wait_key(): self._sampler.snapshot(thread.tid, thread.lacks_stack(end))
            for thread in self._read_thread_times()
        }
        self._links.close()
        add_kernel_stacks(seen.values(), self._kernel.starts_of)
        for thread in self._read_thread_times():
            snapshot = seen.get(thread.wait_key()) or self._sampler.snapshot(thread.tid, False)
            self._ordered_events.final_events += thread.close(start, end, snapshot)

    def diagnostics(self) -> Diagnostics:
        lines, has_refused = [], bool(self._control[_REFUSED])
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
            "switches_repaired": self._control[_REPAIRED],
        }
        return Diagnostics(lines, {"stacks_from_outside": self._sampler.stacks_read, **figures})

    def _update_running(self) -> None:
        """Finds the threads that are on a CPU, since they may never be switched out."""
        for cpu in perf.cpus("online"):
            with suppress(OSError):  # it has just gone off line
                bpf.run_program_on(cpu, self._programs["on_running"])
        self._has_adopted = False

    def _follow_moves(self) -> None:
        """Counts blocked threads from their move into the cgroup, or until their move out."""
        if not isinstance(self._target, CgroupTarget):
            return
        popped = bpf.pop_all(self._moves_fd, records.MOVE.size)
        moved_at = {pid: at for at, pid in reversed([*map(records.MOVE.unpack, popped)])}
        if not moved_at:
            return
        members = self._target.members()
        for pid in moved_at.keys() & members:
            for tid in procfs.thread_ids(pid):
                self._adopt(tid, 0 if procfs.is_runnable(tid) else moved_at[pid])
        left = moved_at.keys() - members
        for thread in self._read_thread_times() if left else ():
            if thread.pid in left and thread.state != records.RUNNING:
                self._release(thread, max(moved_at[thread.pid], self._ordered_events.start))

    def _adopt(self, tid: int, blocked_since: int = 0) -> None:
        self._has_adopted |= self._run_on_thread("adopt", tid, blocked_since)

    def _release(self, thread: BpfThreadTimes, end: int) -> None:
        snapshot = self._sampler.snapshot(thread.tid, thread.lacks_stack(end))
        if snapshot and self._run_on_thread("release", thread.tid):
            add_kernel_stacks([snapshot], self._index.starts_of)
            start = self._ordered_events.start
            self._ordered_events.final_events += thread.close(start, end, snapshot)

    def _run_on_thread(self, program: str, tid: int, *more: int) -> bool:
        return bool(bpf.run_program(self._programs[program], (tid, *self._lookup_offsets, *more)))

    def _read_thread_times(self) -> list[BpfThreadTimes]:
        """Returns those of live threads, and sends the totals of exited threads as events."""
        values = bpf.all_values(self._thread_times_fd, 8, records.THREAD_TIMES.size, self._capacity)
        threads = [BpfThreadTimes(*fields) for fields in records.THREAD_TIMES.iter_unpack(values)]
        for thread in threads:
            if thread.state == records.CLOSED:
                bpf.delete_element(self._thread_times_fd, thread.closed_key())
                self._ordered_events.final_events += thread.close(0, 0, None)
        return [thread for thread in threads if thread.state != records.CLOSED]

    def _attach(self, tracepoint: str, program: str) -> None:
        link = bpf.attach_raw_tracepoint(tracepoint, self._programs[program])
        self._links.callback(os.close, link)


def _calibrate_iowait(programs: dict[str, int]) -> None:
    """Finds a task's in_iowait flag on a kernel without BTF (bpf/iowait.h)."""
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
    """The offsets of a task's switch counts, run time and run delay, as far as BTF has them."""
    found: list[int] = []
    with suppress(OSError, LookupError, struct.error):
        btf = Btf(Path(KERNEL_BTF).read_bytes())
        switches = btf.offset("task_struct.nvcsw")
        if btf.offset("task_struct.nivcsw") - switches in (4, 8):
            found += [switches, btf.offset("task_struct.se.sum_exec_runtime")]
            found.append(btf.offset("task_struct.sched_info.run_delay"))  # CONFIG_SCHED_INFO
    return found


class SelfIpi:
    """A perf event per CPU, through which BPF makes that CPU interrupt itself (bpf/wait_stacks.h).

    Nothing reads the rings. They are mapped read-only, so they overwrite themselves and never fill.
    """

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
                with suppress(OSError):  # the CPU is in transition, and another step follows
                    self._open(cpu)

    def close(self) -> None:
        self._events.close()

    def _open(self, cpu: int) -> None:
        # Without Flag.WATERMARK, the kernel counts records and not bytes.
        event = perf.open_event(perf.SOFTWARE, _BPF_OUTPUT, cpu, perf.Flag(0), wakeup_bytes=1)
        self._events.callback(os.close, event)
        self._events.enter_context(mmap.mmap(event, 2 * mmap.PAGESIZE, prot=mmap.PROT_READ))
        events_fd = self._programs.maps["self_ipi_events"]
        bpf.update_element(events_fd, pack("=I", cpu), pack("=I", event))
