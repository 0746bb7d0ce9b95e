"""Creates the maps that every mode shares, and loads and attaches bpf/profiler.c."""

import mmap
import os
import resource
import time
from contextlib import ExitStack, closing, suppress
from struct import pack

from ebpfprof.capture.bpf import kernel_layout, loaders, maps
from ebpfprof.capture.bpf.kernel_layout import STATE, KernelLayout, layout_from_btf
from ebpfprof.capture.bpf.loaders import BpfSettings, BpfSource
from ebpfprof.capture.bpf.pid_filter import PID_LIMIT, PIDS_PER_BLOCK, SCOPE_CGROUP, PidFilter
from ebpfprof.capture.metadata import CaptureCounts
from ebpfprof.capture.options import MIN_STACK_LIMIT, NANOSECONDS, CaptureOptions
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.linux import bpf, perf
from ebpfprof.linux.host import lift_limit

# As in bpf/records.h and bpf/listing_records.h.
SLOT_OVERHEAD = 30 * 4096
RUNTIME_FILE_BYTES = 264
PROCESS_RUNTIMES_BYTES = 176
KNOWN_THREAD_BYTES = 16

_SMALL_RING_BYTES = 64 << 10  # a ring takes at least a page, and some CPUs have pages this large

_TYPICAL_SAMPLE_BYTES = 4 << 10
_MIN_RING_BYTES = 8 << 20
_MAX_RING_BYTES = 32 << 20  # the ring counts as our memory, so past this we wake more often
_MAX_RING_BYTES_PER_CPU = 256 << 10  # applies where it is more: a large host fills 32 MiB in 0.2 s
_SLOW_START_S = 1.5  # of CPU time: ten times the usual, and a fraction of an emulator's

_PROFILER = BpfSource(
    "profiler",
    {"on_sample": bpf.PERF_EVENT_PROGRAM}
    | dict.fromkeys(
        ("on_fork", "on_exec", "on_move", "on_hotplug", "calibrate", "peek"),
        bpf.RAW_TRACEPOINT_PROGRAM,
    ),
)

MapSpec = tuple[int, ...]  # type, key size, value size, entries, and optionally flags


