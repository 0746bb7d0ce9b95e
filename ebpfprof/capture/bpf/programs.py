"""The BPF programs and their maps, loaded and ready."""

import mmap
import os
import resource
import time
from contextlib import ExitStack, closing, suppress
from struct import Struct, pack

from ebpfprof.capture.bpf import kernel_layout, loaders, maps, pid_filter
from ebpfprof.capture.bpf.kernel_layout import KernelLayout, layout_from_btf
from ebpfprof.capture.bpf.loaders import BpfSettings, BpfSource
from ebpfprof.capture.bpf.maps import COUNTS, Counters
from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import MIN_STACK_LIMIT, CaptureOptions
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.linux import bpf, perf
from ebpfprof.linux.host import lift_limit

SLOT_OVERHEAD = 29 * 4096
NEWCOMER = Struct("=IIq")  # pid, whether it has moved in, cgroup id
PROGRAM_KEY_BYTES = 32
STACK_PAGE = Struct("=QQ")
INTERPRETER_BYTES = 64
KNOWN_THREAD_BYTES = 16
TOLD_STAMPS = 32768

_STACK_TOPS = 8192
_RECENT_PROGRAMS = 1024
_INTERPRETERS = 4096
_THREAD_STATES = 8192
_NEWCOMERS_BYTES = 64 << 10  # a ring takes at least a page
_USUAL_RECORD_BYTES = 4 << 10
_MIN_RING_BYTES = 8 << 20
_MAX_RING_BYTES = 32 << 20  # it counts as our memory; past this, we wake up more often instead
_MAX_RING_BYTES_A_CPU = 256 << 10  # where that is more: a large host fills 32 MiB in 0.2 s
_SLOW_START_S = 1.5  # of CPU time: ten times the usual, and a fraction of an emulator's

_PROFILER = BpfSource(
    "profiler",
    {"on_sample": bpf.PERF_EVENT_PROGRAM}
    | dict.fromkeys(
        ("on_fork", "on_exec", "on_move", "on_hotplug", "calibrate", "peek"),
        bpf.RAW_TRACEPOINT_PROGRAM,
    ),
)

Shape = tuple[int, ...]  # of a map: its kind, the sizes of key and value, entries, perhaps flags


