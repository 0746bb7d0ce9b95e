"""The BPF programs and their maps, loaded and ready."""

import mmap
import os
import resource
from contextlib import ExitStack, closing, suppress
from struct import Struct, pack

from ebpfprof.capture import bpf, calibration, loaders, marks, perf
from ebpfprof.capture.layout import KernelLayout, layout_from_btf
from ebpfprof.capture.limits import lift_limit
from ebpfprof.capture.options import MIN_STACK_LIMIT, CaptureOptions
from ebpfprof.capture.ring import Ring
from ebpfprof.capture.settings import Settings

SLOT_OVERHEAD = 4 * 4096
COUNTS = Struct("=QQQ40x")  # samples taken, samples lost, steps in going on and off line
NEWCOMER = Struct("=Qq")  # pid, cgroup id
PROGRAM_KEY_BYTES = 32
STACK_PAGE = Struct("=QQ")

_STACK_TOPS = 8192
_RECENT_PROGRAMS = 1024
_NEWCOMERS_BYTES = 64 << 10  # a ring takes at least a page
_USUAL_RECORD_BYTES = 4 << 10
_MIN_RING_BYTES = 8 << 20
_MAX_RING_BYTES = 32 << 20  # it counts as our memory; past this, we wake up more often instead


class Programs:
    """All of it hangs on descriptors in `cleanup`, so nothing outlives this process."""

    def __init__(self, options: CaptureOptions, scope: int, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._cpus = perf.cpus("possible")[-1] + 1
        lift_limit(resource.RLIMIT_MEMLOCK)  # Linux 5.10 counts maps against it
        lift_limit(resource.RLIMIT_NOFILE)
        ring_bytes = _ring_bytes(options)
        self._maps = self._create_maps(options, scope, ring_bytes)
        numbers = b"".join(pack("=Q", cpu) for cpu in perf.cpus("possible"))
        bpf.update_element(self._maps["cpu_numbers"], bytes(4), numbers)
        layout = layout_from_btf() or self._calibrated_layout(options.loader)
        pace_ns = options.interval_ns if options.trigger.is_paced else 0
        has_cgroups = os.path.exists("/proc/self/cgroup")
        settings = Settings(options.stack_limit, ring_bytes, pace_ns, scope, has_cgroups, layout)
        self.loader, programs = self._load(options.loader, settings)

        self.sampler = programs["on_sample"]
        self.followers = [programs["on_fork"], programs["on_exec"]]
        self.stack_tops_fd = self._maps["stack_tops"]
        self.ring = self._ring("samples", ring_bytes)
        self.newcomers = self._ring("newcomers", _NEWCOMERS_BYTES)
        self.marks = marks.Marks(self._shared("targets", marks.PID_LIMIT))
        self._counts = self._shared("counts", self._cpus * COUNTS.size)

        calibration.locate_registers(programs["calibrate"], [layout.task_stack])
        self._own(bpf.attach_raw_tracepoint("sched_process_fork", programs["on_fork"]))
        self._own(bpf.attach_raw_tracepoint("sched_process_exec", programs["on_exec"]))
        with suppress(FileNotFoundError):  # a kernel for one CPU has no such tracepoint
            self._own(bpf.attach_raw_tracepoint("cpuhp_exit", programs["on_hotplug"]))

    def admit_cgroup(self, fd: int) -> None:
        bpf.update_element(self._maps["target_cgroup"], bytes(4), pack("=I", fd))

    def counts(self) -> tuple[int, int]:
        """How many samples were taken, and how many of those the ring had no room for."""
        by_cpu = self._counts_by_cpu()
        return sum(taken for taken, _, _ in by_cpu), sum(lost for _, lost, _ in by_cpu)

    def hotplug_steps(self) -> list[int]:
        """For each CPU, a number that changes while it goes on or off line."""
        return [steps for _, _, steps in self._counts_by_cpu()]

    def _counts_by_cpu(self) -> list[tuple[int, int, int]]:
        return list(COUNTS.iter_unpack(self._counts[: self._cpus * COUNTS.size]))

    def _calibrated_layout(self, loader: str) -> KernelLayout:
        """The programs that calibrate need no settings, so a first load without any serves."""
        _, programs = self._load(loader, Settings(MIN_STACK_LIMIT))
        state = self._shared("shared_state", calibration.STATE.size)
        return calibration.Calibration(programs, state).layout()

    def _load(self, loader: str, settings: Settings) -> tuple[str, dict[str, int]]:
        used, programs = loaders.load(loader, self._maps, settings)
        return used, {name: self._own(fd) for name, fd in programs.items()}

    def _shared(self, name: str, size: int) -> mmap.mmap:
        return self._cleanup.enter_context(bpf.map_memory(self._maps[name], size))

    def _ring(self, name: str, size: int) -> Ring:
        return self._cleanup.enter_context(closing(Ring(self._maps[name], size)))

    def _create_maps(self, options: CaptureOptions, scope: int, ring_bytes: int) -> dict[str, int]:
        blocks = marks.PID_LIMIT // marks.PIDS_PER_BLOCK
        # A kernel without cgroups has no such array, and the code that reads it is then dead.
        cgroup_array = bpf.CGROUP_ARRAY if scope == marks.SCOPE_CGROUP else bpf.ARRAY
        shapes = {
            "samples": (bpf.RINGBUF, 0, 0, ring_bytes),
            "targets": (bpf.ARRAY, 4, marks.PIDS_PER_BLOCK, blocks, bpf.MMAPABLE),
            "cpu_numbers": (bpf.PERCPU_ARRAY, 4, 4, 1),
            "target_cgroup": (cgroup_array, 4, 4, 1),
            "newcomers": (bpf.RINGBUF, 0, 0, _NEWCOMERS_BYTES),
            "recent_programs": (bpf.LRU_HASH, PROGRAM_KEY_BYTES, 8, _RECENT_PROGRAMS),
            "shared_state": (bpf.ARRAY, 4, calibration.STATE.size, 1, bpf.MMAPABLE),
            "counts": (bpf.ARRAY, 4, COUNTS.size, self._cpus, bpf.MMAPABLE),
            "stack_tops": (bpf.LRU_HASH, STACK_PAGE.size, 8, _STACK_TOPS),
            # Indexed by CPU, since a per-CPU array refuses values this large.
            "sampler_slots": (bpf.ARRAY, 4, options.stack_limit + SLOT_OVERHEAD, self._cpus),
        }
        return {name: self._own(bpf.create_map(name, *shape)) for name, shape in shapes.items()}

    def _own(self, fd: int) -> int:
        self._cleanup.callback(os.close, fd)
        return fd


def _ring_bytes(options: CaptureOptions) -> int:
    """Room for half a second of samples from every CPU, and for a run of the largest."""
    steady = len(perf.cpus("online")) * options.frequency * _USUAL_RECORD_BYTES // 2
    wanted = max(_MIN_RING_BYTES, steady, 16 * options.stack_limit)
    return min(1 << (wanted - 1).bit_length(), _MAX_RING_BYTES)