class BpfPrograms:
    """The loaded programs and their maps. A trigger adds its own with `add_maps` and `load`.

    Nothing is pinned. All depends on descriptors in `cleanup`, so nothing outlives this process.
    """

    def __init__(
        self, options: CaptureOptions, scope: int, cleanup: ExitStack, is_continuous: bool = False
    ) -> None:
        self._cleanup = cleanup
        possible_cpus = perf.cpus("possible")
        self.cpu_count = possible_cpus[-1] + 1
        self.slot_bytes = options.stack_limit + SLOT_OVERHEAD
        self.maps: dict[str, int] = {}
        self.loaded: list[int] = []
        is_slow = time.process_time() > _SLOW_START_S
        ring_bytes = sample_ring_bytes(options, len(perf.cpus("online")), is_continuous, is_slow)

        lift_limit(resource.RLIMIT_MEMLOCK)  # Linux 5.10 counts maps against it
        self.add_maps(self._shared_maps(scope, ring_bytes))
        numbers = b"".join(pack("=Q", cpu) for cpu in possible_cpus)
        bpf.update_element(self.maps["cpu_numbers"], bytes(4), numbers)

        self.layout = layout_from_btf() or self._calibrate_layout(options.loader)
        self._settings = BpfSettings(
            options.stack_limit,
            ring_bytes,
            pace_ns=options.interval_ns if options.perf_event.is_paced else 0,
            scope=scope,
            has_cgroups=os.path.exists("/proc/self/cgroup"),
            is_clock=options.perf_event.is_clock,
            layout=self.layout,
        )
        self.loader, programs = self._load(options.loader, _PROFILER, self._settings)
        self.sampler, self._on_move = programs["on_sample"], programs["on_move"]

        self.ring = self._open_ring("samples", ring_bytes)
        self.new_processes = self._open_ring("new_processes", _SMALL_RING_BYTES)
        self.cgroup_moves = self._open_ring("cgroup_moves", _SMALL_RING_BYTES)
        self.pid_filter = PidFilter(self.shared("targets", PID_LIMIT))
        counts = self.shared("counts", self.cpu_count * maps.COUNTS_BYTES)
        self.counters = cleanup.enter_context(closing(maps.Counters(counts, self.cpu_count)))
        self.lost_samples = maps.LostSamples(self.maps["losses"], self.counters)

        kernel_layout.locate_saved_registers(programs["calibrate"], [self.layout.task_stack])
        self.own(bpf.attach_raw_tracepoint("sched_process_fork", programs["on_fork"]))
        self.own(bpf.attach_raw_tracepoint("sched_process_exec", programs["on_exec"]))
        with suppress(FileNotFoundError):  # a uniprocessor kernel has no such tracepoint
            self.own(bpf.attach_raw_tracepoint("cpuhp_exit", programs["on_hotplug"]))

    def add_maps(self, specs: dict[str, MapSpec]) -> None:
        for name, spec in specs.items():
            self.maps[name] = self.own(bpf.create_map(name, *spec))

    def load(self, source: BpfSource, *own_settings: int) -> dict[str, int]:
        """Loads another source file, whose maps must exist. Returns its programs by name."""
        return self._load(self.loader, source, self._settings._replace(own=own_settings))[1]

    def shared(self, name: str, size: int) -> mmap.mmap:
        """Maps an array that was created with MMAPABLE into our memory."""
        return self._cleanup.enter_context(bpf.map_memory(self.maps[name], size))

    def own(self, fd: int) -> int:
        """Closes the descriptor at the end of the capture."""
        self._cleanup.callback(os.close, fd)
        return fd

    def report_cgroup_moves(self) -> None:
        self.own(bpf.attach_raw_tracepoint("cgroup_attach_task", self._on_move))

    def set_target_cgroup(self, folder_fd: int) -> None:
        bpf.update_element(self.maps["target_cgroup"], bytes(4), pack("=I", folder_fd))

    def ignore_execs(self, program: bytes, seconds: int) -> None:
        """Takes the `program` of a record in `new_processes`."""
        until = maps.RECENT_PROGRAM.pack(time.monotonic_ns() + seconds * NANOSECONDS)
        bpf.update_element(self.maps["recent_programs"], program, until)

    def counts(self) -> CaptureCounts:
        total = self.counters.total
        lost = total("lost")  # first, so that it cannot exceed `taken`
        return CaptureCounts(total("taken"), lost, lost_events=total("lost_events"))

    def hotplug_steps(self) -> list[int]:
        """For each CPU, a number that changes while it goes online or offline."""
        return self.counters.by_cpu("hotplug_steps")

    def _calibrate_layout(self, loader: str) -> KernelLayout:
        # The calibration programs use no settings, so an extra load without any is enough.
        _, programs = self._load(loader, _PROFILER, BpfSettings(MIN_STACK_LIMIT))
        state = self.shared("shared_state", STATE.size)
        return kernel_layout.LayoutCalibration(programs, state).layout()

    def _load(
        self, loader: str, source: BpfSource, settings: BpfSettings
    ) -> tuple[str, dict[str, int]]:
        loader, programs = loaders.load(loader, source, self.maps, settings)
        self.loaded += map(self.own, programs.values())
        return loader, programs

    def _open_ring(self, name: str, size: int) -> BpfRing:
        return self._cleanup.enter_context(closing(BpfRing(self.maps[name], size)))

    def _shared_maps(self, scope: int, ring_bytes: int) -> dict[str, MapSpec]:
        # A kernel without cgroups lacks this type, and the other scopes never read the map.
        cgroup_array = bpf.CGROUP_ARRAY if scope == SCOPE_CGROUP else bpf.ARRAY
        return {
            "samples": (bpf.RINGBUF, 0, 0, ring_bytes),
            "new_processes": (bpf.RINGBUF, 0, 0, _SMALL_RING_BYTES),
            "cgroup_moves": (bpf.RINGBUF, 0, 0, _SMALL_RING_BYTES),
            "targets": (bpf.ARRAY, 4, PIDS_PER_BLOCK, PID_LIMIT // PIDS_PER_BLOCK, bpf.MMAPABLE),
            "target_cgroup": (cgroup_array, 4, 4, 1),
            "cpu_numbers": (bpf.PERCPU_ARRAY, 4, 4, 1),
            "recent_programs": (bpf.LRU_HASH, maps.PROGRAM.size, maps.RECENT_PROGRAM.size, 1024),
            "shared_state": (bpf.ARRAY, 4, STATE.size, 1, bpf.MMAPABLE),
            "counts": (bpf.ARRAY, 4, maps.COUNTS_BYTES, self.cpu_count, bpf.MMAPABLE),
            "losses": (bpf.HASH, maps.LOSS_KEY_BYTES, maps.LOSS.size, maps.MAX_LOSSES),
            "stack_tops": (bpf.LRU_HASH, maps.STACK_PAGE.size, 8, 8192),
            "large_frames": (bpf.LRU_HASH, 8, 24, 1024),
            # Indexed by CPU, since a per-CPU array refuses values this large.
            "sampler_slots": (bpf.ARRAY, 4, self.slot_bytes, self.cpu_count),
            # For bpf/runtimes.h.
            "runtime_files": (bpf.LRU_HASH, 8, RUNTIME_FILE_BYTES, 512),
            "runtime_count": (bpf.ARRAY, 4, 8, 1),
            "runtimes": (bpf.LRU_HASH, 4, PROCESS_RUNTIMES_BYTES, 4096),
            "thread_states": (bpf.LRU_HASH, 4, KNOWN_THREAD_BYTES, 8192),
            "ruby_frames": (bpf.ARRAY, 4, 40, 4096),
            "sent_hashes": (bpf.ARRAY, 4, 8, maps.SENT_HASHES),
        }


def sample_ring_bytes(
    options: CaptureOptions, cpu_count: int, is_continuous: bool = False, is_slow: bool = False
) -> int:
    """Room for half a second of samples from every CPU, and for a burst of the largest.

    A slow machine gets more, since its first walks through a program take many seconds.
    """
    if options.ring_size:
        # BPF takes a sample only while there is room for the largest.
        return _power_of_two(max(options.ring_size, 2 * (options.stack_limit + SLOT_OVERHEAD)))
    if options.has_probes:  # the target decides their rate
        return _MAX_RING_BYTES
    steady = cpu_count * options.frequency * _TYPICAL_SAMPLE_BYTES // 2
    wanted = max(_MAX_RING_BYTES if is_slow else _MIN_RING_BYTES, steady, 16 * options.stack_limit)
    if is_continuous:  # the agent reads less often, and holds the memory all the time
        wanted = max(wanted // 2, 8 * steady)
    return _power_of_two(min(wanted, max(_MAX_RING_BYTES, cpu_count * _MAX_RING_BYTES_PER_CPU)))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