class BpfPrograms:
    """All of it hangs on descriptors in `cleanup`, so nothing outlives this process."""

    def __init__(
        self, options: CaptureOptions, scope: int, cleanup: ExitStack, is_continuous: bool = False
    ) -> None:
        self._cleanup = cleanup
        self.cpu_count = perf.cpus("possible")[-1] + 1
        lift_limit(resource.RLIMIT_MEMLOCK)  # Linux 5.10 counts maps against it
        ring_bytes = _ring_bytes(options, is_continuous, time.process_time() > _SLOW_START_S)
        self.slot_bytes = options.stack_limit + SLOT_OVERHEAD
        self.maps: dict[str, int] = {}
        self.loaded: list[int] = []
        self.add_maps(self._shapes(scope, ring_bytes))
        numbers = b"".join(pack("=Q", cpu) for cpu in perf.cpus("possible"))
        bpf.update_element(self.maps["cpu_numbers"], bytes(4), numbers)
        self.layout = layout = layout_from_btf() or self._calibrated_layout(options.loader)
        self._settings = BpfSettings(
            options.stack_limit,
            ring_bytes,
            pace_ns=options.interval_ns if options.perf_event.is_paced else 0,
            scope=scope,
            has_cgroups=os.path.exists("/proc/self/cgroup"),
            is_clock=options.perf_event.is_clock,
            layout=layout,
        )
        self.loader, programs = self._load(options.loader, _PROFILER, self._settings)

        self.sampler = programs["on_sample"]
        self.ring = self._ring("samples", ring_bytes)
        self.newcomers = self._ring("newcomers", _NEWCOMERS_BYTES)
        self.moves = self._ring("moves", _NEWCOMERS_BYTES)
        self._on_move = programs["on_move"]
        self.pid_filter = pid_filter.PidFilter(self.shared("targets", pid_filter.PID_LIMIT))
        counts = self.shared("counts", self.cpu_count * COUNTS.size)
        self.counters = cleanup.enter_context(closing(Counters(counts, self.cpu_count)))
        self.lost_samples = maps.LostSamples(self.maps["losses"], self.counters)

        kernel_layout.locate_registers(programs["calibrate"], [layout.task_stack])
        self.own(bpf.attach_raw_tracepoint("sched_process_fork", programs["on_fork"]))
        self.own(bpf.attach_raw_tracepoint("sched_process_exec", programs["on_exec"]))
        with suppress(FileNotFoundError):  # a kernel for one CPU has no such tracepoint
            self.own(bpf.attach_raw_tracepoint("cpuhp_exit", programs["on_hotplug"]))

    def add_maps(self, shapes: dict[str, Shape]) -> None:
        for name, shape in shapes.items():
            self.maps[name] = self.own(bpf.create_map(name, *shape))

    def load(self, source: BpfSource, *own_settings: int) -> dict[str, int]:
        """A further source, which finds its maps by their names."""
        return self._load(self.loader, source, self._settings._replace(own=own_settings))[1]

    def report_moves(self) -> None:
        self.own(bpf.attach_raw_tracepoint("cgroup_attach_task", self._on_move))

    def admit_cgroup(self, fd: int) -> None:
        bpf.update_element(self.maps["target_cgroup"], bytes(4), pack("=I", fd))

    def counts(self) -> CaptureCounts:
        total = self.counters.total
        lost = total("lost")  # first, since a sample is taken before it is lost
        return CaptureCounts(total("taken"), lost, lost_events=total("lost_notes"))

    def hotplug_steps(self) -> list[int]:
        """For each CPU, a number that changes while it goes on or off line."""
        return self.counters.by_cpu("hotplug_steps")

    def _calibrated_layout(self, loader: str) -> KernelLayout:
        """The programs that calibrate need no settings, so a first load without any serves."""
        _, programs = self._load(loader, _PROFILER, BpfSettings(MIN_STACK_LIMIT))
        state = self.shared("shared_state", kernel_layout.STATE.size)
        return kernel_layout.Calibration(programs, state).layout()

    def _load(
        self, loader: str, source: BpfSource, settings: BpfSettings
    ) -> tuple[str, dict[str, int]]:
        used, programs = loaders.load(loader, source, self.maps, settings)
        self.loaded += programs.values()
        return used, {name: self.own(fd) for name, fd in programs.items()}

    def shared(self, name: str, size: int) -> mmap.mmap:
        return self._cleanup.enter_context(bpf.map_memory(self.maps[name], size))

    def _ring(self, name: str, size: int) -> BpfRing:
        return self._cleanup.enter_context(closing(BpfRing(self.maps[name], size)))

    def _shapes(self, scope: int, ring_bytes: int) -> dict[str, Shape]:
        blocks = pid_filter.PID_LIMIT // pid_filter.PIDS_PER_BLOCK
        # A kernel without cgroups has no such array, and the code that reads it is then dead.
        cgroup_array = bpf.CGROUP_ARRAY if scope == pid_filter.SCOPE_CGROUP else bpf.ARRAY
        return {
            "samples": (bpf.RINGBUF, 0, 0, ring_bytes),
            "targets": (bpf.ARRAY, 4, pid_filter.PIDS_PER_BLOCK, blocks, bpf.MMAPABLE),
            "cpu_numbers": (bpf.PERCPU_ARRAY, 4, 4, 1),
            "target_cgroup": (cgroup_array, 4, 4, 1),
            "newcomers": (bpf.RINGBUF, 0, 0, _NEWCOMERS_BYTES),
            "moves": (bpf.RINGBUF, 0, 0, _NEWCOMERS_BYTES),
            "recent_programs": (bpf.LRU_HASH, PROGRAM_KEY_BYTES, 8, _RECENT_PROGRAMS),
            "shared_state": (bpf.ARRAY, 4, kernel_layout.STATE.size, 1, bpf.MMAPABLE),
            "counts": (bpf.ARRAY, 4, COUNTS.size, self.cpu_count, bpf.MMAPABLE),
            "losses": (bpf.HASH, maps.LOSS_KEY_BYTES, maps.LOSS.size, maps.MAX_LOSSES),
            "stack_tops": (bpf.LRU_HASH, STACK_PAGE.size, 8, _STACK_TOPS),
            "interpreters": (bpf.LRU_HASH, 4, INTERPRETER_BYTES, _INTERPRETERS),
            "thread_states": (bpf.LRU_HASH, 4, KNOWN_THREAD_BYTES, _THREAD_STATES),
            "told_stamps": (bpf.ARRAY, 4, 8, TOLD_STAMPS),
            # Indexed by CPU, since a per-CPU array refuses values this large.
            "sampler_slots": (bpf.ARRAY, 4, self.slot_bytes, self.cpu_count),
        }

    def own(self, fd: int) -> int:
        self._cleanup.callback(os.close, fd)
        return fd


def _ring_bytes(options: CaptureOptions, is_continuous: bool, is_slow: bool = False) -> int:
    """Room for half a second of samples from every CPU, and for a run of the largest.

    On a slow machine, the first walks through a program take many seconds.
    """
    if options.ring_size:
        # BPF takes a sample only while there is room for the largest.
        least = 2 * (options.stack_limit + SLOT_OVERHEAD)
        return _power_of_two(max(options.ring_size, least))
    if options.has_probes:  # their rate is the target's choice
        return _MAX_RING_BYTES
    cpus = len(perf.cpus("online"))
    steady = cpus * options.frequency * _USUAL_RECORD_BYTES // 2
    wanted = max(_MAX_RING_BYTES if is_slow else _MIN_RING_BYTES, steady, 16 * options.stack_limit)
    if is_continuous:  # it is read less often, and its memory is held for good
        wanted = max(wanted // 2, 8 * steady)
    most = max(_MAX_RING_BYTES, cpus * _MAX_RING_BYTES_A_CPU)
    return _power_of_two(min(wanted, most))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


Programs = BpfPrograms  # FORWARD  # noqa  # fmt: skip
